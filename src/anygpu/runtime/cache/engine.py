"""An engine that looks on disk before it compiles, and leaves there what it has compiled."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.compiler import Compiled
from anygpu.graph.dtypes import Array
from anygpu.graph.ir import ValueNeededError
from anygpu.graph.precision import Precision
from anygpu.plan import Plan
from anygpu.plan.decoding import decode
from anygpu.plan.encoding import Json, encode_whole
from anygpu.runtime import Device
from anygpu.runtime.cache.keys import key_of, present_limits
from anygpu.runtime.cache.plan_file import MissingError, Reader, Writer
from anygpu.runtime.cache.source import CachedSource
from anygpu.runtime.cache.store import Batch, file_name
from anygpu.runtime.engine.gpu_engine import GpuEngine, Variant
from anygpu.runtime.engine.tracing import Example, examples_of
from anygpu.runtime.executor import Executor, Feeds
from anygpu.runtime.tuning import Choices
from anygpu.support import stopwatch

# For one model with one set of options. A miss looks at them all.
_MOST_STORED = 32


class CachingEngine(GpuEngine):
    source: CachedSource

    def __init__(self, source: CachedSource, device: Device, precision: Precision, choices: Choices) -> None:
        super().__init__(source, device, precision, choices)
        self._choices = choices
        self._files: weakref.WeakKeyDictionary[Variant, str] = weakref.WeakKeyDictionary()
        # While a plan that may be stored is prepared, this gets its writer.
        self._writers: list[Writer] | None = None

    def prepare(
        self, examples: Mapping[str, Example], outputs: tuple[str, ...], observed: Sequence[Array] = ()
    ) -> Variant:
        """Ahead of a run, only the plan for this very request will do. A run has tried the others in `_matching`."""
        if (group := self._group()) is None:
            return super().prepare(examples, outputs, observed)
        is_ahead = all(example.value is None for example in examples.values())
        given = {**examples, **examples_of(self.state)}
        forms = [(name, x.shape, x.dtype, getattr(x.value, "stored", x.stored)) for name, x in given.items()]
        request = key_of(forms, outputs, self._traced_shapes, [words.tolist() for words in observed])
        note = file_name(key_of(group, request), "note")
        if is_ahead:
            with contextlib.suppress(MissingError):
                return self._adopted(name := file_name(f"{group}-{request}", "plan"), Reader(self.source, name))
            if (reason := self.source.store.read(note)) is not None:
                raise ValueNeededError(str(reason, "utf-8"))
        writers = self._writers = list[Writer]()
        try:
            variant = super().prepare(examples, outputs, observed)
            if writers and group == self._group():
                name = file_name(f"{group}-{key_of(request, variant.pinned) if variant.pinned else request}", "plan")
                writers[-1].finish(name, self._terms(variant))
                self._files[variant] = name
                self.source.store.remove(x.name for x in self.source.store.entries(group)[:-_MOST_STORED])
            return variant
        except ValueNeededError as error:
            # Or the next load would parse and trace the model, only to find this out again.
            if is_ahead:
                (batch := Batch(self.source.store)).add(note, str(error).encode(errors="replace"))
                self.source.commit(batch)
            raise
        finally:
            self._writers = None
            for writer in writers:
                writer.batch.discard()

    def executor(self, compiled: Compiled) -> Executor:
        if self._writers is None or not self._may_store(compiled):
            return super().executor(compiled)
        self._writers.append(writer := Writer(self.source, compiled.plan, compiled.weights))
        return Executor(self.gpu, compiled.plan, self._weights, writer.weights)

    def _matching(self, feeds: Feeds, outputs: tuple[str, ...]) -> Iterator[tuple[Variant, dict[str, int]]]:
        """After the plans in memory, those on disk: first the one with the fewest symbols and the nearest sizes."""
        yield from super()._matching(feeds, outputs)
        if (group := self._group()) is None:
            return
        found, known = [], {self._files.get(variant) for variant in self._variants}
        for name in set(self.source.store.names(group)) - known:
            with contextlib.suppress(MissingError):
                reader = Reader(self.source, name)
                outline = self._variant(reader.terms, self._named(decode(reader.terms["outline"])), None)
                if (symbols := outline.symbols_for(feeds, outputs)) is not None:
                    distance = sum(abs(np.log(size / outline.typical[x])) for x, size in symbols.items())
                    found.append((len(symbols), distance, name, reader, symbols))
        for *_, name, reader, symbols in sorted(found):
            try:
                variant = self._adopted(name, reader)
            except MissingError:
                continue
            yield variant, symbols

    def _group(self) -> str | None:
        """The start of the names of the plans that could be compiled now. None while tuning tries other kernels."""
        if self.choose is not self._choices:
            return None
        target = vars(self.target) | {"features": sorted(self.target.features)}
        options = self.precision.name, sorted(self._exempt), self._choices.in_force()
        return key_of(self.source.key, target, options, present_limits())

    def _may_store(self, compiled: Compiled) -> bool:
        plan = compiled.plan
        names = [port.name for port in plan.inputs], [port.name for port in plan.outputs]
        return (
            not (compiled.input_shards or compiled.output_shards)
            # JSON has only plain strings, and those that are state must tell that by their text.
            and all(isinstance(name, str) and self._own_name(str(name)) == name for side in names for name in side)
            # Only the readers import the package that has the other dtypes.
            and all(np.dtype(port.dtype).isbuiltin == 1 for port in (*plan.inputs, *plan.outputs))
            and plan.bytes("weight", {}) <= self.source.store.limit // 2
        )

    def _terms(self, variant: Variant) -> Json:
        plan = variant.plan
        return {
            "outline": encode_whole(Plan(plan.inputs, (), plan.guards, (), (), (), ())),
            "outputs": variant.outputs,
            "forms": {name: [x is not None and x.name for x in form] for name, form in variant.forms.items()},
            "pinned": {name: value.hex() for name, value in variant.pinned.items()},
            "typical": variant.typical,
            "shapes": self._traced_shapes,
        }

    def _adopted(self, name: str, reader: Reader) -> Variant:
        stopwatch.mark(stopwatch.READING_PLAN)
        document, weights = reader.contents(self._weights)
        plan = self._named(decode(document))
        for step in {step.shader: step for step in plan.dispatches()}.values():
            self.gpu.begin_compiling(plan.shaders[step.shader].partition("\n\n")[2], step.layout)
        variant = self._variant(reader.terms, plan, Executor(self.gpu, plan, self._weights, weights))
        self._files[variant] = name
        # A later plan is as general as if this process had seen the same sizes.
        seen = [{self._own_name(x): tuple(shape) for x, shape in shapes.items()} for shapes in reader.terms["shapes"]]
        self.keep(variant, seen)
        return variant

    def _variant(self, terms: Json, plan: Plan, executor: Any) -> Variant:
        forms = {self._own_name(x): (np.dtype(a), np.dtype(b) if b else None) for x, (a, b) in terms["forms"].items()}
        pinned = {self._own_name(name): bytes.fromhex(value) for name, value in terms["pinned"].items()}
        return Variant(plan, executor, tuple(terms["outputs"]), forms, pinned, terms["typical"])

    def _named(self, plan: Plan) -> Plan:
        inputs, outputs = (
            tuple(replace(x, name=self._own_name(x.name)) for x in side) for side in (plan.inputs, plan.outputs)
        )
        return replace(plan, inputs=inputs, outputs=outputs)

    def _own_name(self, text: str) -> str:
        """State may have a private name, which equals no plain string."""
        return next((name for name in self.source.state if str(name) == text), text)
