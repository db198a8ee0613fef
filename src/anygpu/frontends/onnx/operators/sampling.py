"""Operators that read pictures at positions which other tensors hold.

Each works out tables of positions and weights, with an axis for the taps. One reduction then gathers and sums.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.operators.windows import biased, explicit_pads, filter_taps, window_of
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import Dim, product

Mode: TypeAlias = Literal["linear", "bilinear", "nearest", "cubic", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

# Coordinates are held to what an index can be.
_FARTHEST = 2.0**30
_CUBIC = -0.75


class _Taps(NamedTuple):
    """Positions inside an axis, and their weights."""

    positions: Node
    weights: Node


def _floating(x: Node) -> Node:
    return widened(x) if x.dtype.kind == "f" else ir.cast(x, FLOAT32)


def _taps(coordinates: Node, size: Dim, mode: Mode, padding: Padding, mirror: str = "reflect") -> _Taps:
    """The taps are on a new last axis. `mirror` is the mode of `pad` that a reflection follows."""
    at = ir.clip(coordinates, -_FARTHEST, _FARTHEST)[..., None]
    if mode == "nearest":
        cells, weights = ir.elementwise("round", at), ir.full(at.shape, 1, at.dtype)
    else:
        reach = 2 if mode.endswith("cubic") else 1
        below, offsets = ir.elementwise("floor", at), ir.cast(ir.iota(2 * reach), at.dtype) - (reach - 1)
        cells, gap = below + offsets, ir.elementwise("abs", at - below - offsets)
        near, far = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap**2 + 1, _CUBIC * (gap - 1) * (gap - 2) ** 2
        weights = 1 - gap if reach == 1 else ir.where(gap <= 1, near, far)
    positions = ir.cast(cells, INT32)
    if padding == "zeros":
        weights = ir.where((positions >= 0) & (positions < size), weights, 0)
    elif padding == "reflection":
        repeat = int(mirror == "symmetric")
        period = ir.maximum(ir.sizes(2 * (size - 1 + repeat), INT32), 1)
        positions = ir.minimum(positions % period, period - repeat - positions % period)
    return _Taps(ir.clip(positions, 0, size - 1), weights)


def _weighted(values: Node, weights: Node) -> Node:
    """What lies outside counts for nothing, even if the cell that stands in for it is infinite."""
    return ir.where(ir.equal(weights, 0), ir.constant(0, values.dtype), values * ir.cast(weights, values.dtype))


def _interpolated(x: Node, axes: Sequence[_Taps]) -> Node:
    """From x of (batch, *sizes, channels), and each axis' (batch, points, taps), to (batch, points, channels)."""
    batch, points, _ = axes[0].positions.shape
    cells, weights = axes[0]
    for size, taps in zip(x.shape[2:], axes[1:]):
        joined = (batch, points, cells.shape[-1] * taps.positions.shape[-1])
        cells = ir.reshape(cells[..., None] * size + taps.positions[:, :, None], joined)
        weights = ir.reshape(weights[..., None] * taps.weights[:, :, None], joined)
    flat = ir.reshape(x, (batch, product(x.shape[1:-1]), x.shape[-1]))
    # The tables are stored, so that they are not worked out again for each channel.
    cells, weights = ir.stored(cells), ir.stored(weights)
    values = ir.gather(flat, [cells[..., None]], (0, None, 3), (*cells.shape, x.shape[-1]), trusted=True)
    return ir.reduce("sum", _weighted(values, weights[..., None]), 2)


@operator("GridSample", since=16)
def grid_sample(
    x: Node, grid: Node, *, align_corners: bool = False, mode: Mode = "linear", padding_mode: Padding = "zeros"
) -> Node:
    at_least_rank(x, 3)
    sizes, targets = x.shape[2:], grid.shape[1:-1]
    if grid.shape != (x.shape[0], *targets, len(sizes)) or len(targets) != len(sizes):
        raise InputError(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}.")
    points, axes = ir.reshape(widened(grid), (x.shape[0], product(targets), len(sizes))), []
    for axis, size in enumerate(sizes):
        shifted = points[..., -1 - axis] + 1
        at = shifted * 0.5 * (size - 1) if align_corners else (shifted * size - 1) * 0.5
        axes.append(_taps(at, size, mode, padding_mode, "reflect" if align_corners else "symmetric"))
    result = _interpolated(ir.moveaxis(x if mode == "nearest" else _floating(x), 1, -1), axes)
    return ir.moveaxis(ir.reshape(ir.cast(result, x.dtype), (x.shape[0], *targets, x.shape[1])), -1, 1)


