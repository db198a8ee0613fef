"""Products and convolutions of integer codes. They sum in int32, so the sums are exact."""

from collections.abc import Sequence
from typing import Any

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.casts import cast
from anygpu.frontends.onnx.operators.quantisation import dynamic_quantize_linear
from anygpu.frontends.onnx.operators.windows import AutoPad, conv
from anygpu.frontends.onnx.registry import operator
from anygpu.frontends.onnx.widening import takes_any_format
from anygpu.graph import Node, ir, is_one
from anygpu.graph.dtypes import FLOAT32, INT32, DType, is_float
from anygpu.graph.primitives.quantised import dequantise, plain, quantised, quotient, to_codes


def _centred(x: Node, zero: Node | None) -> Node:
    return dequantise(quantised(x, zero=zero), FLOAT32 if is_float(x.dtype) else INT32)


def _leading(parameter: Node, rank: int) -> Node:
    """One number, or a vector that lies along the first of `rank` axes."""
    if is_one(parameter.size):
        return ir.reshape(parameter, ())
    return ir.reshape(parameter, parameter.shape + (1,) * (rank - 1)) if parameter.ndim == 1 else parameter


def _scale(left: Node, right: Node, rank: int = 2) -> Node:
    """`left` may have an entry for each row, and `right` one for each column."""
    return ir.cast(_leading(left, rank), FLOAT32) * ir.cast(_leading(right, 1), FLOAT32)


def _requantised(sums: Node, scale: Node, y_scale: Node, y_zero: Node) -> Node:
    steps = ir.cast(sums, FLOAT32) * quotient(scale, _leading(y_scale, 2))
    dtype: DType = y_zero.dtype
    if is_float(dtype):
        return cast(steps + plain(_leading(y_zero, 2)), to=dtype)
    return to_codes(steps, _leading(y_zero, 2), dtype)


@operator("MatMulInteger")
def matmul_integer(a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    return ir.matmul(_centred(a, a_zero and _leading(a_zero, 2)), _centred(b, b_zero))


@operator("QLinearMatMul")
@takes_any_format
def qlinear_matmul(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    y_scale: Node,
    y_zero: Node,
) -> Node:
    return _requantised(matmul_integer(a, b, a_zero, b_zero), _scale(a_scale, b_scale), y_scale, y_zero)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    # ONNX Runtime's optimiser may hand the two scales over in either order, so a vector is always by column.
    scale = ir.cast(_leading(a_scale, 1), FLOAT32) * ir.cast(_leading(b_scale, 1), FLOAT32)
    y = ir.cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32) * scale
    return ir.cast(y if bias is None else y + bias, b_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    c: Node | None = None,
    y_scale: Node | None = None,
    y_zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Node:
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(f"both operands must be matrices, but they have shapes {a.shape} and {b.shape}.")
    sums = matmul_integer(ir.transpose(a) if transA else a, ir.transpose(b) if transB else b, a_zero, b_zero)
    sums, scale = sums if c is None else sums + c, _scale(a_scale * alpha, b_scale)
    if y_scale is None and y_zero is None:
        return ir.cast(sums, FLOAT32) * scale
    if y_scale is None or y_zero is None:
        raise InputError("a quantised result needs both a scale and a zero point.")
    return _requantised(sums, scale, y_scale, y_zero)


def _convolved(x: Node, w: Node, x_zero: Node | None, w_zero: Node | None, bias: Node | None, **geometry: Any) -> Node:
    return conv(_centred(x, x_zero), _centred(w, w_zero and _leading(w_zero, w.ndim)), bias, **geometry)


@operator("ConvInteger")
def conv_integer(
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return _convolved(x, w, x_zero, w_zero, None, auto_pad=auto_pad, group=group, **window)


@operator("QLinearConv")
@operator("com.microsoft.QLinearConv")
def qlinear_conv(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    y_scale: Node,
    y_zero: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    channels_last: bool = False,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    x = ir.moveaxis(x, -1, 1) if channels_last else x
    sums = _convolved(x, w, x_zero, w_zero, bias, auto_pad=auto_pad, group=group, **window)
    y = _requantised(ir.moveaxis(sums, 1, -1), _scale(x_scale, w_scale), y_scale, y_zero)
    return y if channels_last else ir.moveaxis(y, -1, 1)
