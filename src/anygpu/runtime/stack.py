"""Plays several runs of a plan with one list of dispatches.

A small model leaves most of a GPU idle, and its time goes on launches. So each buffer holds a few runs side by side,
and the grid's third dimension tells them apart. The runs share nothing but weights, whatever the model does.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anygpu.codegen.wgsl.layers import layered
from anygpu.graph.dtypes import Array
from anygpu.plan import Dispatch, Plan, resolve
from anygpu.runtime.bindings import Bindings, Symbols
from anygpu.runtime.executor import Executor
from anygpu.runtime.native import Call, Commands, Copy, Staging
from anygpu.runtime.spans import Span, checked_outputs, extent, fill, spans_of, status_ports, taken
from anygpu.support.threads import Outcome

_MOST_LAYERS = 4
# Runs that are larger together keep a GPU busy by themselves.
_STACKED_BYTES = 64 << 20


def layers_for(executor: Executor, symbols: Symbols, most: int) -> int:
    """How many runs to stack, which is 1 where that is not possible or not worth it."""
    if not (executor.is_straight and executor.is_whole):
        return 1
    own = sum(resolve(buffer.bytes, symbols) for buffer in executor.plan.buffers if buffer.role != "weight")
    return max(1, min(_STACKED_BYTES // max(own, 1), _MOST_LAYERS, most))


@dataclass
class Load:
    """The runs of one submission. `ahead` is the recording of a full one."""

    inputs: Staging
    outputs: Staging
    results: list[Outcome[dict[str, Any]]] = field(default_factory=list)
    ahead: Commands | None = None


class Stack:
    """One thread adds and submits, and any may finish."""

    def __init__(self, executor: Executor, symbols: Symbols, layers: int) -> None:
        self.layers, self._gpu, self.symbols = layers, executor.gpu, symbols
        self._plan = plan = _stacked(executor.plan, symbols, layers)
        self._bindings = Bindings(self._gpu, plan, executor.weights, {})
        self._bindings.publish(symbols)
        self._calls = [self._bindings.call(step, symbols) for step in plan.dispatches()]
        sizes, status = self._bindings.sizes(symbols), status_ports(plan)
        self._inputs = spans_of([*(port for port in plan.inputs if port.buffer is not None), *status], sizes)
        self._outputs = spans_of([*plan.outputs, *status], sizes)
        self._free: list[Load] = []

    @property
    def held_bytes(self) -> int:
        return self._bindings.held_bytes + sum(load.inputs.size + load.outputs.size for load in self._free.copy())

    def new_load(self) -> Load:
        if self._free:
            return self._free.pop()
        inputs, outputs = (self.layers * extent(spans) for spans in (self._inputs, self._outputs))
        with self._gpu.reporting():
            return Load(Staging(self._gpu, inputs, upload=True), Staging(self._gpu, outputs, upload=False))

    def add(self, load: Load, feeds: Mapping[str, Any]) -> Outcome[dict[str, Any]]:
        with self._gpu.reporting():
            fill(_layer(load.inputs.wait(), self._inputs, len(load.results)), self._inputs, feeds)
        load.results.append(Outcome())
        return load.results[-1]

    def submit(self, load: Load) -> None:
        with self._gpu.reporting():
            load.inputs.release()
            ahead, load.ahead = load.ahead, None
            (ahead if ahead and len(load.results) == self.layers else self._recorded(load, len(load.results))).submit()
            load.inputs.request()
            load.outputs.request()

    def finish(self, load: Load) -> None:
        """Each run gets its outputs, or its own error."""
        results, load.results = load.results, []
        try:
            with self._gpu.reporting():
                load.ahead = self._recorded(load, self.layers)
                staged = load.outputs.wait(is_urgent=False)
                values = [taken(_layer(staged, self._outputs, layer), self._outputs) for layer in range(len(results))]
                load.outputs.release()
        except BaseException as error:
            for result in results:
                result.fail(error)
            return
        self._free.append(load)
        for result, own in zip(results, values):
            result.settle(functools.partial(checked_outputs, self._plan, own, self.symbols))

    def _recorded(self, load: Load, layers: int) -> Commands:
        def places(spans: list[Span]) -> list[tuple[int, Any, int, int]]:
            """The offset in the staging buffer, the plan's buffer, the offset there, and the size."""
            found = []
            for span in spans:
                if (number := span.port.buffer) is not None and span.size:
                    buffer = self._bindings.buffer(number, self.symbols)
                    # A constant output is the same for all.
                    pitch = 0 if self._plan.buffers[number].role == "weight" else buffer.size // self.layers
                    found += [(i * extent(spans) + span.start, buffer, i * pitch, span.padded) for i in range(layers)]
            return found

        commands: list[Call | Copy] = [Copy(load.inputs.buffer, *place) for place in places(self._inputs)]
        commands += self._calls
        commands += [Copy(x, at, load.outputs.buffer, start, size) for start, x, at, size in places(self._outputs)]
        return Commands(self._gpu, commands, layers)


def _layer(staged: Array, spans: list[Span], layer: int) -> Array:
    return staged[layer * extent(spans) :]


def _stacked(plan: Plan, symbols: Symbols, layers: int) -> Plan:
    numbers: dict[tuple[int, frozenset[int]], int] = {}

    def renumbered(step: Dispatch) -> Dispatch:
        weights = frozenset(i for i, number in enumerate(step.reads) if plan.buffers[number].role == "weight")
        return dataclasses.replace(step, shader=numbers.setdefault((step.shader, weights), len(numbers)))

    steps = tuple(map(renumbered, plan.dispatches()))
    sizes = [resolve(buffer.bytes, symbols) for buffer in plan.buffers]
    buffers = [
        buffer if buffer.role == "weight" else dataclasses.replace(buffer, bytes=layers * (size + -size % 16))
        for buffer, size in zip(plan.buffers, sizes)
    ]
    shaders = tuple(layered(plan.shaders[number], layers, weights) for number, weights in numbers)
    return dataclasses.replace(plan, buffers=tuple(buffers), shaders=shaders, steps=steps)
