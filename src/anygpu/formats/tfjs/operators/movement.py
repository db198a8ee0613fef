"""Operators that only move data."""

from collections.abc import Sequence
from typing import Literal

from anygpu import operations as ops
from anygpu.errors import InputError
from anygpu.expr import Dim, same
from anygpu.formats.tfjs.operators.operands import channels_last, in_layout, integer, integers
from anygpu.formats.tfjs.registry import operator
from anygpu.operations import Tensor


@operator("Reshape", linear=True)
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    return ops.reshape(x, ops.sizes_of(shape))


@operator("ExpandDims", linear=True)
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return ops.expand_dims(x, integer(axis))


@operator("Squeeze", linear=True)
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = (), axis: Sequence[int] = ()) -> Tensor:
    return ops.squeeze(x, axis or squeeze_dims or None)


@operator("Transpose", linear=True)
def transpose(x: Tensor, order: Tensor) -> Tensor:
    return ops.transpose(x, integers(order))


@operator("BroadcastTo", linear=True)
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, ops.sizes_of(shape))


@operator("Tile", linear=True)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, ops.sizes_of(repeats))


@operator("ReverseV2", linear=True)
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    return ops.flip(x, integers(axes))


@operator("Reverse", linear=True)
def reverse_by_mask(x: Tensor, mask: Tensor) -> Tensor:
    return ops.flip(x, [axis for axis, chosen in enumerate(integers(mask)) if chosen])


@operator("Concat", linear=True)
def concat(axis: Tensor, *parts: Tensor) -> Tensor:
    if not parts:
        raise InputError("there is nothing to join.")
    # TensorFlow.js lets an empty part have any shape.
    filled = [part for part in parts if part.size != 0] or parts
    return ops.concat(ops.promote(*filled), integer(axis))


@operator("ConcatV2", linear=True)
def concat_axis_last(first: Tensor, *others: Tensor) -> Tensor:
    *parts, axis = first, *others
    return concat(axis, *parts)


@operator("Pack", linear=True)
def pack(first: Tensor, *others: Tensor, axis: int = 0) -> Tensor:
    # Constants that the converter folded can differ from the first part in axes of size 1.
    alike = [
        ops.reshape(x, first.shape) if x.ndim != first.ndim and ops.squeeze(x).shape == ops.squeeze(first).shape else x
        for x in others
    ]
    return ops.stack(ops.promote(first, *alike), axis)


@operator("Unpack", linear=True)
def unpack(x: Tensor, *, axis: int = 0, num: int = 0) -> list[Tensor]:
    count = int(x.shape[ops.normal_axis(axis, x.ndim)])
    if num and num != count:
        raise InputError(f"axis {axis} of shape {x.shape} does not have {num} entries.")
    return ops.unstack(x, axis)


@operator("Split", linear=True)
def split(axis: Tensor, x: Tensor, *, num_split: int = 1) -> list[Tensor]:
    return ops.split_evenly(x, num_split, integer(axis))


@operator("SplitV", linear=True)
def split_by_sizes(x: Tensor, sizes: Tensor, axis: Tensor, *, num_split: int = 0) -> list[Tensor]:
    lengths = ops.sizes_of(sizes)
    rest: Dim = x.shape[ops.normal_axis(integer(axis), x.ndim)] - sum(size for size in lengths if not same(size, -1))
    return ops.split(x, [rest if same(size, -1) else size for size in lengths], integer(axis))


@operator("Slice", linear=True)
def slice_by_sizes(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    if begin.size != size.size or begin.size > x.ndim:
        raise InputError(f"{begin.size} starts and {size.size} sizes do not suit shape {x.shape}.")
    for axis, (start, count) in enumerate(zip(ops.sizes_of(begin), ops.sizes_of(size))):
        stop = x.shape[axis] if count < 0 else start + count
        if start < 0 or stop > x.shape[axis] or start > stop:
            raise InputError(f"{count} entries from {start} on do not lie in axis {axis} of shape {x.shape}.")
        x = ops.slice_axis(x, axis, start, stop)
    return x


@operator("StridedSlice", linear=True)
def strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return ops.strided_slice(x, ops.sizes_of(begin), ops.sizes_of(end), integers(strides), *masks)


@operator("Pad", "PadV2", linear=True)
def pad(x: Tensor, widths: Tensor, fill: Tensor | None = None, *, constant_value: float = 0) -> Tensor:
    pairs = ops.pairs_of(widths)
    if fill is None or fill.is_constant:
        return ops.pad(x, pairs, fill=constant_value if fill is None else ops.number_of(fill, "the fill"))
    return ops.where(ops.pad(ops.broadcast_to(ops.constant(True), x.shape), pairs), ops.pad(x, pairs), fill)


@operator("MirrorPad", linear=True)
def mirror_pad(x: Tensor, widths: Tensor, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Tensor:
    return ops.pad(x, ops.pairs_of(widths), mode.lower())


@operator("SpaceToBatchND")
def space_to_batch(x: Tensor, block: Tensor, pads: Tensor) -> Tensor:
    return ops.space_to_batch(x, integers(block), ops.pairs_of(pads))


@operator("BatchToSpaceND")
def batch_to_space(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    return ops.batch_to_space(x, integers(block), ops.pairs_of(crops))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Tensor:
    return in_layout(ops.depth_to_space(channels_last(x, data_format), block_size), data_format)
