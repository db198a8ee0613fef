"""A model as one call in a jit function."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from anygpu import operations as graph
from anygpu.engine.tracing import Example, trace
from anygpu.errors import UnsupportedError
from anygpu.formats import Source
from anygpu.runtime import Device
from anygpu.tensors.core import Tensor
from anygpu.tensors.execution import evaluated
from anygpu.tensors.expression import Operation, Value, record


@dataclass(frozen=True, eq=False)
class ModelFunction:
    """A loaded model, as a function on graph nodes."""

    source: Source
    device: Device
    half: bool

    def __call__(
        self, *operands: graph.Tensor, inputs: tuple[str, ...], outputs: tuple[str, ...]
    ) -> list[graph.Tensor]:
        results = self.source.trace(dict(zip(inputs, operands)))
        return [results[name] for name in outputs]

    def record(self, feeds: Mapping[str, Value], outputs: tuple[str, ...]) -> dict[str, Tensor]:
        if self.source.state:
            raise UnsupportedError(
                "a model that keeps state between runs cannot be called inside a jit function. "
                "Call it between two of them: its inputs and outputs still stay on the GPU."
            )
        try:
            traced = trace(self.source, {name: _example(value) for name, value in feeds.items()}, outputs)
        except graph.ValueNeededError:
            data = evaluated(list(feeds.values()), self.device)
            examples = {name: Example(item.shape, item.dtype, item) for name, item in zip(feeds, data)}
            traced = trace(self.source, examples, outputs)
            varies = True
        else:
            varies = False
        layouts = [(tuple(map(int, node.shape)), node.dtype) for node in traced.graph.outputs.values()]
        options = {"inputs": tuple(feeds), "outputs": outputs}
        results = record(Operation("the model", self, repr(options), options), list(feeds.values()), layouts)
        declared = {info.name: info.shape for info in self.source.outputs}
        for name, result in zip(outputs, results):
            result.varies = (varies or result.varies) and result.shape not in ((), declared[name])
        return {name: Tensor(result) for name, result in zip(outputs, results)}


def _example(value: Value) -> Example:
    is_constant = not value.traced and isinstance(value.data, np.ndarray)
    return Example(value.shape, value.dtype, value.data if is_constant else None)
