"""Convolutions and pools. ONNX puts channels first, so each is wrapped in transposes, which a pass cancels."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from anygpu.errors import InputError
from anygpu.frontends.channels_first import folded_blocks, max_cells, transposed_filter
from anygpu.frontends.common import integers
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, maximum, product
from anygpu.graph.ir import Window

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Pads: TypeAlias = list[tuple[Dim, Dim]]


def _channels_last(x: Node) -> Node:
    return ir.moveaxis(x, 1, -1)


def _channels_first(x: Node) -> Node:
    return ir.moveaxis(x, -1, 1)


def window_of(x: Node, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Window:
    if x.ndim != len(taps) + 2:
        raise InputError(f"a filter of size {tuple(taps)} needs an input of rank {len(taps) + 2}, not shape {x.shape}.")
    return Window(taps, strides or (1,) * len(taps), dilations or (1,) * len(taps))


def filter_taps(w: Node, kernel_shape: Sequence[int]) -> tuple[int, ...]:
    taps = tuple(map(int, w.shape[2:]))
    if kernel_shape and tuple(kernel_shape) != taps:
        raise InputError(f"kernel_shape is {tuple(kernel_shape)}, but the filter has shape {w.shape}.")
    return taps


def _pads(x: Node, window: Window, auto_pad: AutoPad, pads: Sequence[int]) -> Pads:
    if auto_pad.startswith("SAME"):
        return window.same_pads(x.shape[2:], extra_first=auto_pad == "SAME_LOWER")
    return explicit_pads(len(window.taps), () if auto_pad == "VALID" else pads)


def explicit_pads(rank: int, pads: Sequence[int]) -> Pads:
    if not pads:
        return [(0, 0)] * rank
    if len(pads) != 2 * rank or min(pads) < 0:
        raise InputError(f"pads {tuple(pads)} must be {2 * rank} numbers, none of them negative.")
    return list(zip(pads[:rank], pads[rank:]))


def biased(y: Node, bias: Node | None) -> Node:
    if bias is not None and bias.shape != y.shape[-1:]:
        raise InputError(f"the bias has shape {bias.shape}, but the filter gives {y.shape[-1]} channels.")
    return _channels_first(y if bias is None else y + bias)


@operator("Conv")
def conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = window_of(x, filter_taps(w, kernel_shape), strides, dilations)
    w = ir.transpose(w, (*range(2, w.ndim), 1, 0))
    widths = _pads(x, window, auto_pad, pads)
    return biased(ir.conv(_channels_last(x), w, window.strides, widths, window.dilations, group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = window_of(x, filter_taps(w, kernel_shape), strides, dilations)
    rank = len(window.taps)
    extras = output_padding or (0,) * rank
    if len(extras) != rank or len(output_shape) not in (0, rank, rank + 2):
        raise InputError(f"output_padding and output_shape need one entry for each of {rank} spatial axes.")
    if output_shape or auto_pad.startswith("SAME"):
        enlarged = [size * stride for size, stride in zip(x.shape[2:], window.strides)]
        targets = output_shape[-rank:] or enlarged
        crops: Pads = []
        for size, stride, span, extra, target in zip(x.shape[2:], window.strides, window.spans, extras, targets):
            surplus = (size - 1) * stride + span - target
            total = maximum(surplus + extra, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            crops.append((before, surplus - before))
    else:
        crops = [(before, after - extra) for (before, after), extra in zip(_pads(x, window, auto_pad, pads), extras)]
    w = transposed_filter(w, group)
    return biased(ir.conv_transpose(_channels_last(x), w, window.strides, crops, window.dilations, group), bias)


@operator("MaxPool")
def max_pool(
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: Literal[0, 1] = 0,
    strides: Sequence[int] = (),
    output_count: int,
) -> list[Node]:
    window = window_of(x, kernel_shape, strides, dilations)
    widths = _pads(x, window, auto_pad, pads)
    y = _channels_first(ir.pool("max", _channels_last(x), window, widths, ceil_mode))
    if output_count == 1:
        return [y]
    planes = ir.reshape(ir.iota(x.shape[0] * x.shape[1]), x.shape[:2] + (1,) * (x.ndim - 2))
    return [y, planes * product(x.shape[2:]) + max_cells(x, y, window, widths, storage_order == 1)]


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = window_of(x, kernel_shape, strides, ())
    geometry = zip(x.shape[2:], window.strides, window.taps, explicit_pads(len(window.taps), pads))
    sizes = [(size - 1) * stride + taps - before - after for size, stride, taps, (before, after) in geometry]
    shape = [*x.shape[:2], *sizes] if output_shape is None else ir.sizes_of(output_shape)
    if indices.shape != x.shape or len(shape) != x.ndim or any(size < 0 for size in shape):
        raise InputError(f"values {x.shape} and indices {indices.shape} cannot be spread over shape {tuple(shape)}.")
    blank, flat = ir.full((product(shape),), 0, x.dtype), (x.size,)
    return ir.reshape(ir.put_along_axis(blank, ir.reshape(indices, flat), ir.reshape(x, flat), 0), shape)


@operator("Col2Im", since=18)
def col2im(
    x: Node,
    image_shape: Node,
    block_shape: Node,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    sizes, taps = ir.sizes_of(image_shape), integers(block_shape)
    rank = len(taps)
    window, widths = Window(taps, strides or (1,) * rank, dilations or (1,) * rank), explicit_pads(rank, pads)
    return folded_blocks(x, sizes, window, widths)


@operator("AveragePool")
def average_pool(
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = window_of(x, kernel_shape, strides, dilations)
    widths = _pads(x, window, auto_pad, pads)
    mean = ir.average_pool(widened(_channels_last(x)), window, widths, ceil_mode, count_include_pad)
    return _channels_first(ir.cast(mean, x.dtype))


@operator("LpPool", since=2)
def lp_pool(
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = window_of(x, kernel_shape, strides, dilations)
    powers = ir.elementwise("abs", widened(_channels_last(x))) ** p
    total = ir.pool("sum", powers, window, _pads(x, window, auto_pad, pads), ceil_mode)
    return _channels_first(ir.cast(_root(total, p), x.dtype))


def _root(x: Node, p: int) -> Node:
    if p == 0:
        raise InputError("p is 0.")
    return x ** (1 / p)


def _over_picture(kind: str, x: Node) -> Node:
    at_least_rank(x, 2)
    return ir.reduce(kind, x, range(2, x.ndim), keepdims=True)


@operator("GlobalAveragePool")
def global_average_pool(x: Node) -> Node:
    return _over_picture("mean", x)


@operator("GlobalMaxPool")
def global_max_pool(x: Node) -> Node:
    return _over_picture("max", x)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Node, *, p: int = 2) -> Node:
    return ir.cast(_root(_over_picture("sum", ir.elementwise("abs", widened(x)) ** p), p), x.dtype)
