"""Executes several runs of a plan with one list of dispatches.

A small model leaves most of a GPU idle, and its time goes on launches. So each buffer holds a few runs side by side,
and the grid's third dimension tells them apart. The runs share nothing but weights, whatever the model does.
"""

import dataclasses
import functools
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, cast

from anygpu.graph.dtypes import Array
from anygpu.plan import Dispatch, Plan, ShaderTemplate, resolve
from anygpu.runtime.bindings import Bindings, Symbols
from anygpu.runtime.drivers.base import Buffer, Command, Copy
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.spans import Span, checked_outputs, extent, fill, spans_of, status_ports, taken
from anygpu.runtime.staging import Staging
from anygpu.support.pools import Future

_MOST_LAYERS = 4
# Runs that are larger together keep a GPU busy by themselves.
_STACKED_BYTES = 64 << 20


def layers_for(plan: Plan, symbols: Symbols, most: int) -> int:
    """How many runs of a plan that has only dispatches to stack, which is 1 where that is not worth it."""
    own = sum(resolve(buffer.bytes, symbols) for buffer in plan.buffers if buffer.role != "weight")
    return max(1, min(_STACKED_BYTES // max(own, 1), _MOST_LAYERS, most))


@dataclass
class Submission:
    """The runs of one submission. `ahead` is the recording of a full one."""

    inputs: Staging
    outputs: Staging
    results: list[Future[dict[str, Any]]] = field(default_factory=list)
    ahead: object = None


class Stack:
    """One thread adds and submits, and any may finish."""

    def __init__(self, gpu: Gpu, plan: Plan, weights: MutableMapping[str, Any], symbols: Symbols, layers: int) -> None:
        self.layers, self._gpu, self.symbols = layers, gpu, symbols
        self._plan = plan = _stacked(plan, symbols, layers)
        self._bindings = Bindings(self._gpu, plan, weights, {})
        with gpu.in_use():
            self._bindings.publish(symbols)
            self._calls = [self._bindings.call(step, symbols) for step in plan.dispatches()]
        sizes, status = self._bindings.sizes(symbols), status_ports(plan)
        self._inputs = spans_of([*(port for port in plan.inputs if port.buffer is not None), *status], sizes)
        self._outputs = spans_of([*plan.outputs, *status], sizes)
        self._free: list[Submission] = []

    @property
    def held_bytes(self) -> int:
        return self._bindings.held_bytes + sum(free.inputs.size + free.outputs.size for free in self._free.copy())

    def new_submission(self) -> Submission:
        if self._free:
            return self._free.pop()
        inputs, outputs = (self.layers * extent(spans) for spans in (self._inputs, self._outputs))
        with self._gpu.in_use():
            return Submission(Staging(self._gpu, inputs, upload=True), Staging(self._gpu, outputs, upload=False))

    def add(self, submission: Submission, feeds: Mapping[str, Any]) -> Future[dict[str, Any]]:
        with self._gpu.in_use():
            layer = _layer(submission.inputs.wait(), self._inputs, len(submission.results))
            fill(layer, self._inputs, feeds, submission)
        submission.results.append(Future())
        return submission.results[-1]

    def submit(self, submission: Submission) -> None:
        with self._gpu.in_use():
            submission.inputs.release()
            ahead, submission.ahead = submission.ahead, None
            if ahead is None or len(submission.results) != self.layers:
                ahead = self._recorded(submission, len(submission.results))
            self._gpu.driver.submit(ahead)
            submission.inputs.request()
            submission.outputs.request()

    def finish(self, submission: Submission) -> None:
        """Each run gets its outputs, or its own error."""
        results, submission.results = submission.results, []
        try:
            with self._gpu.in_use():
                if self._gpu.driver.records_ahead:
                    submission.ahead = self._recorded(submission, self.layers)
                staged = submission.outputs.wait(is_urgent=False)
                layers = [_layer(staged, self._outputs, layer) for layer in range(len(results))]
                values = [taken(layer, self._outputs, submission) for layer in layers]
                submission.outputs.release()
        except BaseException as error:
            for result in results:
                result.set_exception(error)
            return
        self._free.append(submission)
        for result, own in zip(results, values):
            result.run(functools.partial(checked_outputs, self._plan, own, self.symbols))

    def _recorded(self, submission: Submission, layers: int) -> object:
        def places(spans: list[Span]) -> list[tuple[int, Buffer, int, int]]:
            """The offset in the staging buffer, the plan's buffer, the offset there, and the size."""
            found = []
            for span in spans:
                if (number := span.port.buffer) is not None and span.size:
                    buffer = self._bindings.buffer(number, self.symbols)
                    # A constant output is the same for all.
                    pitch = 0 if self._plan.buffers[number].role == "weight" else buffer.size // self.layers
                    found += [(i * extent(spans) + span.start, buffer, i * pitch, span.padded) for i in range(layers)]
            return found

        inputs, outputs = submission.inputs.buffer, submission.outputs.buffer
        commands: list[Command] = [Copy(inputs, *place) for place in places(self._inputs)]
        commands += self._calls
        commands += [Copy(x, at, outputs, start, size) for start, x, at, size in places(self._outputs)]
        return self._gpu.driver.record(commands, layers)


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
    templates = [(cast(ShaderTemplate, plan.templates[number]), weights) for number, weights in numbers]
    shaders = tuple(f"// {layers} layers\n\n{template.code(layers, weights)}" for template, weights in templates)
    return dataclasses.replace(plan, buffers=tuple(buffers), shaders=shaders, steps=steps)