@operator("DeformConv", since=19)
def deform_conv(
    x: Node,
    w: Node,
    offset: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    """Samples what each tap sees, and lays the taps along a line for an ordinary convolution."""
    window = window_of(x, filter_taps(w, kernel_shape), strides, dilations)
    (batch, channels, *sizes), rank, count = x.shape, len(window.taps), product(window.taps)
    widths = explicit_pads(rank, pads)
    targets = window.positions(sizes, widths)
    if offset_group < 1 or channels % offset_group != 0:
        raise InputError(f"{channels} channels do not divide into {offset_group} offset groups.")
    for name, given, each in (("offset", offset, rank), ("mask", mask, 1)):
        if given is not None and given.shape != (wanted := (batch, offset_group * count * each, *targets)):
            raise InputError(f"the {name} has shape {given.shape}, but needs {wanted}.")
    pictures, area = batch * offset_group, product(targets)

    def by_point(values: Node) -> Node:
        return ir.reshape(ir.moveaxis(ir.reshape(values, (pictures, count, area)), 1, 2), (pictures, area * count))

    shifts, axes = ir.reshape(widened(offset), (pictures, count, rank, *targets)), []
    for axis, tap in enumerate(np.indices(window.taps).reshape(rank, -1, *[1] * rank)):
        starts = ir.iota(targets[axis], INT32) * window.strides[axis] - widths[axis][0]
        regular = ir.reshape(starts, (-1,) + (1,) * (rank - 1 - axis)) + (tap * window.dilations[axis]).astype(INT32)
        axes.append(_taps(by_point(shifts[:, :, axis] + regular), sizes[axis], "linear", "zeros"))
    if mask is not None:
        axes[0] = axes[0]._replace(weights=axes[0].weights * by_point(mask)[..., None])
    parts = ir.reshape(widened(x), (pictures, channels // offset_group, *sizes))
    seen = _interpolated(ir.moveaxis(parts, 1, -1), axes)
    seen = ir.moveaxis(ir.reshape(seen, (batch, offset_group, area * count, channels // offset_group)), 1, 2)
    filters = ir.transpose(ir.reshape(w, (*w.shape[:2], count)))
    result = ir.conv(ir.reshape(seen, (batch, area * count, channels)), filters, [int(count)], [(0, 0)], [1], group)
    return ir.cast(biased(ir.reshape(result, (batch, *targets, w.shape[0])), bias), x.dtype)


def _in_regions(x: Node, pictures: Node, rows: Node, columns: Node) -> Node:
    """Rows and columns are (region, bin, tap). Gives (region, bin down, bin across, tap down, tap across, channel)."""
    batch, channels, height, width = x.shape
    # Looking the pictures' numbers up makes one that is out of range an error.
    pictures = ir.take(ir.iota(batch, INT32), pictures)
    rows, columns = ir.stored(pictures[:, None, None] * height + rows), ir.stored(columns)
    stacked = ir.reshape(ir.moveaxis(x, 1, -1), (batch * height, width, channels))
    shape = (*rows.shape[:2], columns.shape[1], rows.shape[2], columns.shape[2], channels)
    return ir.gather(stacked, [_down(rows), _across(columns)], (None, None, 5), shape, trusted=True)


def _down(table: Node) -> Node:
    return table[:, :, None, :, None, None]


def _across(table: Node) -> Node:
    return table[:, None, :, None, :, None]


def _most(counts: Sequence[Node]) -> list[Dim]:
    """The largest of each, and at least 1, in one read-back."""
    return ir.sizes_of(ir.maximum(ir.stack([ir.reduce("max", count) for count in counts]), 1))


@operator("RoiAlign", since=16)
def roi_align(
    x: Node,
    rois: Node,
    batch_indices: Node,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Node:
    """Without a `sampling_ratio`, a bin has a sample for each pixel, and the largest number of those is read back."""
    bins = (output_height, output_width)
    if x.ndim != 4 or batch_indices.ndim != 1 or rois.shape != (*batch_indices.shape, 4) or min(bins) < 1:
        raise InputError(f"cannot take regions {rois.shape} of pictures {batch_indices.shape} in {x.shape} as {bins}.")
    if rois.size == 0:
        return ir.full((0, x.shape[1], *bins), 0, x.dtype)
    centred = coordinate_transformation_mode == "half_pixel"
    corners = (widened(rois) * spatial_scale - (0.5 if centred else 0))[:, :, None, None]
    starts = [corners[:, 1], corners[:, 0]]
    spans = [ir.clip(corners[:, end] - start, None if centred else 1, None) for end, start in zip((3, 2), starts)]
    if sampling_ratio > 0:
        counts, most = [ir.constant(sampling_ratio, INT32)] * 2, list[Dim]([sampling_ratio] * 2)
    else:
        # Being compared, the spans count as data that is read back, and not as a setting that the plan is made for.
        rounded = [ir.where(span > 0, ir.elementwise("ceil", span / count), 0) for span, count in zip(spans, bins)]
        counts = [ir.cast(count, INT32) for count in rounded]
        most = _most(counts)
    axes = []
    for size, count, start, span, samples, room in zip(x.shape[2:], bins, starts, spans, counts, most):
        sample, divisor = ir.iota(room, INT32), ir.maximum(samples, 1)
        # Spare samples repeat the last one, which leaves a maximum as it is.
        inner = (ir.minimum(sample, divisor - 1) + 0.5) * (span / count) / divisor
        at = start + ir.iota(count, INT32)[:, None] * (span / count) + inner
        counted = (at >= -1) & (at <= size) & (sample < samples if mode == "avg" else samples > 0)
        positions, weights = _taps(ir.clip(at, 0, size - 1), size, "linear", "border")
        weights = ir.where(counted[..., None], weights / divisor[..., None] if mode == "avg" else weights, 0)
        axes.append(_Taps(*(ir.reshape(table, (rois.shape[0], count, 2 * room)) for table in (positions, weights))))
    values = _in_regions(_floating(x), batch_indices, axes[0].positions, axes[1].positions)
    terms = _weighted(values, _down(ir.stored(axes[0].weights)) * _across(ir.stored(axes[1].weights)))
    return ir.cast(ir.moveaxis(ir.reduce("sum" if mode == "avg" else "max", terms, (3, 4)), -1, 1), x.dtype)


@operator("RoiAlign", since=10)
def unshifted_roi_align(
    x: Node,
    rois: Node,
    batch_indices: Node,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Node:
    unshifted = functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel", mode=mode)
    binned = functools.partial(unshifted, output_height=output_height, output_width=output_width)
    return binned(x, rois, batch_indices, sampling_ratio=sampling_ratio, spatial_scale=spatial_scale)


@operator("MaxRoiPool")
def max_roi_pool(x: Node, rois: Node, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Node:
    """A region is (picture, left, top, right, bottom), edges included. The largest bin's size is read back."""
    if x.ndim != 4 or rois.shape[1:] != (5,) or len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise InputError(f"cannot take regions of shape {rois.shape} in {x.shape} as {tuple(pooled_shape)}.")
    if rois.size == 0:
        return ir.full((0, x.shape[1], *pooled_shape), 0, x.dtype)
    scaled = widened(rois)[:, 1:, None, None] * spatial_scale
    corners = ir.cast(scaled + ir.where(scaled < 0, -0.5, 0.5), INT32)
    bounds = []
    for size, count, side in zip(x.shape[2:], pooled_shape, (1, 0)):
        span = ir.maximum(corners[:, side + 2] - corners[:, side] + 1, 1)
        edges = ir.iota(count + 1, INT32)[:, None] * _exact_ratio(span, count, 4 * int(size))
        rounded = ir.elementwise("floor", edges[:, :-1]), ir.elementwise("ceil", edges[:, 1:])
        bounds.append([ir.clip(ir.cast(edge, INT32) + corners[:, side], 0, size) for edge in rounded])
    extents = [end - first for first, end in bounds]
    rows, columns = (
        ir.maximum(ir.minimum(first + ir.iota(room, INT32), end - 1), 0)
        for (first, end), room in zip(bounds, _most(extents))
    )
    largest = ir.reduce("max", _in_regions(x, ir.cast(rois[:, 0], INT32), rows, columns), (3, 4))
    return ir.moveaxis(ir.where((extents[0][:, :, None] > 0) & (extents[1][:, None] > 0), largest, 0), -1, 1)


def _exact_ratio(whole: Node, divisor: int, limit: int) -> Node:
    """whole / divisor, rounded as a CPU does up to `limit`, since the last bit decides where some bins end."""
    table = ir.constant(np.arange(limit + 1) / divisor, FLOAT32)
    looked_up = ir.take(table, ir.minimum(whole, limit), trusted=True)
    return ir.where(whole <= limit, looked_up, ir.cast(whole, FLOAT32) / divisor)
