"""Operators that only move data, and those that make shapes and plain tensors."""

from collections.abc import Sequence
from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends import common
from anygpu.frontends.common import integer, integers
from anygpu.frontends.tflite.registry import Declarations, operator
from anygpu.frontends.tflite.weights import HELD_AS
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32
from anygpu.graph.expr import Dim, ceil_div, same

operator("EXPAND_DIMS", raw=True)(common.expand_dims)
operator("TRANSPOSE", raw=True)(common.transpose)
operator("BROADCAST_TO", raw=True)(common.broadcast_to)
operator("TILE", raw=True)(common.tile)
operator("REVERSE_V2", raw=True)(common.reverse)
operator("MIRROR_PAD", raw=True)(common.mirror_pad)
operator("SPACE_TO_BATCH_ND")(common.space_to_batch)
operator("BATCH_TO_SPACE_ND", raw=True)(common.batch_to_space)
operator("FILL", raw=True)(common.fill)
operator("ZEROS_LIKE")(common.zeros_like)


@operator("RESHAPE", raw=True)
def reshape(x: Node, shape: Node | None, *, new_shape: Sequence[int] = ()) -> Node:
    if shape is not None and shape.ndim == 1 and shape.dtype.kind == "i":
        return ir.reshape(x, ir.sizes_of(shape))
    # Old converters wrote a scalar's shape as [0].
    return ir.reshape(x, () if list(new_shape) == [0] else new_shape)


@operator("SQUEEZE", raw=True)
def squeeze(x: Node, *, squeeze_dims: Sequence[int] = ()) -> Node:
    return ir.squeeze(x, squeeze_dims or None)


@operator("CONCATENATION")
def concatenation(*parts: Node, axis: int = 0, activation: Literal["NONE"] = "NONE") -> Node:
    """Quantised parts may differ in scale. Scalars join into a vector."""
    return ir.concat([part if part.ndim else part[None] for part in parts], axis)


@operator("PACK", raw=True)
def pack(*parts: Node, axis: int = 0) -> Node:
    return ir.stack(parts, axis)


@operator("UNPACK", raw=True)
def unpack(x: Node, *, num: int, axis: int) -> list[Node]:
    if x.shape[ir.normal_axis(axis, x.ndim)] != num:
        raise InputError(f"axis {axis} of shape {x.shape} does not have {num} entries.")
    return ir.unstack(x, axis)


@operator("SPLIT", raw=True)
def split(axis: Node, x: Node, *, num_splits: int) -> list[Node]:
    return ir.split_evenly(x, num_splits, integer(axis))


@operator("SPLIT_V", raw=True)
def split_v(x: Node, sizes: Node, axis: Node, *, num_splits: int = 0) -> list[Node]:
    return common.split_by_sizes(x, sizes, axis)


@operator("SLICE", raw=True)
def slice_(x: Node, begin: Node, size: Node) -> Node:
    if begin.shape != (x.ndim,) or size.shape != (x.ndim,):
        raise InputError(f"starts of shape {begin.shape} and sizes of shape {size.shape} do not suit shape {x.shape}.")
    counts = ir.sizes_of(size)
    if not (begin.is_constant or begin.is_a(ir.Sizes) or any(same(count, -1) for count in counts)):
        # The shape is known, so a start that the GPU computes need not be read back.
        for axis, count in enumerate(counts):
            x = x if count == x.shape[axis] else ir.take(x, ir.iota(count, begin.dtype) + begin[axis], axis)
        return x
    return common.slice_by_sizes(x, begin, size)


@operator("STRIDED_SLICE", raw=True)
def strided_slice(
    x: Node,
    begin: Node,
    end: Node,
    strides: Node,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Node:
    """With `offset`, each end counts from its beginning."""
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return ir.strided_slice(x, begin, begin + end if offset else end, integers(strides), *masks)


@operator("PAD")
@operator("PADV2")
def pad(x: Node, widths: Node, fill: Node | None) -> Node:
    number = 0 if fill is None else ir.scalar_of(fill)
    if fill is None or number is not None:
        return ir.pad(x, ir.pairs_of(widths), fill=number or 0)
    inside = ir.pad(ir.full(x.shape, True, BOOL), ir.pairs_of(widths))
    return ir.where(inside, ir.pad(x, ir.pairs_of(widths)), ir.reshape(fill, ()))


@operator("DILATE", raw=True)
def dilate(x: Node, dilations: Node, fill: Node) -> Node:
    for axis, dilation in enumerate(integers(dilations)):
        x = ir.expand_dims(x, axis + 1)
        gaps = ir.broadcast_to(ir.reshape(fill, ()), (*x.shape[: axis + 1], dilation - 1, *x.shape[axis + 2 :]))
        x = ir.reshape(ir.concat([x, gaps], axis + 1), (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
        x = ir.slice_axis(x, axis, 0, x.shape[axis] - dilation + 1)
    return x


@operator("DEPTH_TO_SPACE", raw=True)
def depth_to_space(x: Node, *, block_size: int) -> Node:
    return ir.depth_to_space(x, block_size)


@operator("SPACE_TO_DEPTH", raw=True)
def space_to_depth(x: Node, *, block_size: int) -> Node:
    return ir.space_to_depth(x, block_size)


@operator("SHAPE", raw=True)
def shape_(x: Node, *, results: Declarations) -> Node:
    return ir.sizes(x.shape, HELD_AS[results[0].type])


@operator("RANK", raw=True)
def rank(x: Node) -> Node:
    return ir.constant(x.ndim, INT32)


@operator("BROADCAST_ARGS")
def broadcast_args(a: Node, b: Node) -> Node:
    return ir.sizes(ir.broadcast_shapes(ir.sizes_of(a), ir.sizes_of(b)), a.dtype)


@operator("RANGE")
def range_(start: Node, limit: Node, delta: Node) -> Node:
    count: Dim
    start, limit, delta = (ir.reshape(x, ()) for x in (start, limit, delta))
    if start.dtype.kind == "f":
        count = integer(ir.elementwise("ceil", (limit - start) / delta))
    elif (step := integer(delta)) == 0:
        raise InputError("the step is 0.")
    else:
        (span,) = ir.sizes_of(limit - start)
        count = ceil_div(span if step > 0 else -span, abs(step))
    if count < 0:
        raise InputError("the step leads away from the limit.")
    return start + ir.cast(ir.iota(count), start.dtype) * delta
