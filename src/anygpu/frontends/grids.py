"""Reads pictures at positions which another tensor holds, as ONNX and PyTorch both do."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import Dim, product
from anygpu.graph.primitives.elementwise import for_sums

Mode: TypeAlias = Literal["linear", "bilinear", "nearest", "cubic", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

# Coordinates are held to what an index can be.
_FARTHEST = 2.0**30
_CUBIC = -0.75


class Taps(NamedTuple):
    """Positions inside an axis, and their weights."""

    positions: Node
    weights: Node


def floating(x: Node) -> Node:
    return for_sums(x) if x.dtype.kind == "f" else ir.cast(x, FLOAT32)


def taps_at(coordinates: Node, size: Dim, mode: Mode, padding: Padding, mirror: str = "reflect") -> Taps:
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
    return Taps(ir.clip(positions, 0, size - 1), weights)


def weighted(values: Node, weights: Node) -> Node:
    """What lies outside counts for nothing, even if the cell that stands in for it is infinite."""
    return ir.where(ir.equal(weights, 0), ir.constant(0, values.dtype), values * ir.cast(weights, values.dtype))


def interpolated(x: Node, axes: Sequence[Taps]) -> Node:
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
    return ir.reduce("sum", weighted(values, weights[..., None]), 2)


def grid_sample(x: Node, grid: Node, mode: Mode, padding_mode: Padding, align_corners: bool) -> Node:
    """x has its channels first. The grid's coordinates run from -1 to 1, and name the last axis first."""
    sizes, targets = x.shape[2:], grid.shape[1:-1]
    if grid.shape != (x.shape[0], *targets, len(sizes)) or len(targets) != len(sizes):
        raise InputError(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}.")
    points, axes = ir.reshape(for_sums(grid), (x.shape[0], product(targets), len(sizes))), []
    for axis, size in enumerate(sizes):
        shifted = points[..., -1 - axis] + 1
        at = shifted * 0.5 * (size - 1) if align_corners else (shifted * size - 1) * 0.5
        axes.append(taps_at(at, size, mode, padding_mode, "reflect" if align_corners else "symmetric"))
    result = interpolated(ir.moveaxis(x if mode == "nearest" else floating(x), 1, -1), axes)
    return ir.moveaxis(ir.reshape(ir.cast(result, x.dtype), (x.shape[0], *targets, x.shape[1])), -1, 1)
