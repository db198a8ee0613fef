"""An engine on which the length of the sequence is symbolic from the start."""

import dataclasses
from collections.abc import Mapping, Sequence

from anygpu.api.decoding.step import NEW_MASK, TOKENS
from anygpu.frontends import Source
from anygpu.graph.dtypes import INT32_MAX, Array
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.tracing import Example, Trace, trace


class StepEngine(GpuEngine):
    def __init__(self, source: Source, beside: GpuEngine, stored: Sequence[str]) -> None:
        """`stored` names the state that has its positions on axis 1. The first has one for each token so far."""
        super().__init__(source, beside.gpu.description, beside.precision, beside.choose)
        self._weights, self._stored = beside._weights, stored

    def trace(self, examples: Mapping[str, Example], outputs: tuple[str, ...], observed: Sequence[Array] = ()) -> Trace:
        shapes = {name: example.shape for name, example in examples.items()}
        length, count = shapes[self._stored[0]][1], shapes[TOKENS][1]
        # A single token gets kernels of its own, which are those for a matrix and a vector.
        changing = [name for name in self._stored if 0 < shapes[name][1] == length]
        changing += [name for name in (TOKENS, NEW_MASK) if name in shapes and count > 1]
        other = shapes | {name: (shapes[name][0], shapes[name][1] + 1, *shapes[name][2:]) for name in changing}
        if count > 1:
            # Or a prompt that is as long as the past would share its symbol.
            other |= {name: (shapes[name][0], 0) for name in (TOKENS, NEW_MASK) if name in shapes}
        phase = (length > 0, count > 1)
        alike = [seen for seen in self._traced_shapes if (seen[self._stored[0]][1] > 0, seen[TOKENS][1] > 1) == phase]
        traced = trace(self.source, examples, outputs, [*alike, other], observed)
        return dataclasses.replace(traced, typical=dict.fromkeys(traced.typical, INT32_MAX))
