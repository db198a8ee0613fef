"""Operators that rearrange, cut, join and pad."""

from collections.abc import Sequence
from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import BOOL, INT32
from anygpu.errors import InputError
from anygpu.expr import Dim, ceil_div, product, same
from anygpu.formats.onnx.operators.operands import at_least_rank, checked_lengths, integers, scalar
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor

# Slice ends that ONNX Runtime reads as "all the rest", whichever way the step goes.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: bool = False) -> Tensor:
    sizes = ops.sizes_of(shape)
    if not allowzero:
        if 0 in sizes[x.ndim :]:
            raise InputError(f"a 0 in {tuple(sizes)} copies an axis that shape {x.shape} does not have.")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return ops.reshape(x, sizes)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else ops.normal_axis(axis, x.ndim)
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return ops.squeeze(x, integers(axes) or None)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return ops.expand_dims(x, integers(axes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.transpose(x, perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, ops.sizes_of(shape)))


@operator("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, ops.sizes_of(repeats))


@operator("Concat")
def concat(*inputs: Tensor, axis: int = 1) -> Tensor:
    return ops.concat(inputs, axis)


@operator("Split")
def split(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Tensor]:
    length = x.shape[ops.normal_axis(axis, x.ndim)]
    if split is not None and split.size != 0:
        sizes = ops.sizes_of(split)
    elif num_outputs is None:
        sizes = [length // output_count] * output_count
    elif num_outputs != output_count:
        raise InputError(f"{num_outputs} parts were asked for, but the node has {output_count} outputs.")
    else:
        most = ceil_div(length, num_outputs)
        sizes = [most] * (num_outputs - 1) + [length - most * (num_outputs - 1)]
    if len(sizes) != output_count:
        raise InputError(f"{len(sizes)} parts were asked for, but the node has {output_count} outputs.")
    return ops.split(x, sizes, axis)


@operator("Slice")
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    firsts, lasts = ops.sizes_of(starts), ops.sizes_of(ends)
    chosen = [ops.normal_axis(axis, x.ndim) for axis in integers(axes) or range(len(firsts))]
    strides = integers(steps) or [1] * len(firsts)
    if not len(firsts) == len(lasts) == len(chosen) == len(set(chosen)) == len(strides):
        raise InputError(f"starts {firsts}, ends {lasts} and steps {strides} need one entry for each of axes {chosen}.")
    for axis, start, end, step in zip(chosen, firsts, lasts, strides):
        # Unlike in Python, going backwards from before the first element takes that element.
        first = 0 if step < 0 and start < -x.shape[axis] else start
        x = ops.slice_axis(x, axis, first, None if isinstance(end, int) and end in _OPEN_ENDS else end, step)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    amounts, chosen = ops.sizes_of(pads), range(x.ndim) if axes is None else integers(axes)
    if len(amounts) != 2 * len(chosen):
        raise InputError(f"{len(amounts)} pads were given for {len(chosen)} axes, which take two each.")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :]):
        widths[ops.normal_axis(axis, x.ndim)] = (before, after)
    if mode != "constant" or value is None or same(value.size, 0):
        return ops.pad(x, widths, mode)
    fill = ops.cast(scalar(value, "the value to pad with"), x.dtype)
    if fill.is_constant:
        return ops.pad(x, widths, fill=ops.value_of(fill).item())
    return ops.where(ops.pad(ops.full(x.shape, True, BOOL), widths), ops.pad(x, widths), fill)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    at_least_rank(x, 2)
    diagonals = ops.iota(x.shape[-1]) - ops.iota(x.shape[-2])[:, None]
    edge = 0 if k is None else scalar(k, "k")
    return ops.where(diagonals >= edge if upper else diagonals <= edge, x, ops.constant(0, x.dtype))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    return ops.moveaxis(ops.depth_to_space(ops.moveaxis(x, 1, -1), blocksize, mode == "CRD"), -1, 1)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    return ops.moveaxis(ops.space_to_depth(ops.moveaxis(x, 1, -1), blocksize, mode == "CRD"), -1, 1)


def _on_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    return ops.reshape(vector, vector.shape + (1,) * (rank - 1 - axis))


@operator("ReverseSequence", since=10)
def reverse_sequence(
    x: Tensor, sequence_lens: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    at_least_rank(x, 2)
    if batch_axis == time_axis or sequence_lens.shape != (x.shape[batch_axis],):
        raise InputError(f"needs a time axis, and a length for each row on axis {batch_axis} of shape {x.shape}.")
    lengths = _on_axis(checked_lengths(sequence_lens, x.shape[time_axis]), batch_axis, x.ndim)
    times = _on_axis(ops.iota(x.shape[time_axis], INT32), time_axis, x.ndim)
    follows = tuple(None if axis == time_axis else axis for axis in range(x.ndim))
    return ops.gather(x, [ops.where(times < lengths, lengths - 1 - times, times)], follows, x.shape, trusted=True)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = ops.normal_axis(axis, cache.ndim)
    room, before, after = cache.shape[axis], cache.shape[:axis], cache.shape[axis + 1 :]
    if axis == 0 or (update.shape[:axis], update.shape[axis + 1 :]) != (before, after) or update.shape[axis] > room:
        raise InputError(f"an update of shape {update.shape} does not fit along axis {axis} of shape {cache.shape}.")
    positions = _on_axis(ops.iota(update.shape[axis]), axis, cache.ndim)
    if write_indices is not None:
        if write_indices.shape != cache.shape[:1]:
            raise InputError(f"write_indices has shape {write_indices.shape}, but the batch is {cache.shape[0]}.")
        positions = positions + _on_axis(write_indices, 0, cache.ndim)
        # A negative position must be reported, and not counted from the end.
        positions = positions % room if mode == "circular" else ops.where(positions < 0, positions - room, positions)
    follows = tuple(None if other == axis else other for other in range(cache.ndim))
    return ops.scatter(cache, [positions], follows, update)
