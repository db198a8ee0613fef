"""Reductions and sorting in simpler terms, for kernels in which one thread computes a whole element."""

from anygpu import operations as ops
from anygpu.dtypes import INT32, INT32_MAX, INT64, highest, is_wide, lowest, summed
from anygpu.expr import ceil_div, divisible, product, typical
from anygpu.ir import neutral
from anygpu.operations import Tensor
from anygpu.passes.rewrite import Readers

# The most turns of one thread's loop, and the turns of each where a reduction is split.
LONGEST_LOOP, BLOCK = 256, 64


def in_stages(node: Tensor, readers: Readers) -> Tensor | None:
    """A long reduction as several short ones."""
    if node.op != "reduce":
        return None
    (x,), kind = node.inputs, node.attrs["kind"]
    count = product(x.shape[axis] for axis in node.attrs["axes"])
    if typical(count) <= LONGEST_LOOP * (4 if node.attrs["axes"] == (x.ndim - 1,) else 1):
        return None
    join = "sum" if kind == "mean" else kind
    for axis in node.attrs["axes"]:
        while typical(x.shape[axis]) > LONGEST_LOOP:
            x = ops.reduce(join, in_blocks(x, axis, BLOCK, neutral(join, x.dtype)), axis + 1)
        x = ops.reduce(join, x, axis, keepdims=True)
    return averaged(node, x)


def averaged(reduction: Tensor, total: Tensor) -> Tensor:
    """A reduction's result from its total, which for a mean is a sum."""
    if reduction.attrs["kind"] == "mean":
        count = product(reduction.inputs[0].shape[axis] for axis in reduction.attrs["axes"])
        total = total / ops.cast(ops.sizes(count), summed(total.dtype))
    return ops.cast(total, reduction.dtype)


def first_best(node: Tensor, readers: Readers) -> Tensor | None:
    """The place of an extreme, from two plain reductions."""
    if node.op != "arg_reduce":
        return None
    (x,), (axis,) = node.inputs, node.attrs["axes"]
    is_best = ops.equal(x, ops.reduce(node.attrs["kind"], x, axis, True)) | ops.elementwise("isnan", x)
    places = ops.reshape(ops.iota(x.shape[axis], INT32), x.shape[axis : axis + 1] + (1,) * (x.ndim - axis - 1))
    return ops.cast(ops.reduce("min", ops.where(is_best, places, INT32_MAX), axis, True), node.dtype)


def sort_keys(x: Tensor) -> Tensor:
    """Signed integers that sort as the values do, with NaN last and both zeros alike."""
    dtype = INT64 if is_wide(x.dtype) else INT32
    if x.dtype.kind != "f":
        return ops.cast(x, dtype) ^ lowest(dtype) if highest(x.dtype) > highest(dtype) else ops.cast(x, dtype)
    bits = ops.bit_cast(ops.cast(x, summed(x.dtype)), dtype)
    return ops.where(ops.elementwise("isnan", x), highest(dtype), ops.where(bits < 0, -(bits & highest(dtype)), bits))


def in_blocks(x: Tensor, axis: int, block: int, fill: float) -> Tensor:
    """With that axis padded, and split in two. It records no guard."""
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], ceil_div(x.shape[axis], block)
    if not divisible(x.shape[axis], block):
        padding = {"before": (0,) * x.ndim, "mode": "constant", "fill": fill}
        x = ops.emit("pad", [x], (*before, count * block, *after), x.dtype, **padding)
    return ops.emit("reshape", [x], (*before, count, block, *after), x.dtype)
