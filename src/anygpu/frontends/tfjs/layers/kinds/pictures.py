"""Padding, cropping and resizing."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from anygpu.errors import InputError
from anygpu.frontends.tfjs.layers.kinds.windows import channels_last, in_layout
from anygpu.frontends.tfjs.layers.registry import Layout, Sizes, Writer, for_each_axis, in_each_rank, layer
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import Dim, minimum

Margins: TypeAlias = int | Sequence[int | Sequence[int]]
Interpolation: TypeAlias = Literal["nearest", "bilinear"]


def _with_margins(x: Node, margins: Any, sign: int, rank: int, layout: Layout) -> Node:
    """One number stands for both ends of an axis, or for all axes. A line's pair is its two ends."""
    by_axis = [margins] * rank if isinstance(margins, int) or rank == 1 else margins
    pairs = [for_each_axis(pair, 2) for pair in by_axis]
    if any(size < 0 for pair in pairs for size in pair):
        raise InputError(f"the margins {pairs} hold a negative number.")
    widths = [(0, 0), *((sign * before, sign * after) for before, after in pairs), (0, 0)]
    return in_layout(ir.pad(channels_last(x, rank, layout), widths), layout)


@in_each_rank("ZeroPadding{}D", keeps_dtype=True)
def zero_padding(x: Node, *, rank: int, padding: Margins = 1, data_format: Layout = "channels_last") -> Node:
    return _with_margins(x, padding, 1, rank, data_format)


@in_each_rank("Cropping{}D", keeps_dtype=True)
def cropping(x: Node, *, rank: int, cropping: Margins, data_format: Layout = "channels_last") -> Node:
    return _with_margins(x, cropping, -1, rank, data_format)


@in_each_rank("UpSampling{}D")
def up_sampling(
    x: Node,
    *,
    rank: int,
    writer: Writer,
    size: Sizes = 2,
    interpolation: Interpolation = "nearest",
    data_format: Layout = "channels_last",
) -> Node:
    x, factors = channels_last(x, rank, data_format), for_each_axis(size, rank)
    if min(factors) < 1:
        raise InputError(f"the factors {factors} must be positive.")
    if rank == 2:
        sizes = [factor * before for factor, before in zip(factors, x.shape[1:])]
        return in_layout(ir.resize_image(x, sizes, interpolation, False, not writer.is_tfjs), data_format)
    for axis, factor in enumerate(factors, 1):
        x = ir.take(x, ir.iota(x.shape[axis] * factor, INT32) / factor, axis, trusted=True)
    return in_layout(x, data_format)


@layer("Resizing")
def resizing(
    x: Node,
    *,
    writer: Writer,
    height: int,
    width: int,
    interpolation: Interpolation = "bilinear",
    crop_to_aspect_ratio: bool = False,
    data_format: Layout = "channels_last",
    fill_mode: str = "constant",
    fill_value: float = 0,
) -> Node:
    """The fill is for padding to the aspect ratio, which is refused."""
    x = channels_last(x, 2, data_format)
    if writer.is_tfjs:
        # It crops nothing, and takes that setting to say whether corners are aligned.
        return ir.resize_image(x, (height, width), interpolation, not crop_to_aspect_ratio)
    if crop_to_aspect_ratio:
        rows, columns = x.shape[1:3]
        x = _centre(x, minimum(rows, columns * height // width), minimum(columns, rows * width // height))
    return in_layout(ir.resize_image(x, (height, width), interpolation, False, True), data_format)


@layer("CenterCrop")
def center_crop(x: Node, *, writer: Writer, height: int, width: int, data_format: Layout = "channels_last") -> Node:
    """A picture that is too small is resized."""
    x = channels_last(x, 2, data_format)
    rows, columns = x.shape[1:3]
    if writer.is_tfjs:
        return _center_crop_of_tfjs(x, int(rows), int(columns), height, width)
    if rows >= height and columns >= width:
        return in_layout(_centre(x, height, width), data_format)
    return in_layout(resizing(x, writer=writer, height=height, width=width, crop_to_aspect_ratio=True), data_format)


def _center_crop_of_tfjs(x: Node, rows: int, columns: int, height: int, width: int) -> Node:
    """It samples a box whose corners it counts in another way than its sampler does."""
    if rows < height or columns < width:
        return ir.resize_image(x, (height, width))
    top, left = (rows - height) // 2, max((columns - width) // 2, int(columns > width))
    box = ir.constant([top / rows, left / columns, (top + height) / rows, (left + width) / columns], FLOAT32)
    boxes = ir.broadcast_to(box, (x.shape[0], 4))
    return ir.crop_and_resize(x, boxes, ir.iota(x.shape[0], INT32), (height, width), "nearest")


def _centre(x: Node, height: Dim, width: Dim) -> Node:
    top, left = (x.shape[1] - height) // 2, (x.shape[2] - width) // 2
    return x[:, top : top + height, left : left + width]
