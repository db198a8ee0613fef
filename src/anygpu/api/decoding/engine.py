"""An engine on which the length of the sequence is symbolic from the start, and caches may be float16."""

import dataclasses
from collections.abc import Mapping, Sequence

from anygpu.api.decoding.step import HISTORY, NEW_MASK, NEXT, TOKENS, TYPICAL_DEPTH, Step
from anygpu.codegen.task import CACHES
from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT32_MAX, Array
from anygpu.plan import Feature
from anygpu.runtime import DeviceArray
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.tracing import Example, Trace, trace
from anygpu.runtime.repeat import Repeat
from anygpu.runtime.spans import RangeError


class StepEngine(GpuEngine):
    def __init__(self, step: Step, beside: GpuEngine, growing: Sequence[str], chunk: int) -> None:
        """`growing` names the state that has its positions on axis 1."""
        super().__init__(step, beside.gpu.description, beside.precision, beside.choose)
        self._weights, self._growing, self._chunk, self.plans = beside._weights, growing, chunk, 0
        self._formats, first = step.formats, dict(self.state)
        for name, dtype in step.choose_formats(growing, self.precision, Feature.F16 in self.target.features).items():
            first[name] = DeviceArray(self.gpu, None, (1, 0), dtype, self._formats[name])
        self.state = self._first_state = first

    def reset(self) -> None:
        """Caches keep their buffers, and so plans their bind groups."""
        emptied = {
            name: dataclasses.replace(self._first_state[name], buffer=self.state[name].buffer, stored=stored)
            for name, stored in self._formats.items()
        }
        super().reset()
        self.state = {**self.state, **emptied}

    def repeat(self, feeds: Mapping[str, Array]) -> Repeat | None:
        """More steps like the last run, which had these feeds, if its plan can take them alone."""
        if (variant := self.latest) is None or variant.pinned or self.noise:
            return None
        if not Repeat.suits(variant.executor, self.state, TOKENS, NEXT):
            return None
        symbols = variant.symbols_for({**feeds, **self.state}, (NEXT,))
        return None if symbols is None else Repeat(variant.executor, symbols, self.state, TOKENS, NEXT)

    def trace(self, examples: Mapping[str, Example], outputs: tuple[str, ...], observed: Sequence[Array] = ()) -> Trace:
        shapes = {name: example.shape for name, example in examples.items()}
        length, is_prompt = shapes[HISTORY][1], _phase(shapes)[1]
        other, typical = dict(shapes), {}
        for name in self._growing:
            if 0 < shapes[name][1] == length:
                other[name] = (1, length + 1, *shapes[name][2:])
                typical[name] = self._chunk if is_prompt else TYPICAL_DEPTH
        # A step's single token gets kernels of its own, which are those for a matrix and a vector.
        for name in (TOKENS, NEW_MASK) if is_prompt else ():
            # Of no length, or a prompt that is as long as the past would share its symbol.
            other[name], typical[name] = (shapes[TOKENS][0], 0), self._chunk
        alike = [seen for seen in self._traced_shapes if _phase(seen) == _phase(shapes)]
        traced = trace(self.source, examples, outputs, [*alike, other], observed, typical_lengths=typical)
        self.plans += 1
        return dataclasses.replace(traced, typical=dict.fromkeys(traced.typical, INT32_MAX))

    def _keep_float32(self, error: RangeError) -> None:
        """What a cache holds has fitted, so it only needs widening."""
        super()._keep_float32(error)
        for name, cache in self.state.items():
            if name in self._formats and cache.stored == FLOAT16 and not self._exempt.isdisjoint((name, CACHES)):
                wider = self.upload(cache.numpy().astype(FLOAT32), name)
                self._formats[name] = FLOAT32
                self.state = {**self.state, name: dataclasses.replace(wider, dtype=cache.dtype)}


def _phase(shapes: Mapping[str, tuple[int, ...]]) -> tuple[bool, bool]:
    """Whether there is a past, and whether the tokens are a prompt."""
    has_past = shapes[HISTORY][1] > 0
    return has_past, shapes[TOKENS][1] > 1 or not has_past
