"""Reductions and sorting in simpler terms, for kernels in which one thread computes a whole element."""

from anygpu.compiler.passes.rewrite import Readers
from anygpu.graph import Node, ir, neutral
from anygpu.graph.dtypes import INT32, INT32_MAX, INT64, highest, is_wide, lowest, summed
from anygpu.graph.expr import ceil_div, divisible, typical

# The most turns of one thread's loop, and the turns of each where a reduction is split.
LONGEST_LOOP, BLOCK = 256, 64


def in_stages(node: Node, readers: Readers) -> Node | None:
    """A long reduction as several short ones."""
    if not isinstance(reduction := node.primitive, ir.Reduce):
        return None
    (x,), kind, axes = node.inputs, reduction.kind, reduction.axes
    if typical(reduction.length(node)) <= LONGEST_LOOP * (4 if axes == (x.ndim - 1,) else 1):
        return None
    join = "sum" if kind == "mean" else kind
    for axis in axes:
        while typical(x.shape[axis]) > LONGEST_LOOP:
            x = ir.reduce(join, in_blocks(x, axis, BLOCK, neutral(join, x.dtype)), axis + 1)
        x = ir.reduce(join, x, axis, keepdims=True)
    return reduction.from_total(node, x)


def first_best(node: Node, readers: Readers) -> Node | None:
    """The place of an extreme, from two plain reductions."""
    if not isinstance(best := node.primitive, ir.ArgReduce):
        return None
    (x,), (axis,) = node.inputs, best.axes
    is_best = ir.equal(x, ir.reduce(best.kind, x, axis, True)) | ir.elementwise("isnan", x)
    places = ir.reshape(ir.iota(x.shape[axis], INT32), x.shape[axis : axis + 1] + (1,) * (x.ndim - axis - 1))
    return ir.cast(ir.reduce("min", ir.where(is_best, places, INT32_MAX), axis, True), node.dtype)


def sort_keys(x: Node) -> Node:
    """Signed integers that sort as the values do, with NaN last and both zeros alike."""
    dtype = INT64 if is_wide(x.dtype) else INT32
    if x.dtype.kind != "f":
        return ir.cast(x, dtype) ^ lowest(dtype) if highest(x.dtype) > highest(dtype) else ir.cast(x, dtype)
    bits = ir.bit_cast(ir.cast(x, summed(x.dtype)), dtype)
    return ir.where(ir.elementwise("isnan", x), highest(dtype), ir.where(bits < 0, -(bits & highest(dtype)), bits))


def in_blocks(x: Node, axis: int, block: int, fill: float) -> Node:
    """With that axis padded, and split in two. It records no guard."""
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], ceil_div(x.shape[axis], block)
    if not divisible(x.shape[axis], block):
        x = ir.emit(ir.Pad(before=(0,) * x.ndim, fill=fill), [x], (*before, count * block, *after), x.dtype)
    return ir.emit(ir.Reshape(), [x], (*before, count, block, *after), x.dtype)
