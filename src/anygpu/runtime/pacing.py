"""Cuts a run into submissions that no watchdog minds. `plan/pacing.py` has the estimate."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from anygpu.plan import Dispatch, Plan, Size, grid
from anygpu.plan.pacing import SUBMISSION_MICROSECONDS, Speed, microseconds, slice_length, sliceable
from anygpu.plan.sizes import Resolved
from anygpu.runtime.bindings import Bindings, Symbols
from anygpu.runtime.drivers.base import Binding, Call, Command
from anygpu.runtime.gpu import Gpu

_UNIFORM_WORDS = 64
_MOST_REMEMBERED = 1024

_Item = TypeVar("_Item")
_Timer = Callable[[Gpu, Sequence[Sequence[Command]]], list[float]]


class _TimedGrid(tuple[int, int]):
    """To a driver it is any grid. So a call keeps its estimate wherever it is replayed."""

    microseconds: int


class Slice(NamedTuple):
    """A dispatch or a part of one. `step` describes that part alone."""

    step: Dispatch
    call: Call


class Pacer:
    """For one plan. Its methods are called inside `Gpu.in_use`."""

    def __init__(self, gpu: Gpu, plan: Plan, bindings: Bindings, speed: Speed) -> None:
        self._gpu, self._plan, self._bindings, self.speed = gpu, plan, bindings, speed
        self._parts: dict[tuple[int, ...], list[slice] | None] = {}
        self._last: dict[int, tuple[Call, int, list[Slice]]] = {}

    @functools.cached_property
    def _times(self) -> dict[int, Size]:
        return {id(step): microseconds(step, self.speed) for step in self._plan.dispatches()}

    def total(self, symbols: Symbols) -> int:
        """The microseconds of a plan that has only dispatches."""
        return sum(self._each(symbols))

    def parts(self, symbols: Symbols) -> list[slice] | None:
        """The steps of such a plan in each submission, or None if a dispatch may need slices.

        One answer serves all sizes up to the next powers of two, so that most runs estimate nothing.
        """
        if (key := tuple([int(symbols[name] - 1).bit_length() for name in sorted(symbols)])) not in self._parts:
            if len(self._parts) >= _MOST_REMEMBERED:
                self._parts.clear()
            self._parts[key] = self._planned(symbols, {name: 1 << bits for name, bits in zip(sorted(symbols), key)})
        return self._parts[key]

    def _each(self, symbols: Symbols) -> list[int]:
        sizes = Resolved(symbols)
        return [sizes[self._times[id(step)]] for step in self._plan.steps]

    def _planned(self, symbols: Symbols, ceilings: Symbols) -> list[slice] | None:
        try:
            times = list(map(max, self._each(symbols), self._each(ceilings)))
        except ZeroDivisionError:
            # The ceilings need not pass the plan's guards.
            return None
        if max(times, default=0) > SUBMISSION_MICROSECONDS:
            return None
        ends = itertools.accumulate(map(len, _packed(times, int)), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def slices(self, step: Dispatch, call: Call, symbols: Symbols) -> list[Slice]:
        """The call with its estimate, in as many parts as that asks for."""
        sizes = self._bindings.sizes(symbols)
        time = sizes[self._times[id(step)]]
        if (last := self._last.get(id(step))) is not None and last[0] is call and last[1] == time:
            return last[2]
        workgroups = sizes[step.workgroups]
        if (length := slice_length(workgroups, time, self.speed.units)) < workgroups:
            return self._sliced(step, symbols, length)
        self._last[id(step)] = last = call, time, [Slice(step, timed(call, time))]
        return last[2]

    def release(self) -> None:
        """A call holds its buffers."""
        self._last = {}

    def _sliced(self, step: Dispatch, symbols: Symbols, length: int) -> list[Slice]:
        """Each slice has a uniform of its own. Making those takes no time beside so long a dispatch."""
        gpu, sizes, layout = self._gpu, self._bindings.sizes(symbols), step.layout._replace(has_uniform=True)
        (pipeline,) = gpu.pipelines([(sliceable(self._plan.shaders[step.shader]), layout)])
        workgroups, known = sizes[step.workgroups], len(step.symbols)
        firsts = np.arange(0, workgroups, length)
        values = np.zeros((len(firsts), (known // _UNIFORM_WORDS + 1) * _UNIFORM_WORDS), np.int32)
        values[:, :known] = [name if isinstance(name, int) else symbols.get(name, 1) for name in step.symbols]
        values[:, known] = firsts + 1
        uniform, pitch = gpu.allocate(values.nbytes, "Uniform"), values[0].nbytes
        gpu.driver.write(uniform, 0, values)
        buffers = [self._bindings.buffer(number, symbols) for number in step.reads + step.writes]
        bound = [Binding(buffer, 0, buffer.size) for buffer in buffers]
        slices = []
        for number, first in enumerate(firsts.tolist()):
            count = min(length, workgroups - first)
            flops, moved = (sizes[whole] * count // workgroups for whole in (step.work.flops, step.work.bytes))
            part = dataclasses.replace(
                step,
                workgroups=count,
                kernel=f"{step.kernel}{', ' if ': ' in step.kernel else ': '}slice {number + 1} of {len(firsts)}",
                work=dataclasses.replace(step.work, flops=flops, bytes=moved),
            )
            group = gpu.driver.create_bind_group(layout, [*bound, Binding(uniform, number * pitch, pitch)])
            slices.append(Slice(part, timed(Call(pipeline, group, grid(count)), sizes[microseconds(part, self.speed)])))
        return slices


def timed(call: Call, time: int) -> Call:
    timed_grid = _TimedGrid(call.grid)
    timed_grid.microseconds = time
    return call._replace(grid=timed_grid)


def estimate(commands: Iterable[Command]) -> int:
    """The microseconds of the calls that are `timed`."""
    return sum(map(_time_of, commands))


def cut(commands: Sequence[Command]) -> list[list[Command]]:
    """The commands of each submission."""
    return _packed(commands, _time_of)


def in_parts(timer: _Timer) -> _Timer:
    """Gives a function that times groups of commands only as much at once as one submission may take."""

    @functools.wraps(timer)
    def time_groups(gpu: Gpu, groups: Sequence[Sequence[Command]]) -> list[float]:
        parts = [(number, part) for number, group in enumerate(groups) for part in cut(group)]
        seconds = [0.0] * len(groups)
        for batch in _packed(parts, lambda item: estimate(item[1])):
            for (number, _), duration in zip(batch, timer(gpu, [part for _, part in batch])):
                seconds[number] += duration
        return seconds

    return time_groups


def _time_of(command: Command) -> int:
    return getattr(command.grid, "microseconds", 0) if isinstance(command, Call) else 0


def _packed(items: Iterable[_Item], time_of: Callable[[_Item], int]) -> list[list[_Item]]:
    batches: list[list[_Item]] = [[]]
    spent = 0
    for item in items:
        if (time := time_of(item)) and spent and spent + time > SUBMISSION_MICROSECONDS:
            batches.append([])
            spent = 0
        batches[-1].append(item)
        spent += time
    return batches
