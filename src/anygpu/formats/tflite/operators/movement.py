"""Operators that only move data, and those that make shapes and plain tensors."""

from collections.abc import Sequence
from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import BOOL, INT32
from anygpu.errors import InputError
from anygpu.expr import Dim, ceil_div, same
from anygpu.formats.tflite.operators.operands import integer, integers
from anygpu.formats.tflite.registry import Declarations, operator
from anygpu.formats.tflite.weights import HELD_AS
from anygpu.operations import Tensor


@operator("RESHAPE", raw=True)
def reshape(x: Tensor, shape: Tensor | None, *, new_shape: Sequence[int] = ()) -> Tensor:
    if shape is not None and shape.ndim == 1 and shape.dtype.kind == "i":
        return ops.reshape(x, ops.sizes_of(shape))
    # Old converters wrote a scalar's shape as [0].
    return ops.reshape(x, () if list(new_shape) == [0] else new_shape)


@operator("SQUEEZE", raw=True)
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    return ops.squeeze(x, squeeze_dims or None)


@operator("EXPAND_DIMS", raw=True)
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return ops.expand_dims(x, integer(axis))


@operator("TRANSPOSE", raw=True)
def transpose(x: Tensor, order: Tensor) -> Tensor:
    return ops.transpose(x, integers(order))


@operator("BROADCAST_TO", raw=True)
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, ops.sizes_of(shape))


@operator("TILE", raw=True)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, ops.sizes_of(repeats))


@operator("REVERSE_V2", raw=True)
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    return ops.flip(x, integers(axes))


@operator("CONCATENATION")
def concatenation(*parts: Tensor, axis: int = 0, activation: Literal["NONE"] = "NONE") -> Tensor:
    """Quantised parts may differ in scale. Scalars join into a vector."""
    return ops.concat([part if part.ndim else part[None] for part in parts], axis)


@operator("PACK", raw=True)
def pack(*parts: Tensor, axis: int = 0) -> Tensor:
    return ops.stack(parts, axis)


@operator("UNPACK", raw=True)
def unpack(x: Tensor, *, num: int, axis: int) -> list[Tensor]:
    if x.shape[ops.normal_axis(axis, x.ndim)] != num:
        raise InputError(f"axis {axis} of shape {x.shape} does not have {num} entries.")
    return ops.unstack(x, axis)


@operator("SPLIT", raw=True)
def split(axis: Tensor, x: Tensor, *, num_splits: int) -> list[Tensor]:
    return ops.split_evenly(x, num_splits, integer(axis))


@operator("SPLIT_V", raw=True)
def split_v(x: Tensor, sizes: Tensor, axis: Tensor, *, num_splits: int = 0) -> list[Tensor]:
    """One size may be -1, for the rest."""
    along, given = ops.normal_axis(integer(axis), x.ndim), ops.sizes_of(sizes)
    rest = x.shape[along] - sum(size for size in given if not same(size, -1))
    return ops.split(x, [rest if same(size, -1) else size for size in given], along)


@operator("SLICE", raw=True)
def slice_(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    if begin.shape != (x.ndim,) or size.shape != (x.ndim,):
        raise InputError(f"starts of shape {begin.shape} and sizes of shape {size.shape} do not suit shape {x.shape}.")
    counts = ops.sizes_of(size)
    if not (begin.is_constant or begin.op == "sizes" or any(same(count, -1) for count in counts)):
        # The shape is known, so a start that the GPU computes need not be read back.
        for axis, count in enumerate(counts):
            x = x if count == x.shape[axis] else ops.take(x, ops.iota(count, begin.dtype) + begin[axis], axis)
        return x
    starts = ops.sizes_of(begin)
    for axis, (length, start, count) in enumerate(zip(x.shape, starts, counts, strict=True)):
        stop = length if same(count, -1) else start + count
        if not 0 <= start <= stop <= length:
            raise InputError(f"{count} entries from {start} do not fit in axis {axis} of shape {x.shape}.")
        x = ops.slice_axis(x, axis, start, stop)
    return x


@operator("STRIDED_SLICE", raw=True)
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
    offset: bool = False,
) -> Tensor:
    """With `offset`, each end counts from its beginning."""
    starts, stops = ops.sizes_of(begin), ops.sizes_of(end)
    if offset:
        stops = [start + count for start, count in zip(starts, stops)]
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return ops.strided_slice(x, starts, stops, integers(strides), *masks)


