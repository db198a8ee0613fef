"""Operators that only move data."""

from collections.abc import Sequence
from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends import common
from anygpu.frontends.common import integer, integers
from anygpu.frontends.tfjs.operators.operands import channels_last, in_layout
from anygpu.frontends.tfjs.registry import operator
from anygpu.graph import Node, ir

operator("ExpandDims", linear=True)(common.expand_dims)
operator("Transpose", linear=True)(common.transpose)
operator("BroadcastTo", linear=True)(common.broadcast_to)
operator("Slice", linear=True)(common.slice_by_sizes)
operator("Tile", linear=True)(common.tile)
operator("ReverseV2", linear=True)(common.reverse)
operator("MirrorPad", linear=True)(common.mirror_pad)
operator("SpaceToBatchND")(common.space_to_batch)
operator("BatchToSpaceND")(common.batch_to_space)


@operator("Reshape", linear=True)
def reshape(x: Node, shape: Node) -> Node:
    return ir.reshape(x, ir.sizes_of(shape))


@operator("Squeeze", linear=True)
def squeeze(x: Node, *, squeeze_dims: Sequence[int] = (), axis: Sequence[int] = ()) -> Node:
    return ir.squeeze(x, axis or squeeze_dims or None)


@operator("Reverse", linear=True)
def reverse_by_mask(x: Node, mask: Node) -> Node:
    return ir.flip(x, [axis for axis, chosen in enumerate(integers(mask)) if chosen])


@operator("Concat", linear=True)
def concat(axis: Node, *parts: Node) -> Node:
    if not parts:
        raise InputError("there is nothing to join.")
    # TensorFlow.js lets an empty part have any shape.
    filled = [part for part in parts if part.size != 0] or parts
    return ir.concat(ir.promote(*filled), integer(axis))


@operator("ConcatV2", linear=True)
def concat_axis_last(first: Node, *others: Node) -> Node:
    *parts, axis = first, *others
    return concat(axis, *parts)


@operator("Pack", linear=True)
def pack(first: Node, *others: Node, axis: int = 0) -> Node:
    # Constants that the converter folded can differ from the first part in axes of size 1.
    alike = [
        ir.reshape(x, first.shape) if x.ndim != first.ndim and ir.squeeze(x).shape == ir.squeeze(first).shape else x
        for x in others
    ]
    return ir.stack(ir.promote(first, *alike), axis)


@operator("Unpack", linear=True)
def unpack(x: Node, *, axis: int = 0, num: int = 0) -> list[Node]:
    count = int(x.shape[ir.normal_axis(axis, x.ndim)])
    if num and num != count:
        raise InputError(f"axis {axis} of shape {x.shape} does not have {num} entries.")
    return ir.unstack(x, axis)


@operator("Split", linear=True)
def split(axis: Node, x: Node, *, num_split: int = 1) -> list[Node]:
    return ir.split_evenly(x, num_split, integer(axis))


@operator("SplitV", linear=True)
def split_by_sizes(x: Node, sizes: Node, axis: Node, *, num_split: int = 0) -> list[Node]:
    return common.split_by_sizes(x, sizes, axis)


@operator("StridedSlice", linear=True)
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
) -> Node:
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return ir.strided_slice(x, begin, end, integers(strides), *masks)


@operator("Pad", "PadV2", linear=True)
def pad(x: Node, widths: Node, fill: Node | None = None, *, constant_value: float = 0) -> Node:
    pairs = ir.pairs_of(widths)
    if fill is None or fill.is_constant:
        return ir.pad(x, pairs, fill=constant_value if fill is None else ir.number_of(fill, "the fill"))
    return ir.where(ir.pad(ir.broadcast_to(ir.constant(True), x.shape), pairs), ir.pad(x, pairs), fill)


@operator("DepthToSpace")
def depth_to_space(x: Node, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Node:
    return in_layout(ir.depth_to_space(channels_last(x, data_format), block_size), data_format)
