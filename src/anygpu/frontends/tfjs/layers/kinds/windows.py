"""Convolutions and pooling."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from anygpu.frontends.tfjs.layers.kinds.activations import linear
from anygpu.frontends.tfjs.layers.kinds.core import biased
from anygpu.frontends.tfjs.layers.registry import (
    Activation,
    Layout,
    Sizes,
    Weight,
    Writer,
    for_each_axis,
    in_each_rank,
    require_rank,
    require_shape,
)
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, FLOAT32
from anygpu.graph.expr import Dim

Padding: TypeAlias = Literal["valid", "same"]


def channels_last(x: Node, rank: int, layout: Layout) -> Node:
    require_rank(x, rank + 2)
    return ir.moveaxis(x, 1, -1) if layout == "channels_first" else x


def in_layout(x: Node, layout: Layout) -> Node:
    return ir.moveaxis(x, -1, 1) if layout == "channels_first" else x


def window_of(rank: int, taps: Sizes, strides: Sizes = 1, dilations: Sizes = 1) -> ir.Window:
    return ir.Window(*(for_each_axis(sizes, rank) for sizes in (taps, strides, dilations)))


def _pads(x: Node, window: ir.Window, padding: str) -> list[tuple[Dim, Dim]]:
    if padding == "same":
        return window.same_pads(x.shape[1:-1])
    return [(span - 1 if padding == "causal" else 0, 0) for span in window.spans]


def convolved(x: Node, kernel: Node, window: ir.Window, padding: str, filters: int, groups: int = 1) -> Node:
    require_shape("kernel", kernel, *window.taps, x.shape[-1] // max(groups, 1), filters)
    return ir.conv(x, kernel, window.strides, _pads(x, window, padding), window.dilations, groups)


def _by_channel(x: Node, kernel: Node, window: ir.Window, padding: str, multiplier: int | None) -> Node:
    """TensorFlow.js does not save a separable convolution's multiplier."""
    channels, multiplier = int(x.shape[-1]), multiplier or int(kernel.shape[-1])
    require_shape("depthwise kernel", kernel, *window.taps, channels, multiplier)
    return convolved(x, ir.reshape(kernel, (*window.taps, 1, -1)), window, padding, channels * multiplier, channels)


@in_each_rank("Conv{}D")
def conv(
    x: Node,
    *,
    kernel: Weight,
    bias: Weight | None = None,
    rank: int,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Literal["valid", "same", "causal"] = "valid",
    data_format: Layout = "channels_last",
    dilation_rate: Sizes = 1,
    groups: int = 1,
    activation: Activation = linear,
) -> Node:
    window = window_of(rank, kernel_size, strides, dilation_rate)
    y = convolved(channels_last(x, rank, data_format), kernel, window, padding, filters, groups)
    return activation(in_layout(biased(y, bias), data_format))


@in_each_rank("DepthwiseConv{}D", ranks=(1, 2))
def depthwise_conv(
    x: Node,
    *,
    depthwise_kernel: Weight,
    bias: Weight | None = None,
    rank: int,
    writer: Writer,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Padding = "valid",
    data_format: Layout = "channels_last",
    dilation_rate: Sizes = 1,
    depth_multiplier: int | None = None,
    groups: Literal[1] = 1,
    activation: Activation = linear,
) -> Node:
    # TensorFlow.js saves the dilation, but trains and runs without it.
    window = window_of(rank, kernel_size, strides, 1 if writer.is_tfjs else dilation_rate)
    y = _by_channel(channels_last(x, rank, data_format), depthwise_kernel, window, padding, depth_multiplier)
    return activation(in_layout(biased(y, bias), data_format))


@in_each_rank("SeparableConv{}D", ranks=(1, 2))
def separable_conv(
    x: Node,
    *,
    depthwise_kernel: Weight,
    pointwise_kernel: Weight,
    bias: Weight | None = None,
    rank: int,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Literal["valid", "same", "causal"] = "valid",
    data_format: Layout = "channels_last",
    dilation_rate: Sizes = 1,
    depth_multiplier: int | None = None,
    groups: Literal[1] = 1,
    activation: Activation = linear,
) -> Node:
    window = window_of(rank, kernel_size, strides, dilation_rate)
    y = _by_channel(channels_last(x, rank, data_format), depthwise_kernel, window, padding, depth_multiplier)
    y = convolved(y, pointwise_kernel, window_of(rank, 1), "valid", filters)
    return activation(in_layout(biased(y, bias), data_format))


@in_each_rank("Conv{}DTranspose")
def conv_transpose(
    x: Node,
    *,
    kernel: Weight,
    bias: Weight | None = None,
    rank: int,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Padding = "valid",
    output_padding: Sizes | None = None,
    data_format: Layout = "channels_last",
    dilation_rate: Sizes = 1,
    groups: Literal[1] = 1,
    activation: Activation = linear,
) -> Node:
    x, window = channels_last(x, rank, data_format), window_of(rank, kernel_size, strides, dilation_rate)
    require_shape("kernel", kernel, *window.taps, filters, x.shape[-1])
    extras: Sequence[int | None] = (None,) * rank if output_padding is None else for_each_axis(output_padding, rank)
    crops = []
    for span, stride, extra in zip(window.spans, window.strides, extras):
        if padding == "valid":
            total = min(span - stride, 0) if extra is None else -extra
        else:
            total = span - stride if extra is None else span - span % 2 - extra
        crops.append((max(total, 0) // 2, total - max(total, 0) // 2))
    y = ir.conv_transpose(x, ir.moveaxis(kernel, -1, -2), window.strides, crops, window.dilations)
    return activation(in_layout(biased(y, bias), data_format))


@in_each_rank("MaxPooling{}D")
def max_pooling(
    x: Node,
    *,
    rank: int,
    pool_size: Sizes = 2,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: Layout = "channels_last",
) -> Node:
    x, window = channels_last(x, rank, data_format), window_of(rank, pool_size, strides or pool_size)
    return in_layout(ir.pool("max", x, window, _pads(x, window, padding)), data_format)


@in_each_rank("AveragePooling{}D")
def average_pooling(
    x: Node,
    *,
    rank: int,
    pool_size: Sizes = 2,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: Layout = "channels_last",
) -> Node:
    x, window = channels_last(x, rank, data_format), window_of(rank, pool_size, strides or pool_size)
    return in_layout(ir.average_pool(x, window, _pads(x, window, padding)), data_format)


@in_each_rank("GlobalMaxPooling{}D")
def global_max_pooling(x: Node, *, rank: int, data_format: Layout = "channels_last", keepdims: bool = False) -> Node:
    return in_layout(ir.reduce("max", channels_last(x, rank, data_format), range(1, rank + 1), keepdims), data_format)


@in_each_rank("GlobalAveragePooling{}D")
def global_average_pooling(
    x: Node,
    *,
    mask: Node | None = None,
    rank: int,
    writer: Writer,
    data_format: Layout = "channels_last",
    keepdims: bool = False,
) -> Node:
    """Keras leaves the masked steps of a sequence out."""
    x = channels_last(x, rank, data_format)
    if mask is None or rank > 1 or writer.is_tfjs:
        return in_layout(ir.reduce("mean", x, range(1, rank + 1), keepdims), data_format)
    counts = ir.cast(mask, BOOL)[..., None]
    total, count = (ir.reduce("sum", y, 1, keepdims) for y in (ir.where(counts, x, 0), ir.cast(counts, FLOAT32)))
    return in_layout(total / count, data_format)
