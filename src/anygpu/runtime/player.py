"""Replays a plan: one submission and one wait a run, and one more for each value that it reads back."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from anygpu import plan as steps
from anygpu import stopwatch
from anygpu.dtypes import Array
from anygpu.errors import DeviceError, InputError, OversizeError, UnsupportedError, quoted
from anygpu.plan import Plan, Port, resolve
from anygpu.plan.sizes import Resolved
from anygpu.runtime.bindings import Bindings, Symbols, grown
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.native import POLLING_SECONDS, Call, Commands, Copy, Staging
from anygpu.runtime.resident import Resident
from anygpu.runtime.timing import has_timestamps, time_groups
from anygpu.stopwatch import mark

_READ_BYTES = 256
# Each move to a larger buffer means new bind groups.
_LEAST_ROOM = 1 << 20


class GuardError(Exception):
    """A value that was read back is not one that the plan holds for. `observed` has the run's reads so far."""

    def __init__(self, observed: list[Array]) -> None:
        self.observed = observed


class OutgrownError(GuardError, OversizeError):
    """A symbolic size has made a tensor larger than a binding. A plan traced for that size has it in pieces."""

    def __init__(self, observed: list[Array], message: str) -> None:
        super().__init__(observed)
        self.args = (message,)


class _Span(NamedTuple):
    """A port's data, and where it lies if it passes through a staging buffer."""

    port: Port
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def padded(self) -> int:
        return self.size + -self.size % 4

    def view(self, staged: Array) -> Array:
        return staged[self.start : self.start + self.size].view(self.port.stored).reshape(self.shape)


# A staging buffer and what passes through it. A run has several only if one buffer cannot be large enough.
_Batch = tuple[Staging, list[_Span]]


class Played(NamedTuple):
    """A step as it ran, after `reads` read-backs."""

    step: steps.Dispatch | steps.Copy
    command: Call | Copy
    reads: int


@dataclass
class Replay:
    """The steps that a run took. Its inputs are still in their buffers, so they give the same results again."""

    symbols: dict[str, int]
    steps: list[Played] = field(default_factory=list)
    reads: int = 0

    @property
    def commands(self) -> list[Call | Copy]:
        return [played.command for played in self.steps]


@dataclass
class _Run:
    """A run's commands. Where they depend on nothing but the symbols, they serve again."""

    symbols: dict[str, int]
    replay: Replay
    commands: list[Call | Copy] = field(default_factory=list)
    inputs: list[_Batch] = field(default_factory=list)
    outputs: list[_Batch] = field(default_factory=list)
    observed: list[Array] = field(default_factory=list)

    def add(self, step: steps.Dispatch | steps.Copy, command: Call | Copy) -> None:
        self.commands.append(command)
        self.replay.steps.append(Played(step, command, self.replay.reads))


