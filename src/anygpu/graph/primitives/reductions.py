"""Primitives that work along whole axes: reductions, running sums, softmax and the norms."""

import functools
import math
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from anygpu.graph.dtypes import BOOL, INT32, INT64, UINT64, Array, summed
from anygpu.graph.expr import Dim, example, product
from anygpu.graph.expr.sizes import ON_SIZES
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, rows_line_up, whole
from anygpu.graph.primitives.constants import scalar_of, sizes
from anygpu.graph.primitives.elementwise import Cast, cast, elementwise, floating, for_sums, in_float32
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.joins import concat, halved
from anygpu.graph.primitives.views import Broadcast, Reshape, broadcast_to, full, moveaxis, squeeze
from anygpu.graph.ranges import Range, sum_range
from anygpu.graph.reductions import JOINS, UFUNCS, neutral
from anygpu.graph.reference import computable
from anygpu.graph.shapes import is_one, normal_axes

__all__ = [
    "Accumulation", "Normalize", "OnAxes", "OnRows", "Reduce", "Rescaling", "Scan", "Softmax", "normalize", "reduce",
    "scan", "softmax",
]  # fmt: skip

Axes = int | Sequence[int] | None


class OnRows(Primitive):
    """It works along the last axis of its one operand, and treats the positions along the others apart."""

    def along(self, node: Node) -> tuple[int, ...]:
        return (node.ndim - 1,)

    def length(self, node: Node) -> Dim:
        return product(node.inputs[0].shape[axis] for axis in self.along(node))

    def keeps_rows(self, node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
        return rows_line_up(node, axes, operand_axes) and set(axes).isdisjoint(self.along(node))

    def shard(self, node: Node, box: Box) -> Slicing:
        def opened(x: Node) -> Box:
            return tuple(whole(x)[axis] if axis in self.along(node) else span for axis, span in enumerate(box))

        return alike(node, opened(node), [opened(node.inputs[0])])


class OnAxes(OnRows):
    """The same along any axes, which stay in the result."""

    axes: tuple[int, ...]

    def along(self, node: Node) -> tuple[int, ...]:
        return self.axes

    def before_transpose(self, order: Sequence[int]) -> Primitive:
        return replace(self, axes=tuple(sorted(order[axis] for axis in self.axes)))


class Accumulation(OnRows):
    """It joins the elements of a row by their `kind`: sum, mean, prod, max or min."""

    kind: str

    is_arithmetic = works_in_any_width = True

    @property
    def may_overflow(self) -> bool:
        return self.kind not in ("max", "min")

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range | None:
        (term,) = operands
        if self.kind == "prod":
            return Range(min(term.low, 0), 1) if term.size <= 1 else None
        return term if self.kind in ("max", "min") else sum_range(term, self.length(node))

    def flops(self, node: Node) -> Dim:
        return node.inputs[0].size


class Reduce(OnAxes, Accumulation):
    is_pinnable = stores_once = True

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Any:
        # NumPy adds one element at a time along outer axes, which float32 is too short for.
        wide = np.float64 if x.dtype.kind == "f" and self.kind in ("sum", "mean") else x.dtype
        if self.kind == "mean":
            return x.mean(self.axes, wide, keepdims=True)
        return UFUNCS[self.kind].reduce(x, self.axes, wide, keepdims=True)

    def on_sizes(self, node: Node, values: Sequence[Array]) -> Array | None:
        if self.kind == "mean" or node.size != 1:
            return None
        return np.full([1] * node.ndim, functools.reduce(ON_SIZES[JOINS[self.kind]], values[0].flat), object)

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        x, kind = for_sums(node.inputs[0]), self.kind
        # The outermost axis is the one that its producer was most likely cut along.
        if (axis := next((axis for axis in self.axes if example(x.shape[axis]) > 1), None)) is None:
            return None
        parts = (reduce(kind.replace("mean", "sum"), part, self.axes, True) for part in halved(x, axis))
        return self.from_total(node, elementwise(JOINS[kind], *parts))

    def from_total(self, node: Node, total: Node) -> Node:
        """The result from the total, which for a mean is a sum."""
        if self.kind == "mean":
            total = total / cast(sizes(self.length(node)), summed(total.dtype))
        return cast(total, node.dtype)


def reduce(kind: str, x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    """`kind` is sum, mean, prod, max or min. On booleans, max is "any" and min is "all"."""
    reduced = normal_axes(axes, x.ndim)
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    count: Dim = product(x.shape[axis] for axis in reduced)
    if count == 0:
        result = full(shape, math.nan if kind == "mean" and x.dtype.kind == "f" else neutral(kind, x.dtype), x.dtype)
    elif is_one(count):
        result = x
    elif kind == "sum" and x.dtype in (INT32, INT64) and _is_all_ones(x):
        # A decoder's mask without padding, from which a model works out its length.
        result = broadcast_to(sizes(count, x.dtype), shape)
    elif x.dtype == BOOL:
        result = cast(reduce(kind, cast(x, INT64), reduced, True), BOOL)
    elif kind == "mean" and x.dtype.kind != "f":
        total = reduce("sum", cast(x, UINT64 if x.dtype == UINT64 else INT64), reduced, True)
        result = cast(total / count, x.dtype)
    else:
        result = emit(Reduce(kind=kind, axes=reduced), (x,), shape, x.dtype)
    return result if keepdims else squeeze(result, reduced)


def _is_all_ones(x: Node) -> bool:
    while x.is_a(Broadcast, Reshape, Cast):
        x = x.inputs[0]
    return scalar_of(x) == 1


class Scan(Accumulation):
    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        return np.asarray(UFUNCS[self.kind].accumulate(computable(x), -1))

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        if example(node.shape[-1]) < 2:
            return None
        first, second = (scan(self.kind, part, -1) for part in halved(for_sums(node.inputs[0]), -1))
        carried = elementwise(JOINS[self.kind], first[..., -1:], second)
        return cast(concat([first, carried], -1), node.dtype)


def scan(kind: str, x: Node, axis: int) -> Node:
    """The running `sum` or `prod`, each element included."""
    rows = moveaxis(ordered(x), axis, -1)
    return moveaxis(emit(Scan(kind=kind), (rows,), rows.shape, rows.dtype), -1, axis)


def ordered(x: Node) -> Node:
    return cast(x, INT64) if x.dtype == BOOL else x


class Rescaling(OnAxes):
    """It scales each element by statistics of its row. If it `is_exact`, it divides with correct rounding."""

    is_exact: bool = field(default=False, kw_only=True)

    is_arithmetic, stores_once, core = True, True, Reduce

    def flops(self, node: Node) -> Dim:
        return 5 * node.size


class Softmax(Rescaling):
    log: bool

    @in_float32
    def decompose(self, node: Node, x: Node) -> Node:
        shifted = x - reduce("max", x, self.axes, True)
        powers = elementwise("exp", shifted)
        if not self.log:
            return powers / reduce("sum", powers, self.axes, True)
        # The 1 of the largest element would swallow small terms, so it is kept apart.
        ones = elementwise("floor", powers)
        small, ties = (reduce("sum", terms, self.axes, True) for terms in (powers - ones, ones))
        return shifted - elementwise("log1p", small + (ties - 1))


def softmax(x: Node, axes: Axes = -1, log: bool = False) -> Node:
    return emit(Softmax(axes=normal_axes(axes, x.ndim), log=log), (floating("softmax", x),), x.shape, x.dtype)


class Normalize(Rescaling):
    epsilon: float
    centred: bool

    title = "Norm"

    @in_float32
    def decompose(self, node: Node, x: Node) -> Node:
        if self.centred:
            x = x - reduce("mean", x, self.axes, True)
        spread = reduce("mean", x * x, self.axes, True) + self.epsilon
        return x / elementwise("sqrt", spread) if self.is_exact else x * elementwise("rsqrt", spread)


def normalize(x: Node, axes: Axes, epsilon: float, centred: bool = True) -> Node:
    """Layer, instance and group norm without their scale and bias; RMS norm when not `centred`."""
    primitive = Normalize(normal_axes(axes, x.ndim), float(epsilon), centred)
    return emit(primitive, (floating("a norm", x),), x.shape, x.dtype)
