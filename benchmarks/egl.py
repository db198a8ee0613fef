"""Runs WebGL plans on OpenGL ES 3 with no browser, to test their shaders and to time them on a real GPU."""

import itertools
import json
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from anygpu.api.feeds import checked_feeds
from anygpu.api.opening import read_model
from anygpu.errors import InputError, UnsupportedError
from anygpu.export import Exported
from anygpu.export.documents import plan_documents
from anygpu.export.variants import compile_variants
from anygpu.frontends import Source
from anygpu.graph.dtypes import INT32_MIN, widened
from anygpu.graph.precision import FULL, Precision
from anygpu.plan import Check, Guard, Read, encoding, resolve
from benchmarks import gles
from benchmarks.cases import Array

Json = Mapping[str, Any]

_WEIGHT_WIDTH = 2048


class Executor:
    """One plan's document, and its shards end to end. Ports go by the plan's own names, and state is fed as inputs."""

    def __init__(self, document: Json, weights: bytes) -> None:
        self.document = document
        self.draws: list[gles.Draw] = []
        self._weights = weights
        self._textures: dict[int, gles.Texture] = {}
        self._programs: dict[int, gles.Program] = {}
        self._outgrown: list[gles.Texture] = []
        self._symbols: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with gles.current():
            for texture in (*self._textures.values(), *self._outgrown):
                texture.delete()
            for program in self._programs.values():
                program.delete()
        self.draws, self._textures, self._programs, self._outgrown = [], {}, {}, []

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        self.draws, self._symbols = [], {}
        ports = self.document["inputs"]
        shapes = [np.shape(feeds[port["name"]]) for port in ports]
        fits = all(self._binds(port["shape"], shape) for port, shape in zip(ports, shapes))
        if not (fits and self._binds((), (), self.document["guards"])):
            raise InputError(f"the plan does not hold for inputs of shapes {shapes}.")
        with gles.current():
            for port in ports:
                self._upload(port, np.asarray(feeds[port["name"]]))
            self._play(self.document["steps"])
            return {port["name"]: self._download(port) for port in self.document["outputs"]}

    def seconds(self, repeats: int) -> float:
        """GPU time for the last run's draw calls: the median of timer queries, or else the mean of the replays."""
        with gles.current():
            if gles.has_timers():
                return statistics.median(gles.timed(self.draws) for _ in range(repeats))
            gles.finish()
            start = time.perf_counter()
            for draw in self.draws * repeats:
                draw()
            gles.finish()
            return (time.perf_counter() - start) / repeats

    def _size(self, size: Any) -> int:
        return resolve(size, self._symbols)

    def _binds(self, expected: Sequence[Any], given: Sequence[int], guards: Sequence[Json] = ()) -> bool:
        conditions = tuple(Guard(guard["size"], guard["relation"]) for guard in guards)
        return Read(0, tuple(expected), conditions).bind(given, self._symbols)

    def _texture(self, number: int) -> gles.Texture:
        buffer, present = self.document["buffers"][number], self._textures.get(number)
        if buffer["role"] == "weight":
            if present is None:
                self._textures[number] = self._weight(buffer["weight"])
        elif present is None or 16 * present.width * present.height < self._size(buffer["bytes"]):
            # Draws that are kept for replays may still use the smaller one.
            self._outgrown += [present] if present else []
            self._textures[number] = gles.Texture(buffer["width"], self._size(buffer["bytes"]) // 16, buffer["layers"])
        return self._textures[number]

    def _weight(self, number: int) -> gles.Texture:
        sizes = self.document["model"]["weights"]
        start = sum(itertools.islice(sizes, number))
        texture = gles.Texture(_WEIGHT_WIDTH, sizes[number] // 16, 1)
        texture.write(np.frombuffer(self._weights, np.uint32, sizes[number] // 4, start))
        return texture

    def _upload(self, port: Json, array: Array) -> None:
        if port["buffer"] is not None:
            columns = self._size(port["folded"][2])
            words = np.ravel(array).astype(widened(np.dtype(port["stored"]))).view(np.uint32).reshape(-1, columns)
            self._texture(port["buffer"]).write(np.pad(words, ((0, 0), (0, -columns % 4))))

    def _download(self, port: Json) -> Array:
        shape = [self._size(size) for size in port["shape"]]
        if port["buffer"] is None:
            return np.zeros(shape, port["dtype"])
        texture = self._texture(port["buffer"])
        outer, rows, columns = map(self._size, port["folded"])
        groups, pitch = -(-rows // texture.layers), columns + -columns % 4
        layers = texture.read(outer * groups * pitch).reshape(texture.layers, outer, groups, pitch)
        words = layers.transpose(1, 2, 0, 3).reshape(outer, -1, pitch)[:, :rows, :columns]
        return np.ravel(words).view(widened(np.dtype(port["stored"]))).reshape(shape).astype(port["dtype"])

    def _words(self, buffer: int, count: int = 1) -> list[int]:
        return [int(word) for word in self._texture(buffer).read(count)[0].view(np.int32)]

    def _play(self, steps: Sequence[Json]) -> None:
        for step in steps:
            match step["op"]:
                case "dispatch":
                    self._draw(step)
                case "copy":
                    texels = -(-self._size(step["bytes"]) // 16)
                    self._texture(step["source"]).copy_to(self._texture(step["destination"]), texels)
                case "read":
                    words = self._words(step["buffer"], len(step["expected"]))
                    if not self._binds(step["expected"], words, step["guards"]):
                        raise InputError(f"the plan does not hold for {words}, which {step['source']} read back.")
                case "if":
                    self._play(step["then"] if self._words(step["condition"])[0] else step["otherwise"])
                case "loop" if step["trips"] is not None:
                    self._play(step["body"] * self._size(step["trips"]))
                case "loop":
                    while trips := self._words(step["condition"])[0]:
                        self._play(step["body"] * trips)
                case "check":
                    if (index := self._words(step["reads"][0])[0]) != INT32_MIN:
                        raise InputError(Check(step["sources"][0], step["size"]).complaint(index, self._symbols))
                case other:
                    raise UnsupportedError(f'a "{other}" step needs the JavaScript runtime.')

    def _draw(self, step: Json) -> None:
        shader = step["shader"]
        if shader not in self._programs:
            self._programs[shader] = gles.Program(self.document["shaders"][shader], len(step["reads"]))
        *inputs, output = map(self._texture, (*step["reads"], step["writes"][0]))
        sizes = np.array([self._size(name) for name in step["symbols"]], np.int32)
        self.draws.append(gles.Draw(self._programs[shader], inputs, output, sizes, self._size(step["workgroups"])))
        self.draws[-1]()


def exported(
    model_source: str | os.PathLike[str] | bytes | Source,
    feeds: Mapping[str, Array],
    outputs: Sequence[str] | None = None,
    precision: Precision = FULL,
    dynamic: bool = False,
) -> Executor:
    """An executor of the first plan that a model's WebGL export would have."""
    source = read_model(model_source, outputs) if isinstance(model_source, str | os.PathLike | bytes) else model_source
    example = checked_feeds(source, feeds)
    subject = Exported("model", source, [example], example, {}, {x.name: x.name for x in source.outputs}, precision)
    weights = encoding.Weights()
    variants = compile_variants(subject, dynamic, precision, backend="webgl")
    document = plan_documents(subject, variants, weights, "webgl")[0]
    return Executor(json.loads(encoding.compact(document)), b"".join(weights.shards()))
