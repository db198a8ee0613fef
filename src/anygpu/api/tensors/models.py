"""A model as one call in a jit function."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from anygpu.api.tensors.core import Tensor
from anygpu.api.tensors.execution import evaluated
from anygpu.api.tensors.expression import Leaf, Operation, Value, record, value_of
from anygpu.api.tensors.program import Draw
from anygpu.errors import UnsupportedError
from anygpu.frontends import Source
from anygpu.graph import Node, ir
from anygpu.graph.ir.noise import NOISE, first_noise, is_noise
from anygpu.graph.names import NoiseName
from anygpu.graph.precision import Precision
from anygpu.runtime import Device
from anygpu.runtime.engine.stateful import Noise
from anygpu.runtime.engine.tracing import Example, trace

_is_recording = ContextVar("is_recording", default=False)


@contextlib.contextmanager
def recording_models() -> Iterator[None]:
    """While a jit function's Python code runs."""
    token = _is_recording.set(True)
    try:
        yield
    finally:
        _is_recording.reset(token)


@dataclass(eq=False)
class _NoiseValue(Value):
    """The words that one call of a model draws its random numbers from."""

    noise: Noise = field(kw_only=True)


def noise_leaves(values: Iterable[Value]) -> tuple[dict[Value, Leaf], tuple[Draw, ...]]:
    """The values that are noise become state of the function. The calls of one model take turns in its sequence."""
    found = [value for value in values if isinstance(value, _NoiseValue)]
    owners = [value.noise for value in found]
    draws = tuple(
        Draw(NoiseName(f"{NOISE} {number}"), noise, owners[:number].count(noise), owners.count(noise))
        for number, noise in enumerate(owners)
    )
    return {value: Leaf(draw.name, value.dtype, 1) for value, draw in zip(found, draws)}, draws


@dataclass(frozen=True, eq=False)
class ModelFunction:
    """A loaded model, as a function on graph nodes."""

    source: Source
    device: Device
    precision: Precision
    noise: Mapping[str, Noise]

    @property
    def keeps_state(self) -> bool:
        """Whether a run depends on the data of those before it."""
        return not all(map(is_noise, self.source.state))

    @property
    def must_be_recorded(self) -> bool:
        """Even on constants, since one run's results would become constants of the jit function."""
        return bool(self.source.state) and _is_recording.get()

    def __call__(self, *operands: Node, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> list[Node]:
        results = self.source.trace(dict(zip(inputs, operands)))
        return [results[name] for name in outputs]

    def record(self, feeds: Mapping[str, Value], outputs: tuple[str, ...]) -> dict[str, Tensor]:
        if self.keeps_state:
            raise UnsupportedError(
                "a model that keeps state between runs cannot be called inside a jit function. "
                "Call it between two of them: its inputs and outputs still stay on the GPU."
            )
        words = value_of(first_noise())
        feeds = dict(feeds)
        for name, noise in self.noise.items():
            feeds[name] = _NoiseValue(words.shape, words.dtype, example=words, traced=True, noise=noise)
        try:
            traced = trace(self.source, {name: _example(value) for name, value in feeds.items()}, outputs)
        except ir.ValueNeededError:
            data = evaluated(list(feeds.values()), self.device)
            examples = {name: Example(item.shape, item.dtype, item) for name, item in zip(feeds, data)}
            traced = trace(self.source, examples, outputs)
            varies = True
        else:
            varies = False
        nodes = [traced.graph.outputs[name] for name in outputs]
        layouts = [(tuple(map(int, node.shape)), node.dtype) for node in nodes]
        options = {"inputs": tuple(feeds), "outputs": outputs}
        results = record(Operation("the model", self, repr(options), options), list(feeds.values()), layouts)
        declared = {info.name: info.shape for info in self.source.outputs}
        for name, result in zip(outputs, results):
            result.varies = (varies or result.varies) and result.shape not in ((), declared[name])
        return {name: Tensor(result) for name, result in zip(outputs, results)}


def _example(value: Value) -> Example:
    is_constant = not value.traced and isinstance(value.data, np.ndarray)
    return Example(value.shape, value.dtype, value.data if is_constant else None)
