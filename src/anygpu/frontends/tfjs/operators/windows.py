"""Convolutions and pooling."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

from anygpu.errors import InputError, UnsupportedError
from anygpu.frontends.tfjs.operators.linear import Fused, fuse
from anygpu.frontends.tfjs.operators.operands import Layout, as_float, channels_last, in_layout
from anygpu.frontends.tfjs.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_operations
from anygpu.graph.dtypes import INT32, lowest
from anygpu.graph.expr import Dim, Shape
from anygpu.graph.ir import Window

Padding = Literal["SAME", "VALID", "EXPLICIT"]
Pads = list[tuple[Dim, Dim]]


def _spatial(values: Sequence[int], layout: str, rank: int) -> Sequence[int]:
    """An attribute lists every axis of the data. Left out, it is all ones."""
    if not values:
        return (1,) * (rank - 2)
    return values[2:] if layout.startswith("NC") else values[1:-1]


def _pads(window: Window, sizes: Shape, padding: Padding, explicit: Sequence[int] = (), layout: str = "NHWC") -> Pads:
    if padding == "EXPLICIT":
        pairs: Pads = list(zip(explicit[::2], explicit[1::2]))
        return pairs[2:] if layout.startswith("NC") else pairs[1:-1]
    return window.same_pads(sizes) if padding == "SAME" else [(0, 0)] * len(sizes)


def _filter_window(w: Node, strides: Sequence[int], dilations: Sequence[int], layout: str) -> Window:
    if w.ndim < 3 or w.size == 0:
        raise InputError(f"a filter cannot have shape {w.shape}.")
    taps = [int(size) for size in w.shape[:-2]]
    return Window(taps, _spatial(strides, layout, w.ndim), _spatial(dilations, layout, w.ndim))


@operator("Conv2D", "Conv3D", "_FusedConv2D")
def conv(
    x: Node,
    w: Node,
    *operands: Node,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    data_format: Layout = "NHWC",
    filter_format: Literal["HWIO"] = "HWIO",
    fused_ops: Fused = (),
    leakyrelu_alpha: float = 0.2,
    epsilon: float = 0,
) -> Node:
    x, window = channels_last(x, data_format), _filter_window(w, strides, dilations, data_format)
    pads = _pads(window, x.shape[1:-1], padding, explicit_paddings, data_format)
    y = ir.conv(x, w, window.strides, pads, window.dilations, ir.groups_of(x, w))
    return fuse(in_layout(y, data_format), fused_ops, operands, leakyrelu_alpha, data_format)


@operator("Conv1D")
def conv1d(x: Node, w: Node, *, stride: int, padding: Padding, dilation: int = 1, data_format: Layout = "NWC") -> Node:
    y = conv(channels_last(x, data_format), w, strides=(1, stride, 1), padding=padding, dilations=(1, dilation, 1))
    return in_layout(y, data_format)


@operator("DepthwiseConv2d", "DepthwiseConv2dNative", "FusedDepthwiseConv2dNative")
def depthwise_conv(
    x: Node,
    w: Node,
    *operands: Node,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    data_format: Layout = "NHWC",
    fused_ops: Fused = (),
    leakyrelu_alpha: float = 0.2,
    epsilon: float = 0,
) -> Node:
    x, window = channels_last(x, data_format), _filter_window(w, strides, dilations, data_format)
    pads = _pads(window, x.shape[1:-1], padding, explicit_paddings, data_format)
    y = ir.conv(x, ir.reshape(w, (*window.taps, 1, -1)), window.strides, pads, window.dilations, int(w.shape[-2]))
    return fuse(in_layout(y, data_format), fused_ops, operands, leakyrelu_alpha, data_format)


@operator("Conv2DBackpropInput")
def conv_transpose(
    shape: Node,
    w: Node,
    x: Node,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    data_format: Layout = "NHWC",
) -> Node:
    """The gradient of the convolution that would take a picture of `shape` to x."""
    x, window = channels_last(x, data_format), _filter_window(w, strides, dilations, data_format)
    sizes = tuple(ir.sizes_of(shape))
    if len(sizes) != len(window.taps):
        sizes = sizes[2:] if data_format.startswith("NC") else sizes[1:-1]
    pads = _pads(window, sizes, padding, explicit_paddings, data_format)
    if window.positions(sizes, pads) != x.shape[1:-1]:
        raise InputError(f"a picture of size {sizes} does not convolve to the data's size {x.shape[1:-1]}.")
    crops = [
        (before, (count - 1) * stride + span - before - size)
        for count, stride, span, (before, _), size in zip(x.shape[1:-1], window.strides, window.spans, pads, sizes)
    ]
    return in_layout(ir.conv_transpose(x, ir.moveaxis(w, -1, -2), window.strides, crops, window.dilations), data_format)


def _pool_window(ksize: Sequence[int], strides: Sequence[int], layout: str) -> Window:
    taps, steps = (_spatial(values, layout, len(ksize)) for values in (ksize, strides))
    if math.prod(taps) != math.prod(ksize) or math.prod(steps) != math.prod(strides):
        raise UnsupportedError("pooling across the batch or the channels is unsupported.")
    return Window(taps, steps, (1,) * len(taps))


@operator("MaxPool", "MaxPool3D")
def max_pool(
    x: Node,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    explicit_paddings: Sequence[int] = (),
    data_format: Layout = "NHWC",
) -> Node:
    x, window = channels_last(x, data_format), _pool_window(ksize, strides, data_format)
    pads = _pads(window, x.shape[1:-1], padding, explicit_paddings, data_format)
    return in_layout(ir.pool("max", x, window, pads), data_format)


@operator("AvgPool", "AvgPool3D")
def average_pool(
    x: Node, *, ksize: Sequence[int], strides: Sequence[int], padding: Padding, data_format: Layout = "NHWC"
) -> Node:
    x, window = channels_last(x, data_format), _pool_window(ksize, strides, data_format)
    return in_layout(ir.average_pool(as_float(x), window, _pads(window, x.shape[1:-1], padding)), data_format)


def _shifted(x: Node, window: Window, pads: Pads, fill: float) -> Iterator[tuple[tuple[int, ...], Node]]:
    """For each tap in reading order, the cells that it meets."""
    counts = window.positions(x.shape[1:-1], pads)
    require_operations(4 * math.prod(window.taps))
    padded = ir.pad(x, [(0, 0), *pads, (0, 0)], fill=fill)
    for tap in itertools.product(*map(range, window.taps)):
        cuts = [
            slice(index * dilation, index * dilation + (count - 1) * stride + 1, stride)
            for index, dilation, count, stride in zip(tap, window.dilations, counts, window.strides)
        ]
        yield tap, padded[(slice(None), *cuts)]


@operator("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Node, *, ksize: Sequence[int], strides: Sequence[int], padding: Padding, include_batch_in_index: bool = False
) -> list[Node]:
    window = _pool_window(ksize, strides, "NHWC")
    pads = _pads(window, x.shape[1:-1], padding)
    best = ir.pool("max", x, window, pads)
    numbered = x if include_batch_in_index else x[:1]
    positions = ir.reshape(ir.iota(numbered.size, INT32), numbered.shape)
    found = ir.full(best.shape, -1, INT32)
    taps = zip(_shifted(x, window, pads, lowest(x.dtype)), _shifted(positions, window, pads, -1))
    for (_, cells), (_, places) in reversed(list(taps)):
        found = ir.where(ir.equal(cells, best) & (places >= 0), places, found)
    return [best, found]


@operator("Dilation2D")
def dilate(x: Node, w: Node, *, strides: Sequence[int], rates: Sequence[int], padding: Padding) -> Node:
    window = Window([int(size) for size in w.shape[:-1]], strides[1:-1], rates[1:-1])
    taps = _shifted(as_float(x), window, _pads(window, x.shape[1:-1], padding), -math.inf)
    return functools.reduce(ir.maximum, (cells + w[tap] for tap, cells in taps))
