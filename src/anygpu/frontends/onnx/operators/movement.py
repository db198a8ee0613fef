"""Operators that rearrange, cut, join and pad."""

from collections.abc import Sequence
from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends import common
from anygpu.frontends.common import integers
from anygpu.frontends.onnx.operators.operands import at_least_rank, checked_lengths, scalar
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32
from anygpu.graph.expr import Dim, ceil_div, product, same

# Slice ends that ONNX Runtime reads as "all the rest", whichever way the step goes.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)

operator("Tile", since=6)(common.tile)


@operator("Reshape")
def reshape(x: Node, shape: Node, *, allowzero: bool = False) -> Node:
    sizes = ir.sizes_of(shape)
    if not allowzero:
        if 0 in sizes[x.ndim :]:
            raise InputError(f"a 0 in {tuple(sizes)} copies an axis that shape {x.shape} does not have.")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return ir.reshape(x, sizes)


@operator("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    axis = axis if axis == x.ndim else ir.normal_axis(axis, x.ndim)
    return ir.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Node, axes: Node | None = None) -> Node:
    return ir.squeeze(x, integers(axes) or None)


@operator("Unsqueeze")
def unsqueeze(x: Node, axes: Node) -> Node:
    return ir.expand_dims(x, integers(axes))


@operator("Transpose")
def transpose(x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return ir.transpose(x, perm)


@operator("Expand")
def expand(x: Node, shape: Node) -> Node:
    return ir.broadcast_to(x, ir.broadcast_shapes(x.shape, ir.sizes_of(shape)))


@operator("Concat")
def concat(*inputs: Node, axis: int = 1) -> Node:
    return ir.concat(inputs, axis)


@operator("Split")
def split(
    x: Node, split: Node | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Node]:
    length = x.shape[ir.normal_axis(axis, x.ndim)]
    if split is not None and split.size != 0:
        sizes = ir.sizes_of(split)
    elif num_outputs is None:
        sizes = [length // output_count] * output_count
    elif num_outputs != output_count:
        raise InputError(f"{num_outputs} parts were asked for, but the node has {output_count} outputs.")
    else:
        most = ceil_div(length, num_outputs)
        sizes = [most] * (num_outputs - 1) + [length - most * (num_outputs - 1)]
    if len(sizes) != output_count:
        raise InputError(f"{len(sizes)} parts were asked for, but the node has {output_count} outputs.")
    return ir.split(x, sizes, axis)


@operator("Slice")
def slice_(x: Node, starts: Node, ends: Node, axes: Node | None = None, steps: Node | None = None) -> Node:
    count = int(starts.size)
    chosen = [ir.normal_axis(axis, x.ndim) for axis in integers(axes) or range(count)]
    strides = integers(steps) or [1] * count
    if not count == ends.size == len(chosen) == len(set(chosen)) == len(strides):
        given = f"starts {ir.sizes_of(starts)}, ends {ir.sizes_of(ends)} and steps {strides}"
        raise InputError(f"{given} need one entry for each of axes {chosen}.")
    spans = {}
    for axis, span, step in zip(chosen, ir.spans_of(starts, ends), strides):
        if step < 0:
            start, end = span.settled()
            # Unlike in Python, going backwards from before the first element takes that element.
            span = ir.Span(0 if start is not None and start < -x.shape[axis] else start, end)
        is_open = isinstance(span.stop, int) and span.stop in _OPEN_ENDS
        spans[axis] = span._replace(stop=None) if is_open else span, step
    return ir.slice_spans(x, spans)


@operator("Pad")
def pad(
    x: Node,
    pads: Node,
    value: Node | None = None,
    axes: Node | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Node:
    amounts, chosen = ir.sizes_of(pads), range(x.ndim) if axes is None else integers(axes)
    if len(amounts) != 2 * len(chosen):
        raise InputError(f"{len(amounts)} pads were given for {len(chosen)} axes, which take two each.")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :]):
        widths[ir.normal_axis(axis, x.ndim)] = (before, after)
    if mode != "constant" or value is None or same(value.size, 0):
        return ir.pad(x, widths, mode)
    fill = ir.cast(scalar(value, "the value to pad with"), x.dtype)
    if fill.is_constant:
        return ir.pad(x, widths, fill=ir.value_of(fill).item())
    return ir.where(ir.pad(ir.full(x.shape, True, BOOL), widths), ir.pad(x, widths), fill)


@operator("Trilu")
def trilu(x: Node, k: Node | None = None, *, upper: bool = True) -> Node:
    at_least_rank(x, 2)
    diagonals = ir.iota(x.shape[-1]) - ir.iota(x.shape[-2])[:, None]
    edge = 0 if k is None else scalar(k, "k")
    return ir.where(diagonals >= edge if upper else diagonals <= edge, x, ir.constant(0, x.dtype))


@operator("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Node:
    return ir.moveaxis(ir.depth_to_space(ir.moveaxis(x, 1, -1), blocksize, mode == "CRD"), -1, 1)


@operator("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Node:
    return ir.moveaxis(ir.space_to_depth(ir.moveaxis(x, 1, -1), blocksize, mode == "CRD"), -1, 1)


def _on_axis(vector: Node, axis: int, rank: int) -> Node:
    return ir.reshape(vector, vector.shape + (1,) * (rank - 1 - axis))


@operator("ReverseSequence", since=10)
def reverse_sequence(
    x: Node, sequence_lens: Node, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Node:
    at_least_rank(x, 2)
    if batch_axis == time_axis or sequence_lens.shape != (x.shape[batch_axis],):
        raise InputError(f"needs a time axis, and a length for each row on axis {batch_axis} of shape {x.shape}.")
    lengths = _on_axis(checked_lengths(sequence_lens, x.shape[time_axis]), batch_axis, x.ndim)
    times = _on_axis(ir.iota(x.shape[time_axis], INT32), time_axis, x.ndim)
    follows = tuple(None if axis == time_axis else axis for axis in range(x.ndim))
    return ir.gather(x, [ir.where(times < lengths, lengths - 1 - times, times)], follows, x.shape, trusted=True)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Node,
    update: Node,
    write_indices: Node | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Node:
    axis = ir.normal_axis(axis, cache.ndim)
    room, before, after = cache.shape[axis], cache.shape[:axis], cache.shape[axis + 1 :]
    if axis == 0 or (update.shape[:axis], update.shape[axis + 1 :]) != (before, after) or update.shape[axis] > room:
        raise InputError(f"an update of shape {update.shape} does not fit along axis {axis} of shape {cache.shape}.")
    positions = _on_axis(ir.iota(update.shape[axis]), axis, cache.ndim)
    if write_indices is not None:
        if write_indices.shape != cache.shape[:1]:
            raise InputError(f"write_indices has shape {write_indices.shape}, but the batch is {cache.shape[0]}.")
        positions = positions + _on_axis(write_indices, 0, cache.ndim)
        # A negative position must be reported, and not counted from the end.
        positions = positions % room if mode == "circular" else ir.where(positions < 0, positions - room, positions)
    follows = tuple(None if other == axis else other for other in range(cache.ndim))
    return ir.scatter(cache, [positions], follows, update)
