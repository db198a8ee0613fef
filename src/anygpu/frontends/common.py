"""Operators that mean the same in several formats, which each reader registers under its own names."""

import functools
from collections.abc import Callable
from typing import Literal

from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, same


def integers(x: Node | None) -> list[int]:
    """The values of an input such as `axes`. One that is left out has none."""
    return [] if x is None else [int(value) for value in ir.sizes_of(x)]


def size_in(x: Node) -> Dim:
    if x.size != 1:
        raise InputError(f"expected one number, not a tensor of shape {x.shape}.")
    return ir.sizes_of(x)[0]


def integer(x: Node) -> int:
    return int(size_in(x))


def unary(function: str) -> Callable[[Node], Node]:
    """The operator for a row of the scalar table."""

    def apply(x: Node) -> Node:
        return ir.elementwise(function, x)

    return apply


def binary(function: str) -> Callable[[Node, Node], Node]:
    def apply(a: Node, b: Node) -> Node:
        return ir.elementwise(function, a, b)

    return apply


def expand_dims(x: Node, axis: Node) -> Node:
    return ir.expand_dims(x, integer(axis))


def transpose(x: Node, order: Node) -> Node:
    return ir.transpose(x, integers(order))


def broadcast_to(x: Node, shape: Node) -> Node:
    return ir.broadcast_to(x, ir.sizes_of(shape))


def tile(x: Node, repeats: Node) -> Node:
    return ir.tile(x, ir.sizes_of(repeats))


def reverse(x: Node, axes: Node) -> Node:
    return ir.flip(x, integers(axes))


def mirror_pad(x: Node, widths: Node, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Node:
    return ir.pad(x, ir.pairs_of(widths), mode.lower())


def space_to_batch(x: Node, block: Node, pads: Node) -> Node:
    return ir.space_to_batch(x, integers(block), ir.pairs_of(pads))


def batch_to_space(x: Node, block: Node, crops: Node) -> Node:
    return ir.batch_to_space(x, integers(block), ir.pairs_of(crops))


def fill(shape: Node, value: Node) -> Node:
    return ir.broadcast_to(ir.reshape(value, ()), ir.sizes_of(shape))


def zeros_like(x: Node) -> Node:
    return ir.full(x.shape, 0, x.dtype)


def add(first: Node, *others: Node) -> Node:
    return functools.reduce(Node.__add__, others, first)


def square(x: Node) -> Node:
    return x * x


def squared_difference(a: Node, b: Node) -> Node:
    return square(a - b)


def not_equal(a: Node, b: Node) -> Node:
    return ~ir.equal(a, b)


def floor_divide(a: Node, b: Node) -> Node:
    return ir.floored_quotient(a, b)


def greater(a: Node, b: Node) -> Node:
    return a > b


def greater_equal(a: Node, b: Node) -> Node:
    return a >= b


def where(condition: Node, a: Node, b: Node) -> Node:
    return ir.where(condition, a, b)


def relu6(x: Node) -> Node:
    return ir.clip(x, 0, 6)


def elu(x: Node) -> Node:
    return ir.elu(x)


def log_softmax(x: Node) -> Node:
    return ir.softmax(x, log=True)


def slice_by_sizes(x: Node, begin: Node, size: Node) -> Node:
    """A negative size takes the rest of its axis."""
    if begin.size != size.size or begin.size > x.ndim:
        raise InputError(f"{begin.size} starts and {size.size} sizes do not suit shape {x.shape}.")
    for axis, (span, count) in enumerate(zip(ir.spans_of(begin, begin), ir.sizes_of(size))):
        if span.moves and 0 < count <= x.shape[axis]:
            # The shape is known, so the start is data. One that is negative must be reported, like one too large.
            first = span.start_node()
            x = ir.take(x, ir.iota(count) + ir.where(first < 0, x.shape[axis], first), axis)
            continue
        start, _ = span.settled()
        assert start is not None
        stop = x.shape[axis] if count < 0 else start + count
        if not 0 <= start <= stop <= x.shape[axis]:
            raise InputError(f"{count} entries from {start} on do not lie in axis {axis} of shape {x.shape}.")
        x = ir.slice_axis(x, axis, start, stop)
    return x


def split_by_sizes(x: Node, sizes: Node, axis: Node) -> list[Node]:
    """One size may be -1, for the rest."""
    along, given = ir.normal_axis(integer(axis), x.ndim), ir.sizes_of(sizes)
    rest = x.shape[along] - sum(size for size in given if not same(size, -1))
    return ir.split(x, [rest if same(size, -1) else size for size in given], along)


def local_response_norm(x: Node, *, radius: int, bias: float, alpha: float, beta: float) -> Node:
    """Over the last axis."""
    lines = ir.reshape(x * x, (-1, 1, x.shape[ir.normal_axis(-1, x.ndim)], 1))
    sums = ir.pool("sum", lines, ir.Window((1, 2 * radius + 1), (1, 1), (1, 1)), [(0, 0), (radius, radius)])
    return x * (bias + alpha * ir.reshape(sums, x.shape)) ** -beta
