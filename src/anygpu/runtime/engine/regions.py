"""The sizes that pass a plan's guards, and a search for sizes that lie inside some such regions and outside others.

Guards may be any integer arithmetic, so the search tries every size. Dimensions that no guard ties together are tried
apart. Where those that are tied still have too many combinations, each keeps its ends and a sample between them.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from anygpu.graph.dtypes import Array
from anygpu.graph.expr.index import OPERATIONS
from anygpu.plan import Guard, Size
from anygpu.runtime.engine.sizes import Point, symbol_name

Region: TypeAlias = tuple[Guard, ...]
# Each dimension's least and greatest size.
Box: TypeAlias = Sequence[tuple[int, int]]

_MOST_TRIED = 1 << 20
_ON_ARRAYS: dict[str, Any] = OPERATIONS | {"min": np.minimum, "max": np.maximum}


def symbols_in(size: Size) -> set[str]:
    if isinstance(size, tuple):
        return set().union(*map(symbols_in, size[1:]))
    return {size} if isinstance(size, str) else set()


def symbols_at(point: Point) -> dict[str, int]:
    return {symbol_name(number): size for number, size in enumerate(point)}


def contains(region: Region, point: Point) -> bool:
    symbols = symbols_at(point)
    return all(guard.holds(symbols) for guard in region)


def nearest(box: Box, wanted: Point, inside: Region = (), outside: Sequence[Region] = ()) -> Point | None:
    """The point of the box that is closest to `wanted` by ratio, or None if the regions leave none."""
    regions = [inside, *outside]
    names = list(map(symbol_name, range(len(box))))
    options = [_options(group, box, wanted, regions) for group in _tied(names, itertools.chain(*regions))]
    # For each set of regions that the dimensions so far allow, as bits: the least distance, and the sizes there.
    best: dict[int, tuple[float, dict[int, int]]] = {(1 << len(regions)) - 1: (0.0, {})}
    for group in options:
        joined = [(bits & own, a + b, sizes | more) for bits, (a, sizes) in best.items() for own, b, more in group]
        joined.sort(key=lambda option: -option[1])
        best = {bits: (distance, sizes) for bits, distance, sizes in joined if bits & 1}
    return tuple(size for _, size in sorted(best[1][1].items())) if 1 in best else None


def _tied(names: Sequence[str], guards: Iterable[Guard]) -> list[list[int]]:
    groups = [{name} for name in names]
    for used in map(symbols_in, {guard.size for guard in guards}):
        groups = [group for group in groups if not group & used] + [set().union(*(g for g in groups if g & used))]
    return [sorted(map(names.index, group)) for group in groups if group]


def _options(
    group: Sequence[int], box: Box, wanted: Point, regions: Sequence[Region]
) -> list[tuple[int, float, dict[int, int]]]:
    """For each set of regions that these dimensions' sizes can allow, as bits, the closest such sizes."""
    axes, room = {}, _MOST_TRIED
    for place, number in enumerate(sorted(group, key=lambda number: box[number][1] - box[number][0])):
        axes[number] = _tried(*box[number], wanted[number], int(room ** (1 / (len(group) - place))))
        room //= len(axes[number])
    grid = dict(zip(axes, np.ix_(*axes.values())))
    symbols = {symbol_name(number): sizes for number, sizes in grid.items()}
    distance = np.ravel(sum(np.log((sizes + 0.5) / (wanted[number] + 0.5)) ** 2 for number, sizes in grid.items()))
    shape = tuple(map(len, axes.values()))
    passes = functools.cache(lambda guard: _passes(guard, symbols))
    parts = [(0, np.arange(distance.size))]
    for bit, region in enumerate(regions):
        own = [passes(guard) for guard in region if symbols_in(guard.size) <= symbols.keys()]
        allowed = np.broadcast_to(functools.reduce(np.logical_and, own, np.True_), shape).ravel()
        halves = [(bits | side << bit, at[allowed[at] == side]) for bits, at in parts for side in (0, 1)]
        parts = [(bits, at) for bits, at in halves if at.size]
    closest = [(bits, at[distance[at].argmin()]) for bits, at in parts]
    return [
        (bits, distance[at], {number: int(axes[number][i]) for number, i in zip(axes, np.unravel_index(at, shape))})
        for bits, at in closest
    ]


def _tried(low: int, high: int, wanted: int, most: int) -> Array:
    if high - low < most:
        return np.arange(low, high + 1)
    run = np.arange(max(most // 4, 1))
    spread = np.geomspace(max(low, 1), high, len(run)).astype(np.int64)
    # Neighbours differ in their remainders, and models tend to take multiples of powers of two.
    step = 1 << math.ceil(math.log2((high - low) / len(run)))
    sizes = np.concatenate([low + run, high - run, spread, (high // step - run) * step, [wanted]])
    return np.unique(sizes.clip(low, high))


def _passes(guard: Guard, symbols: Mapping[str, Array]) -> Any:
    def value(size: Size) -> Any:
        if isinstance(size, tuple):
            return _ON_ARRAYS[size[0]](*map(value, size[1:]))
        return symbols[size] if isinstance(size, str) else size

    # Where a divisor is 0, an earlier guard of the region has failed.
    with np.errstate(divide="ignore"):
        found = value(guard.size)
    return found >= 0 if guard.relation == "nonnegative" else (found == 0) == (guard.relation == "zero")