class Player:
    def __init__(
        self, gpu: Gpu, plan: Plan, weights: MutableMapping[str, Any], weight_data: Mapping[str, Callable[[], Array]]
    ) -> None:
        self._gpu, self._plan = gpu, plan
        self._straight = all(isinstance(step, steps.Dispatch) for step in plan.steps)
        self._polling = POLLING_SECONDS if gpu.description.is_hardware else 0
        self._staging: dict[tuple[str, int], Staging] = {}
        self._most_staged = gpu.description.limits["max-buffer-size"] // 16 * 16
        self._last: _Run | None = None
        # The last run's final commands, and their recording for the next run.
        self._ahead: tuple[list[Call | Copy], Commands | None] = [], None
        self.replay = Replay({})
        status = [i for i, buffer in enumerate(plan.buffers) if buffer.role == "status"]
        self._status = [Port("", "int32", "int32", (len(plan.checks), 2), number) for number in status]
        with gpu.session():
            self._bindings = Bindings(gpu, plan, weights, weight_data)

    def run(
        self, feeds: Mapping[str, Array | Resident], symbols: Symbols, keep: Collection[str] = ()
    ) -> dict[str, Any]:
        """The outputs named in `keep` stay on the GPU, as Residents."""
        with self._gpu.session():
            try:
                return self._run(feeds, symbols, keep)
            except BaseException:
                # A run that ends early may leave the staging buffers half mapped, so the next one starts afresh.
                self._staging, self._last, self._ahead = {}, None, ([], None)
                raise

    @property
    def staging_bytes(self) -> int:
        return sum(staging.size for staging in self._staging.values())

    def gpu_time(self, repeats: int) -> float:
        """Median seconds that the GPU takes for the dispatches of the last run."""
        if not has_timestamps(self._gpu):
            raise DeviceError(f"{self._gpu.description} has no timestamp queries.")
        commands = self.replay.commands * repeats
        return statistics.median(time_groups(self._gpu, [commands])[0] for _ in range(5)) / repeats

    def _run(self, feeds: Mapping[str, Array | Resident], symbols: Symbols, keep: Collection[str]) -> dict[str, Any]:
        reusable = self._straight and not keep and not any(isinstance(value, Resident) for value in feeds.values())
        last = self._last if reusable and self._last is not None and self._last.symbols == symbols else None
        run = last or _Run(own := dict(symbols), Replay(own))
        results: dict[str, Any] = {}
        try:
            if last is None:
                self._begin(run, feeds, keep)
            self._upload(run, feeds)
            if last is None:
                self._play(self._plan.steps, run)
                results = self._end(run, keep)
        except OversizeError as error:
            raise OutgrownError(run.observed, str(error)) from None
        self._submit(run)
        for staging, _ in run.inputs + run.outputs:
            staging.request()
        # Recording takes about as long as a small model's kernels, so the next run's is done meanwhile.
        mark(stopwatch.RECORDING_AHEAD)
        # Sizes are in a uniform, so other sizes often take the same commands too.
        repeats = run.commands == self._ahead[0] or (reusable and not symbols)
        self._ahead = run.commands, Commands(self._gpu.device, run.commands) if repeats else None
        self._last, self.replay = run if reusable else None, run.replay
        arrays: list[tuple[str, Array]] = []
        for staging, spans in run.outputs:
            mark(stopwatch.WAITING)
            staged = staging.wait(self._polling)
            mark(stopwatch.DOWNLOAD)
            arrays += [(span.port.name, span.view(staged).astype(span.port.dtype)) for span in spans]
            staging.release()
        for check, (failed, index) in zip(self._plan.checks, arrays.pop()[1] if self._status else ()):
            if failed:
                size = resolve(check.size, run.symbols)
                raise InputError(f"{check.source} got index {index}, but its axis has {size} entries.")
        results.update(arrays)
        return {port.name: results[port.name] for port in self._plan.outputs}

    def _upload(self, run: _Run, feeds: Mapping[str, Array | Resident]) -> None:
        mark(stopwatch.UPLOAD)
        for staging, spans in run.inputs:
            staged = staging.wait()
            for span in spans:
                value: Any = 0 if span.port in self._status else feeds[span.port.name]
                np.copyto(span.view(staged), value, "unsafe")
            staging.release()
        mark(stopwatch.RECORDING)

    def _begin(self, run: _Run, feeds: Mapping[str, Array | Resident], keep: Collection[str]) -> None:
        mark(stopwatch.RECORDING)
        sizes, used = self._bindings.sizes(run.symbols), [port for port in self._plan.inputs if port.buffer is not None]
        on_host = [port for port in used if not isinstance(feeds[port.name], Resident)]
        run.inputs = self._batches("inputs", on_host + self._status, sizes)
        resident = _spans([port for port in used if isinstance(feeds[port.name], Resident)], sizes)
        sources = {span.port.name: cast(Resident, feeds[span.port.name]).buffer for span in resident}
        # A tensor that is given back, as it is or with more appended, stays in the buffer where it is.
        returned = {port.buffer: port for port in self._plan.outputs if port.name in keep}
        lent = {
            port.buffer: self._room(sources[port.name], port, returned[port.buffer], run)
            for port, *_ in resident
            if port.buffer is not None and port.buffer in returned
        }
        self._bindings.lend(lent)
        copied = [span for span in resident if span.port.buffer not in lent]
        run.commands += [Copy(sources[span.port.name], 0, self._buffer(span, run), 0, span.padded) for span in copied]
        for staging, spans in run.inputs:
            run.commands += [Copy(staging.buffer, s.start, self._buffer(s, run), 0, s.padded) for s in spans]

    def _room(self, present: Any, given: Port, returned: Port, run: _Run) -> Any:
        """A tensor's buffer, or a copy with room for what this run appends and for as much again."""
        (span,) = _spans([returned], self._bindings.sizes(run.symbols))
        if (needed := span.size + -span.size % 16) <= present.size:
            return present
        if needed > (limit := self._gpu.target.binding_bytes):
            name = quoted(given.name)
            raise UnsupportedError(f"{name} grows to {needed:,} bytes, but this device binds {limit:,} at most.")
        grows = given.shape != returned.shape
        buffer = self._gpu.allocate(min(max(2 * needed, _LEAST_ROOM), limit) if grows else needed)
        run.commands.append(Copy(present, 0, buffer, 0, present.size))
        return buffer

    def _play(self, block: Sequence[steps.Step], run: _Run) -> None:
        for step in block:
            match step:
                case steps.Dispatch():
                    run.add(step, self._bindings.call(step, run.symbols))
                case steps.Copy():
                    source, target = (self._bindings.buffer(n, run.symbols) for n in (step.source, step.destination))
                    run.add(step, Copy(source, 0, target, 0, resolve(step.bytes, run.symbols)))
                case steps.Read():
                    run.observed.append(self._read(step.buffer, len(step.expected), step.source, run))
                    if not step.bind(run.observed[-1].tolist(), run.symbols):
                        raise GuardError(run.observed)
                case steps.If():
                    holds = self._read(step.condition, 1, step.source, run)[0]
                    self._play(step.then if holds else step.otherwise, run)
                case steps.Loop():
                    while self._read(step.condition, 1, step.source, run)[0]:
                        self._play(step.body, run)

    def _read(self, number: int, words: int, source: str, run: _Run) -> Array:
        staging = self._stage("reads", 0, _READ_BYTES)
        run.commands.append(Copy(self._bindings.buffer(number, run.symbols), 0, staging.buffer, 0, 4 * words))
        self._submit(run)
        mark(stopwatch.ReadBack(source))
        run.commands = []
        run.replay.reads += 1
        staging.request()
        values = staging.wait(self._polling).view(np.int32)[:words].copy()
        staging.release()
        mark(stopwatch.RECORDING)
        return values

    def _submit(self, run: _Run) -> None:
        self._bindings.publish(run.symbols)
        expected, commands = self._ahead
        if commands is None or run.commands != expected:
            commands = Commands(self._gpu.device, run.commands)
        else:
            self._ahead = expected, None
        mark(stopwatch.SUBMITTING)
        commands.submit()

    def _end(self, run: _Run, keep: Collection[str]) -> dict[str, Resident]:
        """Add the copies of the outputs, and return those that stay on the GPU."""
        ports, sizes = self._plan.outputs, self._bindings.sizes(run.symbols)
        run.outputs = self._batches("outputs", [port for port in ports if port.name not in keep] + self._status, sizes)
        for staging, spans in run.outputs:
            run.commands += [Copy(self._buffer(s, run), 0, staging.buffer, s.start, s.padded) for s in spans if s.size]
        kept = {}
        for span in _spans([port for port in ports if port.name in keep], sizes):
            port, buffer = span.port, None
            if port.buffer in self._bindings.lent:
                buffer = self._buffer(span, run)
            elif span.size:
                source, buffer = self._buffer(span, run), self._gpu.allocate(span.size + -span.size % 16)
                run.commands.append(Copy(source, 0, buffer, 0, span.padded))
            kept[port.name] = Resident(self._gpu, buffer, span.shape, np.dtype(port.dtype), np.dtype(port.stored))
        return kept

    def _buffer(self, span: _Span, run: _Run) -> Any:
        assert span.port.buffer is not None
        return self._bindings.buffer(span.port.buffer, run.symbols)

    def _batches(self, what: str, ports: list[Port], sizes: Resolved) -> list[_Batch]:
        """At least one, since a run ends by waiting for a buffer."""
        spans = _spans(ports, sizes)
        batches: list[_Batch] = []
        while _extent(spans) > self._most_staged:
            if not (taken := [span for span in spans if span.start + span.size <= self._most_staged]):
                raise OversizeError(f"one of the {what} takes {spans[0].size:,} bytes, more than a buffer holds.")
            batches.append((self._stage(what, len(batches), _extent(taken)), taken))
            spans = _spans([span.port for span in spans[len(taken) :]], sizes)
        return [*batches, (self._stage(what, len(batches), _extent(spans)), spans)]

    def _stage(self, what: str, number: int, needed: int) -> Staging:
        staging = self._staging.get((what, number))
        if staging is None or staging.size < needed:
            size = grown(needed, staging, self._most_staged)
            staging = self._staging[what, number] = Staging(self._gpu.device, size, upload=what == "inputs")
            if what == "inputs":
                staging.request()
        return staging


def _extent(spans: list[_Span]) -> int:
    end = spans[-1].start + spans[-1].size if spans else 0
    return end + -end % 16 or 16


def _spans(ports: Iterable[Port], sizes: Resolved) -> list[_Span]:
    spans, start = [], 0
    for port in ports:
        shape = tuple(map(sizes.__getitem__, port.shape))
        size = math.prod(shape) * np.dtype(port.stored).itemsize
        spans.append(_Span(port, shape, start, size))
        start += size + -size % 16
    return spans
