"""Runs a plan again and again on its own results, with no work on the host for each dispatch or tensor.

The runs share one list of commands, and only the uniform changes. Each is submitted before the one before it is read.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anygpu.graph.dtypes import Array
from anygpu.plan import Plan, Port, grid
from anygpu.plan.sizes import Resolved, Size
from anygpu.runtime.bindings import Symbols
from anygpu.runtime.device_array import DeviceArray
from anygpu.runtime.drivers.base import Buffer, Command, Copy
from anygpu.runtime.executor import Executor
from anygpu.runtime.pacing import cut
from anygpu.runtime.spans import extent, require_passed, spans_of, status_ports
from anygpu.runtime.staging import Staging

_IN_FLIGHT = 2
# Sizes are worked out for this many runs at once, and working buffers get room for them.
_RUNS_AHEAD = 512
_ON_ARRAYS: dict[str, np.ufunc] = {
    "sum": np.add, "product": np.multiply, "quotient": np.floor_divide, "remainder": np.mod, "min": np.minimum,
    "max": np.maximum,
}  # fmt: skip
_RELATIONS: dict[str, np.ufunc] = {"zero": np.equal, "nonzero": np.not_equal, "nonnegative": np.greater_equal}


class _Turn(NamedTuple):
    """What a run has for itself. There is one more than can be in flight, so the last that was read stays intact."""

    before: list[Command]
    after: list[Command]
    carried: dict[str, Buffer]
    staging: Staging


class Repeat:
    """Goes on from the executor's last run, whose other inputs are still in their buffers.

    `state` has the inputs that are the outputs of their names. The output `result` is read, and is the input `fed`.
    `symbols` are the next run's, and those that differ from the last run's go on growing at that rate.
    Once a method has raised, or the executor has run again, only `done` and `state` may be used. `done` counts the runs
    that were read, and may be set back by one.
    """

    def __init__(
        self, executor: Executor, symbols: Symbols, state: Mapping[str, DeviceArray], fed: str, result: str
    ) -> None:
        self._gpu, self._plan, self._bindings = executor.gpu, executor.plan, executor.bindings
        self._pacer = executor.pacer
        self._growth = {name: (last, symbols[name] - last) for name, last in executor.replay.symbols.items()}
        self._state, self._outputs = state, {port.name: port for port in self._plan.outputs}
        self.done = self._started = 0
        self._last_symbols, sizes = executor.replay.symbols, Resolved(symbols)
        self._read = spans_of([self._outputs[result], *status_ports(self._plan)], sizes)
        pairs = _carried(self._plan, [*state], fed, result)
        self._carried = [(given, spans_of([made], sizes)[0]) for given, made in pairs]
        with self._gpu.in_use():
            kept = [
                {given.name: self._gpu.allocate(extent([made])) for given, made in self._carried}
                for _ in range(_IN_FLIGHT + 1)
            ]
            # First, since a buffer that grows loses what it holds.
            self._gpu.driver.submit(self._gpu.driver.record(self._saving(kept[0])))
            self._rooms = self._bindings.reserve(symbols, self._symbols(_RUNS_AHEAD))
            self._turns = [self._new_turn(kept[number - 1], carried) for number, carried in enumerate(kept)]
            self._calls = [self._bindings.call(step, symbols) for step in self._plan.dispatches()]
        self._places: defaultdict[Size, list[int]] = defaultdict(list)
        for place, step in enumerate(self._plan.dispatches()):
            if not isinstance(step.workgroups, int):
                self._places[step.workgroups].append(place)
        self._ahead: dict[int, list[int]] = {}
        self._counts: list[int] | None = None
        self._launched: list[Command] = []

    @staticmethod
    def suits(executor: Executor, state: Mapping[str, DeviceArray], fed: str, result: str) -> bool:
        """Whether each input is appended to, or else is replaced by a tensor of the same form."""
        carried = _carried(executor.plan, [*state], fed, result)
        is_steady = all((given.shape, given.stored) == (made.shape, made.stored) for given, made in carried)
        return executor.is_straight and executor.is_whole and is_steady

    def next(self, most: int) -> Array | None:
        """The next run's result, of at `most` so many more. None if it needs a larger buffer, or another plan."""
        with self._gpu.in_use():
            while self._started < self.done + min(most, _IN_FLIGHT) and self._start():
                self._started += 1
            if self._started == self.done:
                return None
            staging = self._turns[(self.done + 1) % len(self._turns)].staging
            staged = staging.wait()
            result, *status = (span.view(staged).copy() for span in self._read)
            staging.release()
        for marks in status:
            require_passed(self._plan, marks, self._symbols(self.done + 1))
        self.done += 1
        return result

    def state(self) -> dict[str, DeviceArray]:
        """After the last run that was read and passed its checks."""
        sizes, carried = Resolved(self._symbols(self.done)), self._turns[self.done % len(self._turns)].carried
        shapes = {name: tuple(sizes[size] for size in self._outputs[name].shape) for name in self._state}
        return {
            name: replace(x, buffer=carried.get(name, x.buffer), shape=shapes[name]) for name, x in self._state.items()
        }

    def _symbols(self, run: int) -> dict[str, int]:
        return {name: last + run * rate for name, (last, rate) in self._growth.items()}

    def _own(self, port: Port) -> Buffer:
        assert port.buffer is not None
        buffer: Buffer = self._bindings.buffer(port.buffer, self._last_symbols)
        return buffer

    def _saving(self, carried: Mapping[str, Buffer]) -> list[Command]:
        return [Copy(self._own(made.port), 0, carried[given.name], 0, made.padded) for given, made in self._carried]

    def _new_turn(self, earlier: Mapping[str, Buffer], carried: dict[str, Buffer]) -> _Turn:
        staging = Staging(self._gpu, extent(self._read), upload=False)
        before = [Copy(earlier[given.name], 0, self._own(given), 0, made.padded) for given, made in self._carried]
        # A new buffer holds zeros.
        before += [Copy(self._gpu.allocate(x.size), 0, self._own(x.port), 0, x.size) for x in self._read[1:]]
        reading = [Copy(self._own(span.port), 0, staging.buffer, span.start, span.padded) for span in self._read]
        return _Turn([*before], [*self._saving(carried), *reading], carried, staging)

    def _look_ahead(self, first: int) -> None:
        """Work out for many runs at once whether the plan and its buffers hold, and how many workgroups each takes."""
        runs = np.arange(first, first + _RUNS_AHEAD)
        symbols = {name: last + runs * rate for name, (last, rate) in self._growth.items()}

        def values(size: Size) -> Array:
            if isinstance(size, tuple):
                return functools.reduce(_ON_ARRAYS[size[0]], map(values, size[1:]))
            return symbols[size] if isinstance(size, str) else np.full_like(runs, size)

        # A divisor may be 0 where a guard fails.
        with np.errstate(divide="ignore"):
            tests = [values(size) <= room for size, room in self._rooms.items()]
            tests += [_RELATIONS[guard.relation](values(guard.size), 0) for guard in self._plan.guards]
            counts = np.reshape([values(size) for size in self._places], (-1, len(runs))).T.tolist()
        holds = np.asarray(np.reshape(tests, (-1, len(runs))).all(0))
        self._ahead = dict(zip(runs[holds].tolist(), itertools.compress(counts, holds)))

    def _start(self) -> bool:
        if (run := self._started + 1) not in self._ahead:
            self._look_ahead(run)
        if (counts := self._ahead.get(run)) is None:
            return False
        if counts != self._counts:
            for count, places in zip(counts, self._places.values()):
                for place in places if self._calls[places[0]].grid != grid(count) else ():
                    self._calls[place] = self._calls[place]._replace(grid=grid(count))
            self._counts, self._launched = counts, [call for call in self._calls if call.grid[0]]
        turn, driver, symbols = self._turns[run % len(self._turns)], self._gpu.driver, self._symbols(run)
        if (parts := self._pacer.parts(symbols)) is None:
            steps = [(step, call) for step, call in zip(self._plan.dispatches(), self._calls) if call.grid[0]]
            submissions = cut([x.call for step, call in steps for x in self._pacer.slices(step, call, symbols)])
        elif len(parts) == 1:
            submissions = [self._launched]
        else:
            submissions = [[call for call in self._calls[part] if call.grid[0]] for part in parts]
        submissions[0] = [*turn.before, *submissions[0]]
        submissions[-1] = [*submissions[-1], *turn.after]
        self._bindings.publish(symbols)
        for commands in submissions:
            driver.submit(driver.record(commands, is_queued=True))
        turn.staging.request()
        return True


def _carried(plan: Plan, state: list[str], fed: str, result: str) -> list[tuple[Port, Port]]:
    """The inputs that must be copied from an output, each with that output."""
    outputs, sources = {port.name: port for port in plan.outputs}, {name: name for name in state} | {fed: result}
    pairs = [(port, outputs[sources[port.name]]) for port in plan.inputs if port.name in sources]
    return [(given, made) for given, made in pairs if made.buffer not in (None, given.buffer)]
