"""Convolutions and pooling, on channels-last data."""

from collections.abc import Sequence
from typing import Any

from anygpu.api.tensors.arguments import is_sequence, one_of, pairs, whole, wholes
from anygpu.api.tensors.core import Operand, Tensor, apply, as_tensor
from anygpu.api.tensors.maths import floating
from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.primitives.windows import Pads

__all__ = ["avg_pool", "conv1d", "conv2d", "conv2d_transpose", "max_pool"]

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


def conv1d(
    x: Operand, w: Operand, stride: Sizes = 1, padding: Padding = "valid", dilation: Sizes = 1, groups: int = 1
) -> Tensor:
    """x is (batch, width, channels), and w is (width, channels / groups, outputs)."""
    return _convolve("conv1d", 1, x, w, stride, padding, dilation, groups)


def conv2d(
    x: Operand, w: Operand, stride: Sizes = 1, padding: Padding = "valid", dilation: Sizes = 1, groups: int = 1
) -> Tensor:
    """x is (batch, height, width, channels), and w is (height, width, channels / groups, outputs)."""
    return _convolve("conv2d", 2, x, w, stride, padding, dilation, groups)


def conv2d_transpose(x: Operand, w: Operand, stride: Sizes = 1, padding: Padding = "valid") -> Tensor:
    """x is (batch, height, width, channels), and w is (height, width, outputs, channels), as in TensorFlow."""
    name = "conv2d_transpose"
    return apply(name, _spread, x, w, strides=wholes(name, "stride", stride, 2, 1), padding=_padding(name, padding, 2))


def max_pool(x: Operand, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Tensor:
    """The largest value in each window of (batch, *sizes, channels). By default windows do not overlap."""
    return _pool("max_pool", x, size, stride, padding)


def avg_pool(x: Operand, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Tensor:
    """The mean of each window of (batch, *sizes, channels). Padding does not count."""
    return _pool("avg_pool", x, size, stride, padding)


def _padding(name: str, padding: Any, rank: int) -> str | Pads:
    if isinstance(padding, str):
        return one_of(name, "padding", padding.lower(), ("valid", "same"))
    is_bare_pair = rank == 1 and is_sequence(padding) and len(padding) == 2
    return pairs(name, "padding", [padding] if is_bare_pair else padding, rank)


def _pads(padding: str | Pads, x: Node, window: ir.Window) -> Pads:
    if isinstance(padding, str):
        return window.same_pads(x.shape[1:-1]) if padding == "same" else [(0, 0)] * (x.ndim - 2)
    return padding


def _require_rank(x: Node, w: Node, rank: int) -> None:
    if x.ndim != rank or w.ndim != rank:
        raise InputError(f"the data and the filter need rank {rank}, but have shapes {x.shape} and {w.shape}.")


def _convolve(
    name: str, rank: int, x: Operand, w: Operand, stride: Sizes, padding: Padding, dilation: Sizes, groups: int
) -> Tensor:
    return apply(
        name,
        _convolved,
        x,
        w,
        strides=wholes(name, "stride", stride, rank, 1),
        padding=_padding(name, padding, rank),
        dilations=wholes(name, "dilation", dilation, rank, 1),
        groups=whole(name, "groups", groups, 1),
    )


def _convolved(
    x: Node, w: Node, strides: Sequence[int], padding: str | Pads, dilations: Sequence[int], groups: int
) -> Node:
    _require_rank(x, w, len(strides) + 2)
    window = ir.Window([int(size) for size in w.shape[:-2]], strides, dilations)
    return ir.conv(floating(x), floating(w), strides, _pads(padding, x, window), dilations, groups)


def _spread(x: Node, w: Node, strides: Sequence[int], padding: str | Pads) -> Node:
    _require_rank(x, w, 4)
    if isinstance(padding, str):
        # Either way, a filter smaller than its stride leaves each pixel a whole stride of cells.
        overlaps = [int(taps) - stride for taps, stride in zip(w.shape, strides)]
        crops = [overlap if padding == "same" else min(overlap, 0) for overlap in overlaps]
        padding = [(max(crop, 0) // 2, crop - max(crop, 0) // 2) for crop in crops]
    return ir.conv_transpose(floating(x), ir.transpose(floating(w), (0, 1, 3, 2)), strides, padding, (1, 1))


def _pool(name: str, x: Operand, size: Sizes, stride: Sizes | None, padding: Padding) -> Tensor:
    x = as_tensor(name, x)
    rank = x.ndim - 2
    if rank < 1:
        raise InputError(f"{name}: needs (batch, *sizes, channels), not rank {x.ndim}.")
    taps = wholes(name, "size", size, rank, 1)
    window = ir.Window(taps, taps if stride is None else wholes(name, "stride", stride, rank, 1), (1,) * rank)
    return apply(name, _pooled, x, average=name == "avg_pool", window=window, padding=_padding(name, padding, rank))


def _pooled(x: Node, average: bool, window: ir.Window, padding: str | Pads) -> Node:
    pads = _pads(padding, x, window)
    return ir.average_pool(floating(x), window, pads) if average else ir.pool("max", x, window, pads)
