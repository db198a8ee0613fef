"""Executes a plan: one submission and one wait a run, and one more for each value that it reads back.

A run that may take long goes in several submissions, with no wait between them.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from anygpu import limits
from anygpu import plan as steps
from anygpu.errors import DeviceError, OversizeError, UnsupportedError, quoted
from anygpu.graph.dtypes import Array
from anygpu.plan import Plan, Port, resolve
from anygpu.plan.pacing import Speed, microseconds
from anygpu.plan.sizes import Resolved
from anygpu.runtime.bindings import Bindings, Symbols, grown
from anygpu.runtime.calibration import calibration
from anygpu.runtime.device_array import DeviceArray
from anygpu.runtime.drivers.base import Buffer, Call, Command, Copy
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.pacing import Pacer, cut, timed
from anygpu.runtime.spans import Span, checked_outputs, extent, fill, require_passed, spans_of, status_ports, taken
from anygpu.runtime.stack import Stack
from anygpu.runtime.staging import Staging
from anygpu.runtime.timing import has_timestamps, time_groups
from anygpu.support import stopwatch
from anygpu.support.stopwatch import mark

_READ_BYTES = 512
# A long loop is submitted in parts, so that the GPU works while the rest is recorded.
_MOST_COMMANDS = 1024
# Each move to a larger buffer means new bind groups.
_LEAST_ROOM = 1 << 20
# Bounds on the staging buffers that a plan keeps for runs that overlap.
_MOST_SLOTS, STAGED_BYTES = 8, 256 << 20

Feeds = Mapping[str, Array | DeviceArray]
# Waits for a run that has been submitted, and gives its outputs. It is called once, on any thread.
Finish = Callable[[], dict[str, Any]]


class GuardError(Exception):
    """A value that was read back is not one that the plan holds for. `observed` has the run's reads so far."""

    def __init__(self, observed: list[Array]) -> None:
        self.observed = observed


class OutgrownError(GuardError, OversizeError):
    """A symbolic size has made a tensor larger than a binding. A plan traced for that size has it in shards."""

    def __init__(self, observed: list[Array], message: str) -> None:
        super().__init__(observed)
        self.args = (message,)


# A staging buffer and what passes through it. A run has several only if one buffer cannot be large enough.
_Batch = tuple[Staging, list[Span]]


class Executed(NamedTuple):
    """A step as it ran, after `reads` read-backs."""

    step: steps.Dispatch | steps.Copy
    command: Command
    reads: int


@dataclass
class Replay:
    """The steps that a run took. Its inputs are still in their buffers, so they give the same results again."""

    symbols: dict[str, int]
    speed: Speed
    steps: list[Executed] = field(default_factory=list)
    reads: int = 0

    @property
    def commands(self) -> list[Command]:
        """With their estimates, by which whatever replays them can cut them."""
        sizes = Resolved(self.symbols)
        return [
            timed(cast(Call, x), sizes[microseconds(step, self.speed)]) if isinstance(step, steps.Dispatch) else x
            for step, x, _ in self.steps
        ]


@dataclass
class _Slot:
    """What one run in flight needs for itself. The plan's buffers are shared, since the GPU takes runs in turn."""

    staging: dict[tuple[str, int], Staging] = field(default_factory=dict)
    last: "_Run | None" = None
    # The last run's final submissions, and their recordings for the next run.
    ahead: tuple[list[list[Command]], list[object] | None] = field(default_factory=lambda: ([], None))

    @property
    def bytes(self) -> int:
        return sum(staging.size for staging in self.staging.values())


@dataclass
class _Run:
    """A run's commands. Where they depend on nothing but the symbols, they serve again."""

    symbols: dict[str, int]
    replay: Replay
    # Where each submission but the first starts, if that is known ahead. Otherwise each dispatch gets an estimate.
    starts: list[int] | None = None
    commands: list[Command] = field(default_factory=list)
    # The commands that were submitted last, as they were cut.
    submissions: list[list[Command]] = field(default_factory=list)
    inputs: list[_Batch] = field(default_factory=list)
    outputs: list[_Batch] = field(default_factory=list)
    observed: list[Array] = field(default_factory=list)
    trips: limits.Trips | None = None

    def add(self, step: steps.Dispatch | steps.Copy, command: Command) -> None:
        self.commands.append(command)
        self.replay.steps.append(Executed(step, command, self.replay.reads))


