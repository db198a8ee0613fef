"""Resampling. Each output is a weighted sum of a few gathered inputs, which fusion makes one kernel of.

Positions and weights are tables from the host where sizes are fixed, and are computed by the kernel where not. Nearest
pixels come from exact fractions, since many outputs lie exactly on the boundary between two inputs, and a float
would fall on either side.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anygpu.graph.budget import require_operations, require_table
from anygpu.graph.dtypes import FLOAT32, INT32, INT32_MAX, INT64, Array, DType
from anygpu.graph.expr import Dim, example, same
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import as_tensor, constant
from anygpu.graph.primitives.elementwise import cast, clip, counter, floor_divide, iota
from anygpu.graph.primitives.indexing import gather, take
from anygpu.graph.primitives.points import inlined
from anygpu.graph.primitives.views import reshape

__all__ = ["Line", "Taps", "filter_table", "periodic_taps", "resample", "table_taps", "whole_factor"]

# Beyond this many gathers an output, one pass an axis is less work.
_MOST_TERMS = 8

Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class Taps(NamedTuple):
    """Along one axis: for each tap, the input position of every output, and its weight (None for nearest)."""

    positions: list[Node]
    weights: list[Node] | None


class Line(NamedTuple):
    """Output i lies at `((2 * i + offset) * inputs / outputs + shift) / 2`. None of these is a fraction."""

    inputs: Dim
    outputs: Dim
    offset: Dim = 0
    shift: Dim = 0

    def dtype(self, count: Dim) -> DType:
        """The one that holds `numerators`."""
        most = (2 * count + abs(self.offset)) * self.inputs + (abs(self.shift) + 2) * self.outputs
        # The wide form holds for every size, so it needs no guard.
        return INT32 if example(most) <= INT32_MAX and most <= INT32_MAX else INT64

    def numerators(self, count: Dim, rounding: Rounding, dtype: DType) -> Node:
        """Divided by twice `outputs` and rounded down, these are the nearest inputs. They wrap in a small dtype."""
        inputs, outputs, offset, shift = (_wrapped(number, dtype) for number in self)
        halves = {"floor": 0, "ceil": 2}.get(rounding, 1)
        rest = (shift + halves) * outputs - int(rounding in ("ceil", "round_prefer_floor"))
        return (counter(count, dtype) * 2 + offset) * inputs + rest

    def nearest(self, count: Dim, rounding: Rounding) -> Node:
        """The input that each of `count` outputs rounds to, which may lie outside."""
        dtype = self.dtype(count)
        return cast(floor_divide(self.numerators(count, rounding, dtype), 2 * self.outputs), INT32)


def _wrapped(number: Dim, dtype: DType) -> Node:
    return constant(np.array(number).astype(dtype)) if isinstance(number, int) else as_tensor(number, dtype)


def whole_factor(size: Dim, target: Dim) -> int | None:
    """How many times larger an axis gets, if that is no accident of the present sizes."""
    factor = example(target) // example(size)
    if same(target, size * factor):
        return factor
    # Such as a batch, by two routes.
    is_kept = not isinstance(size, int) and not isinstance(target, int) and example(target) == example(size)
    return 1 if is_kept and target == size else None


def table_taps(positions: Array, weights: Array | None, size: int) -> Taps:
    """Taps from (taps, outputs) tables. Positions outside 0..size-1 take the edge."""
    indices = [constant(row, INT32) for row in np.clip(positions, 0, size - 1)]
    return Taps(indices, None if weights is None else [constant(row, FLOAT32) for row in weights])


def periodic_taps(positions: Array, weights: Array | None, size: Dim) -> Taps:
    """Taps that enlarge by a whole factor, from the (taps, factor) tables of input 0. `size` may be symbolic."""
    factor = positions.shape[1]
    outputs = iota(size * factor, INT32)

    def by_phase(row: Array) -> Node:
        return constant(row[0]) if (row == row[0]).all() else take(constant(row), outputs % factor, trusted=True)

    indices = [clip(outputs / factor + by_phase(row.astype(INT32)), 0, size - 1) for row in positions]
    return Taps(indices, None if weights is None else [by_phase(row.astype(FLOAT32)) for row in weights])


def nearest_positions(first: Fraction, step: Fraction, count: int, rounding: Rounding) -> Array:
    """`first + step * i` for each output i, rounded exactly. Those far outside any axis are brought closer."""
    require_table(count)
    # Rounding up is rounding the negative down.
    sign = -1 if rounding in ("ceil", "round_prefer_floor") else 1
    first, step = sign * first + Fraction(rounding.startswith("round"), 2), sign * step
    unit = math.lcm(first.denominator, step.denominator)
    start, stride = int(first * unit), int(step * unit)
    fits = max(unit, abs(start) + abs(stride) * count) < 2**63
    positions = (start + stride * np.arange(count).astype(np.int64 if fits else object)) // unit
    return np.asarray(sign * np.clip(positions, -(2**62), 2**62), np.int64)


def filter_table(coordinates: Array, radius: float, weight: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Positions and unnormalised weights for a filter of the distance from each coordinate."""
    reach = int(np.ceil(radius))
    require_table(2 * reach, coordinates.size)
    require_operations(16 * reach)
    positions = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    return positions, weight(np.abs(positions - coordinates))


def resample(x: Node, axes: Mapping[int, Taps]) -> Node:
    """Resize the given axes. Weighted sums of integers come back as float32."""
    if not axes:
        return x
    if len(axes) > 1 and np.prod([len(taps.positions) for taps in axes.values()]) > _MOST_TERMS:
        for axis, taps in axes.items():
            x = resample(x, {axis: taps})
        return x
    order = sorted(axes)
    shape = [axes[axis].positions[0].shape[0] if axis in axes else size for axis, size in enumerate(x.shape)]
    follows = tuple(None if axis in axes else axis for axis in range(x.ndim))

    @functools.cache
    def along(values: Node, axis: int) -> Node:
        return reshape(inlined(values), (-1,) + (1,) * (x.ndim - axis - 1))

    total: Node | None = None
    for choice in itertools.product(*(range(len(axes[axis].positions)) for axis in order)):
        positions = [along(axes[axis].positions[tap], axis) for axis, tap in zip(order, choice)]
        term = gather(x, positions, follows, shape, trusted=True)
        for axis, tap in zip(order, choice):
            if (weights := axes[axis].weights) is not None:
                term = term * cast(along(weights[tap], axis), x.dtype if x.dtype.kind == "f" else FLOAT32)
        total = term if total is None else total + term
    assert total is not None
    return total
