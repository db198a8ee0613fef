"""Operators that read pictures at positions which other tensors hold.

Each works out tables of positions and weights, with an axis for the taps. One reduction then gathers and sums.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32
from anygpu.errors import InputError
from anygpu.expr import Dim, product
from anygpu.formats.onnx.operators.operands import at_least_rank, widened
from anygpu.formats.onnx.operators.windows import biased, explicit_pads, filter_taps, window_of
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor

Mode: TypeAlias = Literal["linear", "bilinear", "nearest", "cubic", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

# Coordinates are held to what an index can be.
_FARTHEST = 2.0**30
_CUBIC = -0.75


class _Taps(NamedTuple):
    """Positions inside an axis, and their weights."""

    positions: Tensor
    weights: Tensor


def _floating(x: Tensor) -> Tensor:
    return widened(x) if x.dtype.kind == "f" else ops.cast(x, FLOAT32)


def _taps(coordinates: Tensor, size: Dim, mode: Mode, padding: Padding, mirror: str = "reflect") -> _Taps:
    """The taps are on a new last axis. `mirror` is the mode of `pad` that a reflection follows."""
    at = ops.clip(coordinates, -_FARTHEST, _FARTHEST)[..., None]
    if mode == "nearest":
        cells, weights = ops.elementwise("round", at), ops.full(at.shape, 1, at.dtype)
    else:
        reach = 2 if mode.endswith("cubic") else 1
        below, offsets = ops.elementwise("floor", at), ops.cast(ops.iota(2 * reach), at.dtype) - (reach - 1)
        cells, gap = below + offsets, ops.elementwise("abs", at - below - offsets)
        near, far = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap**2 + 1, _CUBIC * (gap - 1) * (gap - 2) ** 2
        weights = 1 - gap if reach == 1 else ops.where(gap <= 1, near, far)
    positions = ops.cast(cells, INT32)
    if padding == "zeros":
        weights = ops.where((positions >= 0) & (positions < size), weights, 0)
    elif padding == "reflection":
        repeat = int(mirror == "symmetric")
        period = ops.maximum(ops.sizes(2 * (size - 1 + repeat), INT32), 1)
        positions = ops.minimum(positions % period, period - repeat - positions % period)
    return _Taps(ops.clip(positions, 0, size - 1), weights)


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """What lies outside counts for nothing, even if the cell that stands in for it is infinite."""
    return ops.where(ops.equal(weights, 0), ops.constant(0, values.dtype), values * ops.cast(weights, values.dtype))


def _interpolated(x: Tensor, axes: Sequence[_Taps]) -> Tensor:
    """From x of (batch, *sizes, channels), and each axis' (batch, points, taps), to (batch, points, channels)."""
    batch, points, _ = axes[0].positions.shape
    cells, weights = axes[0]
    for size, taps in zip(x.shape[2:], axes[1:]):
        joined = (batch, points, cells.shape[-1] * taps.positions.shape[-1])
        cells = ops.reshape(cells[..., None] * size + taps.positions[:, :, None], joined)
        weights = ops.reshape(weights[..., None] * taps.weights[:, :, None], joined)
    flat = ops.reshape(x, (batch, product(x.shape[1:-1]), x.shape[-1]))
    # The tables are stored, so that they are not worked out again for each channel.
    cells, weights = ops.stored(cells), ops.stored(weights)
    values = ops.gather(flat, [cells[..., None]], (0, None, 3), (*cells.shape, x.shape[-1]), trusted=True)
    return ops.reduce("sum", _weighted(values, weights[..., None]), 2)