class Executor:
    """One thread at a time may start runs."""

    # Whether the plan's ports are the caller's tensors, and not shards of them.
    is_whole = True

    def __init__(
        self, gpu: Gpu, plan: Plan, weights: MutableMapping[str, Any], weight_data: Mapping[str, Callable[[], Array]]
    ) -> None:
        self.gpu, self.plan, self.weights = gpu, plan, weights
        self.is_straight = all(isinstance(step, steps.Dispatch) for step in plan.steps)
        self._most_staged = gpu.description.limits["max-buffer-size"] // 16 * 16
        self._slot, self._free_slots = _Slot(), list[_Slot]()
        self.replay = Replay({}, speed := calibration(gpu).gpu.speed)
        # What the last `map` built, for the next one.
        self.spare_stack: Stack | None = None
        self._status = status_ports(plan)
        self.bindings = Bindings(gpu, plan, weights, weight_data)
        self.pacer = Pacer(gpu, plan, self.bindings, speed)

    def run(self, feeds: Feeds, symbols: Symbols, keep: Collection[str] = ()) -> dict[str, Any]:
        return self.start(feeds, symbols, keep)()

    def start(self, feeds: Feeds, symbols: Symbols, keep: Collection[str] = (), is_urgent: bool = True) -> Finish:
        """The outputs named in `keep` stay on the GPU, as DeviceArrays. Unless `is_urgent`, the last wait is asleep."""
        # A run that ends early may leave its staging buffers half mapped, and so never gives its slot back.
        slot = self._slot = self._free_slots.pop() if self._free_slots else _Slot()
        reusable = self.is_straight and not keep and not any(isinstance(value, DeviceArray) for value in feeds.values())
        last = slot.last if reusable and slot.last is not None and slot.last.symbols == symbols else None
        run = last or _Run(own := dict(symbols), Replay(own, self.pacer.speed))
        kept: list[tuple[Port, DeviceArray]] = []
        with self.gpu.in_use():
            try:
                if last is None:
                    self._begin(run, feeds, keep)
                self._upload(run, feeds)
                if last is None:
                    self._execute_plan(run)
                    kept = self._end(run, keep)
            except OversizeError as error:
                raise OutgrownError(run.observed, str(error)) from None
            self._submit(run)
            for staging, _ in run.inputs + run.outputs:
                staging.request()
        slot.last, self.replay = run if reusable else None, run.replay
        return functools.partial(self._finish, run, kept, slot, self._free_slots, is_urgent)

    def release(self) -> None:
        """Give back the memory of all but the weights, until the next run."""
        self._slot, self._free_slots, self.replay = _Slot(), [], Replay({}, self.pacer.speed)
        self.spare_stack = None
        self.pacer.release()
        self.bindings.release()

    @property
    def staging_bytes(self) -> int:
        return self._slot.bytes

    @property
    def held_bytes(self) -> int:
        """What `release` would give back."""
        stacked = stack.held_bytes if (stack := self.spare_stack) else 0
        return stacked + self.bindings.held_bytes + sum(slot.bytes for slot in self._free_slots.copy())

    def gpu_time(self, repeats: int) -> float:
        """Median seconds that the GPU takes for the dispatches of the last run."""
        if not has_timestamps(self.gpu):
            raise DeviceError(f"{self.gpu.description} has no timestamp queries.")
        commands = self.replay.commands * repeats
        return statistics.median(time_groups(self.gpu, [commands])[0] for _ in range(5)) / repeats

    def _execute_plan(self, run: _Run) -> None:
        if not self.is_straight or (parts := self.pacer.parts(run.symbols)) is None:
            self._execute(self.plan.steps, run)
            return
        run.starts = []
        for number, part in enumerate(parts):
            run.starts += [len(run.commands)] * (number > 0)
            self._execute(self.plan.steps[part], run)

    def _finish(
        self, run: _Run, kept: list[tuple[Port, DeviceArray]], slot: _Slot, free: list[_Slot], is_urgent: bool
    ) -> dict[str, Any]:
        values: list[tuple[Port, Any]] = [*kept]
        with self.gpu.in_use():
            # Recording takes about as long as a small model's kernels, so the next run's is done meanwhile.
            mark(stopwatch.RECORDING_AHEAD)
            # Sizes are in a uniform, so other sizes often take the same commands too.
            repeats = run.submissions == slot.ahead[0] or (slot.last is not None and not run.symbols)
            driver = self.gpu.driver
            ahead = list(map(driver.record, run.submissions)) if repeats and driver.records_ahead else None
            slot.ahead = run.submissions, ahead
            for staging, spans in run.outputs:
                mark(stopwatch.WAITING)
                staged = staging.wait(is_urgent)
                mark(stopwatch.DOWNLOAD)
                values += taken(staged, spans, staging)
                staging.release()
        if not free or (len(free) < _MOST_SLOTS and len(free) * slot.bytes < STAGED_BYTES):
            free.append(slot)
        return checked_outputs(self.plan, values, run.symbols)

    def _upload(self, run: _Run, feeds: Feeds) -> None:
        mark(stopwatch.UPLOAD)
        for staging, spans in run.inputs:
            fill(staging.wait(), spans, feeds, staging)
            staging.release()
        mark(stopwatch.RECORDING)

    def _begin(self, run: _Run, feeds: Feeds, keep: Collection[str]) -> None:
        mark(stopwatch.RECORDING)
        sizes, used = self.bindings.sizes(run.symbols), [port for port in self.plan.inputs if port.buffer is not None]
        on_host = [port for port in used if not isinstance(feeds[port.name], DeviceArray)]
        run.inputs = self._batches("inputs", on_host + self._status, sizes)
        on_device = spans_of([port for port in used if isinstance(feeds[port.name], DeviceArray)], sizes)
        sources: dict[str, Any] = {port.name: cast(DeviceArray, feeds[port.name]).buffer for port, *_ in on_device}
        # A tensor that is given back, as it is or with more appended, stays in the buffer where it is.
        returned = {port.buffer: port for port in self.plan.outputs if port.name in keep}
        lent = {
            port.buffer: self._room(sources[port.name], port, returned[port.buffer], run)
            for port, *_ in on_device
            if port.buffer is not None and port.buffer in returned
        }
        self.bindings.lend(lent)
        copied = [span for span in on_device if span.port.buffer not in lent]
        run.commands += [Copy(sources[span.port.name], 0, self._buffer(span, run), 0, span.padded) for span in copied]
        for staging, spans in run.inputs:
            run.commands += [Copy(staging.buffer, s.start, self._buffer(s, run), 0, s.padded) for s in spans]

    def _room(self, present: Buffer | None, given: Port, returned: Port, run: _Run) -> Buffer:
        """A tensor's buffer, or a copy with room for what this run appends and for as much again."""
        (span,) = spans_of([returned], self.bindings.sizes(run.symbols))
        needed = span.size + -span.size % 16
        if present is not None and needed <= present.size:
            return present
        if needed > (limit := self.gpu.target.binding_bytes):
            name = quoted(given.name)
            raise UnsupportedError(f"{name} grows to {needed:,} bytes, but this device binds {limit:,} at most.")
        grows = given.shape != returned.shape
        buffer = self.gpu.allocate(min(max(2 * needed, _LEAST_ROOM), limit) if grows else needed)
        if present is not None:
            run.commands.append(Copy(present, 0, buffer, 0, present.size))
        return buffer

    def _execute(self, block: Sequence[steps.Step], run: _Run) -> None:
        for step in block:
            match step:
                case steps.Dispatch():
                    if not (call := self.bindings.call(step, run.symbols)).grid[0]:
                        continue
                    if run.starts is not None:
                        run.add(step, call)
                    else:
                        for part in self.pacer.slices(step, call, run.symbols):
                            run.add(*part)
                case steps.Copy():
                    self._copy(step, 0, run)
                case steps.Read():
                    run.observed.append(self._read(step.buffer, len(step.expected), step.source, run))
                    if not step.bind(run.observed[-1].tolist(), run.symbols):
                        raise GuardError(run.observed)
                case steps.If():
                    holds = self._read(step.condition, 1, step.source, run)[0]
                    self._execute(step.then if holds else step.otherwise, run)
                case steps.Loop():
                    self._loop(step, run)

    def _copy(self, step: steps.Copy, row: int, run: _Run) -> None:
        source, target = (self.bindings.buffer(n, run.symbols) for n in (step.source, step.destination))
        size = self.bindings.sizes(run.symbols)[step.bytes]
        run.add(step, Copy(source, 0, target, row * size, size))

    def _loop(self, step: steps.Loop, run: _Run) -> None:
        trips = run.trips = run.trips or limits.Trips(functools.partial(self._given_bytes, run.symbols))

        def repeat(count: int) -> None:
            for row in range(count):
                trips.add(step.source, step.is_counted)
                self._execute(step.body, run)
                for stack in step.stacks:
                    self._copy(stack, row, run)
                if len(run.commands) > _MOST_COMMANDS:
                    self._submit(run)
                    run.commands = []

        if step.trips is not None:
            repeat(resolve(step.trips, run.symbols))
        while step.condition is not None and (count := self._read(step.condition, 1, step.source, run)[0]):
            repeat(count)

    def _given_bytes(self, symbols: Symbols) -> int:
        return self.plan.bytes("weight", symbols) + self.plan.bytes("input", symbols)

    def _read(self, number: int, words: int, source: str, run: _Run) -> Array:
        # What is read may come from an overflow, so such a plan's status comes along.
        status = spans_of(self._status * self.plan.rounds, self.bindings.sizes(run.symbols))
        staging = self._stage("reads", 0, _READ_BYTES + extent(status))
        run.commands += [Copy(self._buffer(span, run), 0, staging.buffer, _READ_BYTES, span.size) for span in status]
        run.commands.append(Copy(self.bindings.buffer(number, run.symbols), 0, staging.buffer, 0, 4 * words))
        self._submit(run)
        mark(stopwatch.ReadBack(source))
        run.commands = []
        run.replay.reads += 1
        staging.request()
        staged = staging.wait()
        values, checked = staged.view(np.int32)[:words].copy(), taken(staged[_READ_BYTES:], status, staging)
        staging.release()
        for _, marks in checked:
            require_passed(self.plan, marks, run.symbols)
        mark(stopwatch.RECORDING)
        return values

    def _submit(self, run: _Run) -> None:
        self.bindings.publish(run.symbols)
        if run.starts is None:
            run.submissions = cut(run.commands)
        elif not run.submissions:
            run.submissions = [run.commands[a:b] for a, b in itertools.pairwise([0, *run.starts, len(run.commands)])]
        driver, (expected, ahead) = self.gpu.driver, self._slot.ahead
        if ahead is not None and run.submissions == expected:
            self._slot.ahead = expected, None
        else:
            ahead = None
        # One by one, so that the GPU works while the rest is recorded.
        for number, commands in enumerate(run.submissions):
            recording = driver.record(commands) if ahead is None else ahead[number]
            if number == 0:
                mark(stopwatch.SUBMITTING)
            driver.submit(recording)

    def _end(self, run: _Run, keep: Collection[str]) -> list[tuple[Port, DeviceArray]]:
        """Add the copies of the outputs, and return those that stay on the GPU."""
        ports, sizes = self.plan.outputs, self.bindings.sizes(run.symbols)
        run.outputs = self._batches("outputs", [port for port in ports if port.name not in keep] + self._status, sizes)
        for staging, spans in run.outputs:
            run.commands += [Copy(self._buffer(s, run), 0, staging.buffer, s.start, s.padded) for s in spans if s.size]
        kept = []
        for span in spans_of([port for port in ports if port.name in keep], sizes):
            port, buffer = span.port, None
            if port.buffer in self.bindings.lent:
                buffer = self._buffer(span, run)
            elif span.size:
                source, buffer = self._buffer(span, run), self.gpu.allocate(span.size + -span.size % 16)
                run.commands.append(Copy(source, 0, buffer, 0, span.padded))
            kept.append((port, DeviceArray(self.gpu, buffer, span.shape, np.dtype(port.dtype), np.dtype(port.stored))))
        return kept

    def _buffer(self, span: Span, run: _Run) -> Any:
        assert span.port.buffer is not None
        return self.bindings.buffer(span.port.buffer, run.symbols)

    def _batches(self, what: str, ports: list[Port], sizes: Resolved) -> list[_Batch]:
        """At least one, since a run ends by waiting for a buffer."""
        spans = spans_of(ports, sizes)
        batches: list[_Batch] = []
        while extent(spans) > self._most_staged:
            if not (first := [span for span in spans if span.start + span.size <= self._most_staged]):
                raise OversizeError(f"one of the {what} takes {spans[0].size:,} bytes, more than a buffer holds.")
            batches.append((self._stage(what, len(batches), extent(first)), first))
            spans = spans_of([span.port for span in spans[len(first) :]], sizes)
        return [*batches, (self._stage(what, len(batches), extent(spans)), spans)]

    def _stage(self, what: str, number: int, needed: int) -> Staging:
        staging = self._slot.staging.get((what, number))
        if staging is None or staging.size < needed:
            size = grown(needed, staging, self._most_staged)
            staging = self._slot.staging[what, number] = Staging(self.gpu, size, upload=what == "inputs")
        return staging
