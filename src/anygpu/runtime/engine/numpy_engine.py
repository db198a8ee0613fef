"""Runs a source on the NumPy evaluator, as it was read, with no passes."""

from collections.abc import Mapping

import numpy as np

from anygpu.frontends import Source
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import Array
from anygpu.graph.reference import evaluate
from anygpu.runtime.engine.stateful import Stateful, drawing_anew
from anygpu.runtime.engine.tracing import Example, Trace, examples_of, trace
from anygpu.support import stopwatch


class NumpyEngine(Stateful[Array]):
    def __init__(self, source: Source) -> None:
        self.source = source
        self._last: tuple[object, Trace] | None = None
        # Those that stay in their files, so that each run need not read them again.
        self._weights: dict[Node, Array] = {}
        super().__init__(source.state)

    def prepare(self, examples: Mapping[str, Example], outputs: tuple[str, ...]) -> Trace:
        examples = {**examples, **examples_of(self.state)}
        key = (outputs, [(name, example.shape, example.dtype) for name, example in examples.items()])
        if self._last is None or self._last[0] != key or self._last[1].pinned or self._last[1].signature.reads:
            self._last = key, trace(self.source, examples, outputs)
        return self._last[1]

    def upload(self, array: Array, name: str = "tensor") -> Array:
        return array

    @drawing_anew
    def run(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> dict[str, Array]:
        traced = self.prepare(examples_of(feeds), outputs)
        stopwatch.mark(stopwatch.ON_NUMPY)
        stored = [node for node in traced.graph.nodes() if node.is_a(ir.External)]
        self._weights = dict(zip(stored, evaluate(stored, self._weights)))
        known: dict[Node, Array] = {traced.inputs[name]: array for name, array in {**feeds, **self.state}.items()}
        values = dict(zip(traced.graph.outputs, evaluate(traced.graph.outputs.values(), known | self._weights)))
        self.state = {name: np.array(values[name]) for name in self.state}
        return {name: np.array(values[name], order="C") for name in outputs}

    def close(self) -> None:
        self._last, self._weights = None, {}