@operator("PAD")
@operator("PADV2")
def pad(x: Tensor, widths: Tensor, fill: Tensor | None) -> Tensor:
    number = 0 if fill is None else ops.scalar_of(fill)
    if fill is None or number is not None:
        return ops.pad(x, ops.pairs_of(widths), fill=number or 0)
    inside = ops.pad(ops.full(x.shape, True, BOOL), ops.pairs_of(widths))
    return ops.where(inside, ops.pad(x, ops.pairs_of(widths)), ops.reshape(fill, ()))


@operator("MIRROR_PAD", raw=True)
def mirror_pad(x: Tensor, widths: Tensor, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Tensor:
    return ops.pad(x, ops.pairs_of(widths), mode.lower())


@operator("DILATE", raw=True)
def dilate(x: Tensor, dilations: Tensor, fill: Tensor) -> Tensor:
    for axis, dilation in enumerate(integers(dilations)):
        x = ops.expand_dims(x, axis + 1)
        gaps = ops.broadcast_to(ops.reshape(fill, ()), (*x.shape[: axis + 1], dilation - 1, *x.shape[axis + 2 :]))
        x = ops.reshape(ops.concat([x, gaps], axis + 1), (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
        x = ops.slice_axis(x, axis, 0, x.shape[axis] - dilation + 1)
    return x


@operator("DEPTH_TO_SPACE", raw=True)
def depth_to_space(x: Tensor, *, block_size: int) -> Tensor:
    return ops.depth_to_space(x, block_size)


@operator("SPACE_TO_DEPTH", raw=True)
def space_to_depth(x: Tensor, *, block_size: int) -> Tensor:
    return ops.space_to_depth(x, block_size)


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(x: Tensor, block: Tensor, pads: Tensor) -> Tensor:
    return ops.space_to_batch(x, integers(block), ops.pairs_of(pads))


@operator("BATCH_TO_SPACE_ND", raw=True)
def batch_to_space(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    return ops.batch_to_space(x, integers(block), ops.pairs_of(crops))


@operator("SHAPE", raw=True)
def shape_(x: Tensor, *, results: Declarations) -> Tensor:
    return ops.sizes(x.shape, HELD_AS[results[0].type])


@operator("RANK", raw=True)
def rank(x: Tensor) -> Tensor:
    return ops.constant(x.ndim, INT32)


@operator("BROADCAST_ARGS")
def broadcast_args(a: Tensor, b: Tensor) -> Tensor:
    return ops.sizes(ops.broadcast_shapes(ops.sizes_of(a), ops.sizes_of(b)), a.dtype)


@operator("FILL", raw=True)
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return ops.broadcast_to(ops.reshape(value, ()), ops.sizes_of(shape))


@operator("ZEROS_LIKE")
def zeros_like(x: Tensor) -> Tensor:
    return ops.full(x.shape, 0, x.dtype)


@operator("RANGE")
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    count: Dim
    start, limit, delta = (ops.reshape(x, ()) for x in (start, limit, delta))
    if start.dtype.kind == "f":
        count = integer(ops.elementwise("ceil", (limit - start) / delta))
    elif (step := integer(delta)) == 0:
        raise InputError("the step is 0.")
    else:
        (span,) = ops.sizes_of(limit - start)
        count = ceil_div(span if step > 0 else -span, abs(step))
    if count < 0:
        raise InputError("the step leads away from the limit.")
    return start + ops.cast(ops.iota(count), start.dtype) * delta
