"""Convolutions, pooling and resizing. Pictures are channels-last, as they are in the graph."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

from anygpu.errors import InputError, ModelError
from anygpu.frontends.tflite.operators.operands import Activation, activated, biased
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, same
from anygpu.graph.ir import Window

Padding = Literal["SAME", "VALID"]


def _pads(window: Window, sizes: Sequence[Dim], padding: Padding) -> list[tuple[Dim, Dim]]:
    return window.same_pads(sizes) if padding == "SAME" else [(0, 0)] * len(sizes)


def _convolved(x: Node, w: Node, strides: Sequence[int], dilations: Sequence[int], padding: Padding) -> Node:
    window = Window([int(size) for size in w.shape[:-2]], strides, dilations)
    groups = ir.groups_of(x, w)
    return ir.conv(x, w, strides, _pads(window, x.shape[1:-1], padding), dilations, groups)


def _spread(
    x: Node, w: Node, sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int], padding: Padding
) -> Node:
    """The transpose of the convolution that would take a picture of `sizes` to x."""
    window = Window([int(size) for size in w.shape[:-2]], strides, dilations)
    if not x.ndim - 2 == len(sizes) == len(strides):
        raise InputError(f"a picture of size {tuple(sizes)} cannot be made from shape {x.shape}.")
    crops = []
    for have, want, stride, span, (before, _) in zip(
        x.shape[1:-1], sizes, strides, window.spans, _pads(window, sizes, padding), strict=True
    ):
        crops.append((before, (have - 1) * stride + span - before - want))
    return ir.conv_transpose(x, w, strides, crops, dilations)


@operator("CONV_2D")
def conv_2d(
    x: Node,
    w: Node,
    bias: Node | None,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    activation: Activation,
) -> Node:
    w = ir.transpose(w, (1, 2, 3, 0))
    y = _convolved(x, w, (stride_h, stride_w), (dilation_h_factor, dilation_w_factor), padding)
    return activated(biased(y, bias), activation)


@operator("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    x: Node,
    w: Node,
    bias: Node | None,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    depth_multiplier: int,
    activation: Activation,
) -> Node:
    """As in LiteRT, the shapes decide the depth multiplier: some converters write 0."""
    if w.ndim != 4:
        raise InputError(f"the filter needs four axes, but has shape {w.shape}.")
    w = ir.reshape(w, (w.shape[1], w.shape[2], 1, w.shape[3]))
    y = _convolved(x, w, (stride_h, stride_w), (dilation_h_factor, dilation_w_factor), padding)
    return activated(biased(y, bias), activation)


@operator("CONV_3D")
def conv_3d(
    x: Node,
    w: Node,
    bias: Node | None,
    *,
    padding: Padding,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    activation: Activation,
) -> Node:
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    return activated(biased(_convolved(x, w, (stride_d, stride_h, stride_w), dilations, padding), bias), activation)


@operator("TRANSPOSE_CONV")
def transpose_conv(
    shape: Node,
    w: Node,
    x: Node,
    bias: Node | None,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    activation: Activation,
) -> Node:
    y = _spread(x, ir.transpose(w, (1, 2, 3, 0)), ir.sizes_of(shape)[1:-1], (stride_h, stride_w), (1, 1), padding)
    return activated(biased(y, bias), activation)


@operator("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    shape: Node,
    w: Node,
    x: Node,
    bias: Node | None,
    *,
    padding: Padding,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    activation: Activation,
) -> Node:
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    y = _spread(x, ir.moveaxis(w, -1, -2), ir.sizes_of(shape)[1:-1], strides, dilations, padding)
    return activated(biased(y, bias), activation)


def _transpose_conv_params(data: bytes) -> dict[str, Any]:
    """MediaPipe stores the start of LiteRT's C struct, whose numbers for padding are not the schema's."""
    if len(data) < 12:
        raise ModelError(f"its options have {len(data)} bytes, and need 12.")
    padding, stride_w, stride_h = struct.unpack_from("<3i", data)
    return {"padding": {1: "SAME", 2: "VALID"}.get(padding, padding), "stride_w": stride_w, "stride_h": stride_h}


@operator("Convolution2DTransposeBias", custom=_transpose_conv_params)
def transpose_conv_with_bias(x: Node, w: Node, bias: Node, *, padding: Padding, stride_h: int, stride_w: int) -> Node:
    strides = (stride_h, stride_w)
    sizes = [
        size * stride if padding == "SAME" else (size - 1) * stride + taps
        for size, stride, taps in zip(x.shape[1:3], strides, w.shape[1:3])
    ]
    return biased(_spread(x, ir.transpose(w, (1, 2, 3, 0)), sizes, strides, (1, 1), padding), bias)


def _register_pool(name: str, pool: Callable[[Node, Window, Sequence[tuple[Dim, Dim]]], Node]) -> None:
    @operator(name)
    def pool_2d(
        x: Node,
        *,
        padding: Padding,
        stride_h: int,
        stride_w: int,
        filter_height: int,
        filter_width: int,
        activation: Activation,
    ) -> Node:
        window = Window((filter_height, filter_width), (stride_h, stride_w), (1, 1))
        return activated(pool(x, window, _pads(window, x.shape[1:-1], padding)), activation)


def _average_pool(x: Node, window: Window, pads: Sequence[tuple[Dim, Dim]]) -> Node:
    # A global average has a faster kernel as a reduction.
    covers_all = all(same(size, taps) for size, taps in zip(x.shape[1:-1], window.taps))
    if covers_all and all(same(before + after, 0) for before, after in pads):
        return ir.reduce("mean", x, (1, 2), keepdims=True)
    return ir.average_pool(x, window, pads)


_register_pool("MAX_POOL_2D", lambda x, window, pads: ir.pool("max", x, window, pads))
_register_pool("AVERAGE_POOL_2D", _average_pool)
_register_pool("L2_POOL_2D", lambda x, window, pads: ir.elementwise("sqrt", _average_pool(x * x, window, pads)))


@operator("RESIZE_BILINEAR")
def resize_bilinear(x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Node:
    return ir.resize_image(x, ir.sizes_of(size), "bilinear", align_corners, half_pixel_centers)


@operator("RESIZE_NEAREST_NEIGHBOR", raw=True)
def resize_nearest(x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Node:
    return ir.resize_image(x, ir.sizes_of(size), "nearest", align_corners, half_pixel_centers)
