"""Finds the plans that serve every size in the declared ranges, with kernels that suit each.

First a plan is compiled for the largest size that no plan serves yet, until there is none. Then each of those gets
plans for smaller sizes, at powers of two of the volume and between them. A run takes the smallest class that
holds for it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.graph.expr import Guards
from anygpu.plan import Guard, Plan, Read, resolve, to_size
from anygpu.runtime.engine.regions import Box, Region, contains, nearest, symbols_at, symbols_in
from anygpu.runtime.engine.sizes import Point, Sizes, symbol_name
from anygpu.runtime.engine.tracing import new_guards

Made = TypeVar("Made")
# Compiles for a point. What the trace assumed is left in the guards, even if it fails.
Compile = Callable[[Sizes, Point, Guards], tuple[Plan, Made]]

# Sets of sizes that the graph treats differently: those that it takes, and those that it refuses.
_MOST_REGIONS, _MOST_REFUSED = 32, 64
# A dimension that a node pins gets a plan for each size, if it has no more than these.
_MOST_PINNED = 16
_MOST_SMALLER_PLANS = 24
# Classes lie this many doublings apart, where fine ones would gain little or cost much.
COARSE = 3
# A smaller size gets no plan of its own unless its run looks this many times shorter.
_LEAST_GAIN, _LEAST_GAIN_BETWEEN = 1.1, 1.2
# Kernels that take less than this, on average, fill a GPU only a few times. A part-empty wave then costs so much that
# sizes between the powers of two get classes too.
_SHORT_MICROSECONDS = 250
_LARGEST_SOUGHT = 1024


@dataclass(frozen=True)
class SizeClass(Generic[Made]):
    """A plan whose kernels were chosen for `point`. It serves its region, up to a volume of `limit`."""

    plan: Plan
    made: Made
    point: Point
    region: Region
    # The part of the region that keeps the plan's tensors within a binding.
    fits: Region
    limit: float = math.inf


def size_classes(
    sizes: Sizes, compile: Compile[Made], binding_bytes: int, doublings: int = 1
) -> tuple[Sizes, list[SizeClass[Made]]]:
    """The classes, smallest first, and the sizes with what compiling has shown of the undeclared ones."""
    search = _Search(sizes, compile, binding_bytes)
    search.settle_undeclared()
    search.cover()
    found = [*search.largest, *search.smaller(doublings)]
    return search.sizes, sorted(found, key=lambda own: (own.limit, search.sizes.volume(own.point)))


def class_for(sizes: Sizes, classes: Sequence[SizeClass[Made]], point: Point) -> SizeClass[Made] | None:
    if not sizes.includes(point):
        return None
    volume = sizes.volume(point)
    return next((own for own in classes if volume <= own.limit and contains(own.region, point)), None)


class _Search(Generic[Made]):
    def __init__(self, sizes: Sizes, compile: Compile[Made], binding_bytes: int) -> None:
        self.sizes, self._compile, self._binding_bytes = sizes, compile, binding_bytes
        self.largest: list[SizeClass[Made]] = []
        # Sizes that the model itself does not take. A run fails there before it compiles.
        self._refused: dict[Region, str] = {}
        # The first size at which a node has pinned a dimension.
        self._pinned: dict[tuple[int, str], int] = {}

    @property
    def _box(self) -> Box:
        return [(x.low, x.high) for x in self.sizes.dimensions]

    @property
    def _top(self) -> Point:
        return tuple(x.high for x in self.sizes.dimensions)

    def settle_undeclared(self) -> None:
        """Finds sizes for them that the model takes. One that can have no other is fixed."""
        dimensions = self.sizes.dimensions
        if all(x.is_declared for x in dimensions):
            return
        wide = [(x.low, x.high) if x.is_declared else (min(x.low, 1), max(x.high, _LARGEST_SOUGHT)) for x in dimensions]
        found = None
        while found is None:
            if (point := nearest(wide, self._top, outside=list(self._refused))) is None:
                raise InputError(next(iter(self._refused.values())))
            found = self._compiled(point)
        settled = list(dimensions)
        for number, (x, size) in enumerate(zip(dimensions, found.point)):
            if not x.is_declared:
                is_fixed = nearest(wide, found.point, found.region, [(_equals(number, size),)]) is None
                settled[number] = replace(x, low=size, high=size, is_declared=is_fixed)
        if [x.is_declared for x in settled] == [x.is_declared for x in dimensions]:
            self.largest.append(found)
        self.sizes = replace(self.sizes, dimensions=tuple(settled))

    def cover(self) -> None:
        while (point := nearest(self._box, self._top, outside=self._regions())) is not None:
            if len(self.largest) >= _MOST_REGIONS:
                guard = _most_varied(self.largest)
                raise self._unservable(guard, f"needs over {_MOST_REGIONS} plans for the sizes of")
            if found := self._compiled(point):
                self.largest.append(found)
                self._require_unpinned(found)
        for number, x in enumerate(self.sizes.dimensions):
            for end in (x.high, x.low):
                box = [(end, end) if other == number else span for other, span in enumerate(self._box)]
                if all(nearest(box, self._top, own.region) is None for own in self.largest):
                    problem = next(text for region, text in self._refused.items() if nearest(box, self._top, region))
                    raise InputError(problem)

    def smaller(self, doublings: int) -> Iterator[SizeClass[Made]]:
        bottom = tuple(low for low, _ in self._box)
        spans = [(self._octave(nearest(self._box, bottom, x.region) or x.point), x) for x in self.largest]
        total = sum(self._octave(x.point) - least for least, x in spans)
        for least, above in spans:
            region, last = above.region, above.point
            # Sizes that are read back hide how the work grows.
            reads = any(isinstance(step, Read) for step in above.plan.steps)
            step = max(doublings, COARSE * reads, math.ceil(total / _MOST_SMALLER_PLANS))
            octaves = range(math.ceil(self._octave(last)) - step, math.ceil(least) - step, -step)
            has_halves = step == 1 and 1.5 * total <= _MOST_SMALLER_PLANS
            for wanted in self._candidates(octaves, above.plan if has_halves else None):
                point = nearest(self._box, wanted, region)
                if point is None or self._octave(point) >= self._octave(last):
                    continue
                limit, last = 2 ** ((self._octave(point) + self._octave(last)) / 2), point
                gains = reads or _time(above.plan, above.point) >= _LEAST_GAIN * _time(above.plan, point)
                if gains and (found := self._compiled(point)) and found.plan.shaders != above.plan.shaders:
                    yield (above := replace(found, limit=limit))

    def _candidates(self, octaves: range, plan: Plan | None) -> Iterator[Point]:
        """Largest first. With a plan to judge by, three quarters of a power of two come too, where they may gain."""
        for octave in octaves:
            point = self._on_diagonal(octave + 1)
            longest = max((n for n, (low, high) in enumerate(self._box) if low < high), key=point.__getitem__)
            between = tuple(size - size // 4 * (number == longest) for number, size in enumerate(point))
            if plan is not None:
                taken, most = _time(plan, between), _SHORT_MICROSECONDS * len(plan.dispatches())
                if _LEAST_GAIN_BETWEEN * taken <= _time(plan, point) and taken < most:
                    yield between
            yield self._on_diagonal(octave)

    def _octave(self, point: Point) -> float:
        return math.log2(self.sizes.volume(point))

    def _on_diagonal(self, octave: int) -> Point:
        """Powers of two, each equally far through its range. Kernels chosen for whole tiles suit their neighbours."""
        spans = {n: (math.log2(max(low, 1)), math.log2(high)) for n, (low, high) in enumerate(self._box) if low < high}
        point = list(self._top)
        for number in sorted(spans, key=lambda number: spans[number][1] - spans[number][0]):
            least, most = map(sum, zip(*spans.values()))
            low, high = spans.pop(number)
            exponent = max(round(low + (high - low) * (octave - least) / ((most - least) or 1)), 0)
            point[number], octave = 1 << exponent, octave - exponent
        return tuple(point)

    def _regions(self) -> list[Region]:
        return [*(own.region for own in self.largest), *self._refused]

    def _compiled(self, point: Point) -> SizeClass[Made] | None:
        # An empty tensor is traced with a literal 0.
        empty = tuple(Guard(symbol_name(n), "nonzero" if size else "zero") for n, size in enumerate(point))
        known, guards = set(symbols_at(point)), new_guards()
        try:
            plan, made = self._compile(self.sizes, point, guards)
        except InputError as error:
            assumed = (Guard(to_size(size), relation) for size, relation in guards.assumed)
            region = (*empty, *(guard for guard in assumed if symbols_in(guard.size) <= known))
            self._refused[region] = f"sizes includes {self.sizes.text(point)}, which the model does not take: {error}"
            if len(self._refused) > _MOST_REFUSED:
                raise InputError(next(iter(self._refused.values()))) from error
            return None
        except UnsupportedError as error:
            raise type(error)(f"sizes includes {self.sizes.text(point)}, at which {error}") from error
        # A plan also ends where one of its tensors outgrows a binding.
        needs = [size for size in dict.fromkeys(x.bytes for x in plan.buffers) if set() < symbols_in(size) <= known]
        fits = [Guard(("sum", self._binding_bytes, ("product", -1, size)), "nonnegative") for size in needs]
        is_full = 0 not in point and contains(plan.guards, self._top)
        tight = tuple(guard for guard in fits if not (is_full and contains((guard,), self._top)))
        return SizeClass(plan, made, point, (*empty, *plan.guards, *tight), tight)

    def _require_unpinned(self, found: SizeClass[Made]) -> None:
        """One size may be special, as 1 often is. A node that pins a second will pin them all."""
        for number, (size, (low, high)) in enumerate(zip(found.point, self._box)):
            line = [(low, high) if other == number else (at, at) for other, at in enumerate(found.point)]
            for guard in found.plan.guards if size > 1 and high - low >= _MOST_PINNED else ():
                is_own = guard.relation == "zero" and symbols_in(guard.size) == {symbol_name(number)}
                pins = is_own and nearest(line, found.point, (guard,), [(_equals(number, size),)]) is None
                if pins and self._pinned.setdefault((number, guard.source), size) != size:
                    raise self._unservable(guard, "needs a plan for each size of")

    def _unservable(self, guard: Guard, problem: str) -> UnsupportedError:
        used = symbols_in(guard.size)
        names = " and ".join(quoted(x.name) for n, x in enumerate(self.sizes.dimensions) if symbol_name(n) in used)
        return UnsupportedError(
            f"the ranges in sizes cannot be compiled ahead: {blamed(guard)} {problem} {names}. "
            f"Give a single number, or a range of at most {_MOST_PINNED} sizes. If the node's tensors reach "
            f"{self._binding_bytes:,} bytes, which is one binding, a lower end to the range helps too."
        )


def blamed(guard: Guard) -> str:
    return f"node {quoted(guard.source)}" if guard.source else "the compiler"


def _equals(number: int, size: int) -> Guard:
    return Guard(("sum", symbol_name(number), -size), "zero")


def _most_varied(classes: list[SizeClass[Made]]) -> Guard:
    """One of the node that has recorded the most different guards."""
    guards = [guard for own in classes for guard in own.plan.guards]
    source = Counter(guard.source for guard in dict.fromkeys(guards)).most_common(1)[0][0]
    return next(guard for guard in guards if guard.source == source)


def _time(plan: Plan, point: Point) -> float:
    """Microseconds on a large GPU, very roughly."""
    symbols = defaultdict(lambda: 1, symbols_at(point))
    works = (step.work for step in plan.dispatches())
    return sum(3 + math.hypot(resolve(x.flops, symbols) / 1.5e7, resolve(x.bytes, symbols) / 2e6) for x in works)