@operator("GridSample", since=16)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: bool = False, mode: Mode = "linear", padding_mode: Padding = "zeros"
) -> Tensor:
    at_least_rank(x, 3)
    sizes, targets = x.shape[2:], grid.shape[1:-1]
    if grid.shape != (x.shape[0], *targets, len(sizes)) or len(targets) != len(sizes):
        raise InputError(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}.")
    points, axes = ops.reshape(widened(grid), (x.shape[0], product(targets), len(sizes))), []
    for axis, size in enumerate(sizes):
        shifted = points[..., -1 - axis] + 1
        at = shifted * 0.5 * (size - 1) if align_corners else (shifted * size - 1) * 0.5
        axes.append(_taps(at, size, mode, padding_mode, "reflect" if align_corners else "symmetric"))
    result = _interpolated(ops.moveaxis(x if mode == "nearest" else _floating(x), 1, -1), axes)
    return ops.moveaxis(ops.reshape(ops.cast(result, x.dtype), (x.shape[0], *targets, x.shape[1])), -1, 1)


@operator("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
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

    def by_point(values: Tensor) -> Tensor:
        return ops.reshape(ops.moveaxis(ops.reshape(values, (pictures, count, area)), 1, 2), (pictures, area * count))

    shifts, axes = ops.reshape(widened(offset), (pictures, count, rank, *targets)), []
    for axis, tap in enumerate(np.indices(window.taps).reshape(rank, -1, *[1] * rank)):
        starts = ops.iota(targets[axis], INT32) * window.strides[axis] - widths[axis][0]
        regular = ops.reshape(starts, (-1,) + (1,) * (rank - 1 - axis)) + (tap * window.dilations[axis]).astype(INT32)
        axes.append(_taps(by_point(shifts[:, :, axis] + regular), sizes[axis], "linear", "zeros"))
    if mask is not None:
        axes[0] = axes[0]._replace(weights=axes[0].weights * by_point(mask)[..., None])
    parts = ops.reshape(widened(x), (pictures, channels // offset_group, *sizes))
    seen = _interpolated(ops.moveaxis(parts, 1, -1), axes)
    seen = ops.moveaxis(ops.reshape(seen, (batch, offset_group, area * count, channels // offset_group)), 1, 2)
    filters = ops.transpose(ops.reshape(w, (*w.shape[:2], count)))
    result = ops.conv(ops.reshape(seen, (batch, area * count, channels)), filters, [int(count)], [(0, 0)], [1], group)
    return ops.cast(biased(ops.reshape(result, (batch, *targets, w.shape[0])), bias), x.dtype)


def _in_regions(x: Tensor, pictures: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Rows and columns are (region, bin, tap). Gives (region, bin down, bin across, tap down, tap across, channel)."""
    batch, channels, height, width = x.shape
    # Looking the pictures' numbers up makes one that is out of range an error.
    pictures = ops.take(ops.iota(batch, INT32), pictures)
    rows, columns = ops.stored(pictures[:, None, None] * height + rows), ops.stored(columns)
    stacked = ops.reshape(ops.moveaxis(x, 1, -1), (batch * height, width, channels))
    shape = (*rows.shape[:2], columns.shape[1], rows.shape[2], columns.shape[2], channels)
    return ops.gather(stacked, [_down(rows), _across(columns)], (None, None, 5), shape, trusted=True)


def _down(table: Tensor) -> Tensor:
    return table[:, :, None, :, None, None]


def _across(table: Tensor) -> Tensor:
    return table[:, None, :, None, :, None]


def _most(counts: Sequence[Tensor]) -> list[Dim]:
    """The largest of each, and at least 1, in one read-back."""
    return ops.sizes_of(ops.maximum(ops.stack([ops.reduce("max", count) for count in counts]), 1))


@operator("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """Without a `sampling_ratio`, a bin has a sample for each pixel, and the largest number of those is read back."""
    bins = (output_height, output_width)
    if x.ndim != 4 or batch_indices.ndim != 1 or rois.shape != (*batch_indices.shape, 4) or min(bins) < 1:
        raise InputError(f"cannot take regions {rois.shape} of pictures {batch_indices.shape} in {x.shape} as {bins}.")
    if rois.size == 0:
        return ops.full((0, x.shape[1], *bins), 0, x.dtype)
    centred = coordinate_transformation_mode == "half_pixel"
    corners = (widened(rois) * spatial_scale - (0.5 if centred else 0))[:, :, None, None]
    starts = [corners[:, 1], corners[:, 0]]
    spans = [ops.clip(corners[:, end] - start, None if centred else 1, None) for end, start in zip((3, 2), starts)]
    if sampling_ratio > 0:
        counts, most = [ops.constant(sampling_ratio, INT32)] * 2, list[Dim]([sampling_ratio] * 2)
    else:
        # A GPU's division is too inexact to round up by.
        nearest = [ops.elementwise("round", span / count) for span, count in zip(spans, bins)]
        counts = [
            ops.cast(ops.where(n * count < span, n + 1, n), INT32) for n, span, count in zip(nearest, spans, bins)
        ]
        most = _most(counts)
    axes = []
    for size, count, start, span, samples, room in zip(x.shape[2:], bins, starts, spans, counts, most):
        sample, divisor = ops.iota(room, INT32), ops.maximum(samples, 1)
        # Spare samples repeat the last one, which leaves a maximum as it is.
        inner = (ops.minimum(sample, divisor - 1) + 0.5) * (span / count) / divisor
        at = start + ops.iota(count, INT32)[:, None] * (span / count) + inner
        counted = (at >= -1) & (at <= size) & (sample < samples if mode == "avg" else samples > 0)
        positions, weights = _taps(ops.clip(at, 0, size - 1), size, "linear", "border")
        weights = ops.where(counted[..., None], weights / divisor[..., None] if mode == "avg" else weights, 0)
        axes.append(_Taps(*(ops.reshape(table, (rois.shape[0], count, 2 * room)) for table in (positions, weights))))
    values = _in_regions(_floating(x), batch_indices, axes[0].positions, axes[1].positions)
    terms = _weighted(values, _down(ops.stored(axes[0].weights)) * _across(ops.stored(axes[1].weights)))
    return ops.cast(ops.moveaxis(ops.reduce("sum" if mode == "avg" else "max", terms, (3, 4)), -1, 1), x.dtype)


@operator("RoiAlign", since=10)
def unshifted_roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    return roi_align(
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@operator("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    """A region is (picture, left, top, right, bottom), edges included. The largest bin's size is read back."""
    if x.ndim != 4 or rois.shape[1:] != (5,) or len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise InputError(f"cannot take regions of shape {rois.shape} in {x.shape} as {tuple(pooled_shape)}.")
    if rois.size == 0:
        return ops.full((0, x.shape[1], *pooled_shape), 0, x.dtype)
    scaled = widened(rois)[:, 1:, None, None] * spatial_scale
    corners = ops.cast(scaled + ops.where(scaled < 0, -0.5, 0.5), INT32)
    bounds = []
    for size, count, side in zip(x.shape[2:], pooled_shape, (1, 0)):
        span = ops.maximum(corners[:, side + 2] - corners[:, side] + 1, 1)
        edges = ops.iota(count + 1, INT32)[:, None] * _exact_ratio(span, count, 4 * int(size))
        rounded = ops.elementwise("floor", edges[:, :-1]), ops.elementwise("ceil", edges[:, 1:])
        bounds.append([ops.clip(ops.cast(edge, INT32) + corners[:, side], 0, size) for edge in rounded])
    extents = [end - first for first, end in bounds]
    rows, columns = (
        ops.maximum(ops.minimum(first + ops.iota(room, INT32), end - 1), 0)
        for (first, end), room in zip(bounds, _most(extents))
    )
    largest = ops.reduce("max", _in_regions(x, ops.cast(rois[:, 0], INT32), rows, columns), (3, 4))
    return ops.moveaxis(ops.where((extents[0][:, :, None] > 0) & (extents[1][:, None] > 0), largest, 0), -1, 1)


def _exact_ratio(whole: Tensor, divisor: int, limit: int) -> Tensor:
    """whole / divisor, rounded as a CPU does up to `limit`, since the last bit decides where some bins end."""
    table = ops.constant(np.arange(limit + 1) / divisor, FLOAT32)
    looked_up = ops.take(table, ops.minimum(whole, limit), trusted=True)
    return ops.where(whole <= limit, looked_up, ops.cast(whole, FLOAT32) / divisor)
