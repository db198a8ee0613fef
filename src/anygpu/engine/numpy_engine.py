"""Runs a source on the NumPy evaluator, as it was read, with no passes."""

from collections.abc import Mapping

import numpy as np

from anygpu.dtypes import Array
from anygpu.engine.tracing import Example, Trace, examples_of, trace
from anygpu.formats import Source
from anygpu.reference import evaluate


class NumpyEngine:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._last: tuple[object, Trace] | None = None

    def prepare(self, examples: Mapping[str, Example], outputs: tuple[str, ...]) -> Trace:
        key = (outputs, [(name, example.shape, example.dtype) for name, example in examples.items()])
        if self._last is None or self._last[0] != key or self._last[1].pinned:
            self._last = key, trace(self._source, examples, outputs)
        return self._last[1]

    def run(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> dict[str, Array]:
        traced = self.prepare(examples_of(feeds), outputs)
        values = evaluate(traced.graph.outputs.values(), {traced.inputs[name]: array for name, array in feeds.items()})
        return {name: np.array(value, order="C") for name, value in zip(outputs, values)}

    def close(self) -> None:
        self._last = None
