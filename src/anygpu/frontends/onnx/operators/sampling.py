"""Operators that read pictures at positions which other tensors hold.

Each works out tables of positions and weights, with an axis for the taps. One reduction then gathers and sums.
"""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends import grids
from anygpu.frontends.grids import Mode, Padding, Taps, floating, interpolated, taps_at, weighted
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.operators.windows import biased, explicit_pads, filter_taps, window_of
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import Dim, product


@operator("GridSample", since=16)
def grid_sample(
    x: Node, grid: Node, *, align_corners: bool = False, mode: Mode = "linear", padding_mode: Padding = "zeros"
) -> Node:
    at_least_rank(x, 3)
    return grids.grid_sample(x, grid, mode, padding_mode, align_corners)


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
        axes.append(taps_at(by_point(shifts[:, :, axis] + regular), sizes[axis], "linear", "zeros"))
    if mask is not None:
        axes[0] = axes[0]._replace(weights=axes[0].weights * by_point(mask)[..., None])
    parts = ir.reshape(widened(x), (pictures, channels // offset_group, *sizes))
    seen = interpolated(ir.moveaxis(parts, 1, -1), axes)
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
        positions, weights = taps_at(ir.clip(at, 0, size - 1), size, "linear", "border")
        weights = ir.where(counted[..., None], weights / divisor[..., None] if mode == "avg" else weights, 0)
        axes.append(Taps(*(ir.reshape(table, (rois.shape[0], count, 2 * room)) for table in (positions, weights))))
    values = _in_regions(floating(x), batch_indices, axes[0].positions, axes[1].positions)
    terms = weighted(values, _down(ir.stored(axes[0].weights)) * _across(ir.stored(axes[1].weights)))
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
