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
from anygpu.errors import DeviceError, InputError, UnsupportedError, quoted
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
    inputs: list[_Span]
    commands: list[Call | Copy]
    replay: Replay
    outputs: list[_Span] = field(default_factory=list)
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
        self._staging: dict[str, Staging] = {}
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
        run = last or self._begin(feeds, symbols, keep)
        mark(stopwatch.UPLOAD)
        upload = self._staging["inputs"]
        staged = upload.wait()
        for span in run.inputs:
            value: Any = 0 if span.port in self._status else feeds[span.port.name]
            np.copyto(span.view(staged), value, "unsafe")
        upload.release()
        mark(stopwatch.RECORDING)
        results: dict[str, Any] = {}
        if last is None:
            self._play(self._plan.steps, run)
            results = self._end(run, keep)
        download = self._staging["outputs"]
        self._submit(run)
        upload.request()
        download.request()
        # Recording takes about as long as a small model's kernels, so the next run's is done meanwhile.
        mark(stopwatch.RECORDING_AHEAD)
        # Sizes are in a uniform, so other sizes often take the same commands too.
        repeats = run.commands == self._ahead[0] or (reusable and not symbols)
        self._ahead = run.commands, Commands(self._gpu.device, run.commands) if repeats else None
        self._last, self.replay = run if reusable else None, run.replay
        mark(stopwatch.WAITING)
        staged = download.wait(self._polling)
        mark(stopwatch.DOWNLOAD)
        arrays = [span.view(staged).astype(span.port.dtype) for span in run.outputs]
        download.release()
        for check, (failed, index) in zip(self._plan.checks, arrays.pop() if self._status else ()):
            if failed:
                size = resolve(check.size, run.symbols)
                raise InputError(f"{check.source} got index {index}, but its axis has {size} entries.")
        results.update((span.port.name, array) for span, array in zip(run.outputs, arrays))
        return {port.name: results[port.name] for port in self._plan.outputs}

    def _begin(self, feeds: Mapping[str, Array | Resident], symbols: Symbols, keep: Collection[str]) -> _Run:
        mark(stopwatch.RECORDING)
        symbols = dict(symbols)
        sizes, used = self._bindings.sizes(symbols), [port for port in self._plan.inputs if port.buffer is not None]
        spans = _spans([*(port for port in used if not isinstance(feeds[port.name], Resident)), *self._status], sizes)
        upload = self._stage("inputs", _extent(spans)).buffer
        run = _Run(symbols, spans, [], Replay(symbols))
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
        run.commands += [Copy(upload, span.start, self._buffer(span, run), 0, span.padded) for span in spans]
        return run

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
        staging = self._stage("reads", _READ_BYTES)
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
        run.outputs = _spans([*(port for port in ports if port.name not in keep), *self._status], sizes)
        download = self._stage("outputs", _extent(run.outputs)).buffer
        run.commands += [Copy(self._buffer(s, run), 0, download, s.start, s.padded) for s in run.outputs if s.size]
        kept = {}
        for span in _spans([port for port in ports if port.name in keep], sizes):
            port, buffer = span.port, None
            if port.buffer in self._bindings.lent:
                buffer = self._buffer(span, run)
            elif span.size:
                buffer = self._gpu.allocate(span.size + -span.size % 16)
                run.commands.append(Copy(self._buffer(span, run), 0, buffer, 0, span.padded))
            kept[port.name] = Resident(self._gpu, buffer, span.shape, np.dtype(port.dtype), np.dtype(port.stored))
        return kept

    def _buffer(self, span: _Span, run: _Run) -> Any:
        assert span.port.buffer is not None
        return self._bindings.buffer(span.port.buffer, run.symbols)

    def _stage(self, what: str, needed: int) -> Staging:
        present = self._staging.get(what)
        if present is None or present.size < needed:
            limit = self._gpu.description.limits["max-buffer-size"] // 16 * 16
            if needed > limit:
                raise UnsupportedError(f"the {what} take {needed:,} bytes, but this device moves {limit:,} at most.")
            self._staging[what] = Staging(self._gpu.device, grown(needed, present, limit), upload=what == "inputs")
            if what == "inputs":
                self._staging[what].request()
        return self._staging[what]


def _extent(spans: list[_Span]) -> int:
    return (spans[-1].start + spans[-1].size if spans else 0) // 16 * 16 + 16


def _spans(ports: Iterable[Port], sizes: Resolved) -> list[_Span]:
    spans, start = [], 0
    for port in ports:
        shape = tuple(map(sizes.__getitem__, port.shape))
        size = math.prod(shape) * np.dtype(port.stored).itemsize
        spans.append(_Span(port, shape, start, size))
        start += size + -size % 16
    return spans
