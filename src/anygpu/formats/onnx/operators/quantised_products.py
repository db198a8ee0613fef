"""Products and convolutions of integer codes. They sum in int32, so the sums are exact."""

from collections.abc import Sequence
from typing import Any

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32, DType, is_float
from anygpu.errors import InputError
from anygpu.formats.onnx.operators.casts import cast
from anygpu.formats.onnx.operators.quantisation import dynamic_quantize_linear
from anygpu.formats.onnx.operators.windows import AutoPad, conv
from anygpu.formats.onnx.registry import operator
from anygpu.formats.onnx.widening import takes_any_format
from anygpu.ir import is_one
from anygpu.operations import Tensor
from anygpu.operations.quantised import dequantise, plain, quantised, quotient, to_codes


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return dequantise(quantised(x, zero=zero), FLOAT32 if is_float(x.dtype) else INT32)


def _leading(parameter: Tensor, rank: int) -> Tensor:
    """One number, or a vector that lies along the first of `rank` axes."""
    if is_one(parameter.size):
        return ops.reshape(parameter, ())
    return ops.reshape(parameter, parameter.shape + (1,) * (rank - 1)) if parameter.ndim == 1 else parameter


def _scale(left: Tensor, right: Tensor, rank: int = 2) -> Tensor:
    """`left` may have an entry for each row, and `right` one for each column."""
    return ops.cast(_leading(left, rank), FLOAT32) * ops.cast(_leading(right, 1), FLOAT32)


def _requantised(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    steps = ops.cast(sums, FLOAT32) * quotient(scale, _leading(y_scale, 2))
    dtype: DType = y_zero.dtype
    if is_float(dtype):
        return cast(steps + plain(_leading(y_zero, 2)), to=dtype)
    return to_codes(steps, _leading(y_zero, 2), dtype)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return ops.matmul(_centred(a, a_zero and _leading(a_zero, 2)), _centred(b, b_zero))


@operator("QLinearMatMul")
@takes_any_format
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    return _requantised(matmul_integer(a, b, a_zero, b_zero), _scale(a_scale, b_scale), y_scale, y_zero)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    # ONNX Runtime's optimiser may hand the two scales over in either order, so a vector is always by column.
    scale = ops.cast(_leading(a_scale, 1), FLOAT32) * ops.cast(_leading(b_scale, 1), FLOAT32)
    y = ops.cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32) * scale
    return ops.cast(y if bias is None else y + bias, b_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(f"both operands must be matrices, but they have shapes {a.shape} and {b.shape}.")
    sums = matmul_integer(ops.transpose(a) if transA else a, ops.transpose(b) if transB else b, a_zero, b_zero)
    sums, scale = sums if c is None else sums + c, _scale(a_scale * alpha, b_scale)
    if y_scale is None and y_zero is None:
        return ops.cast(sums, FLOAT32) * scale
    if y_scale is None or y_zero is None:
        raise InputError("a quantised result needs both a scale and a zero point.")
    return _requantised(sums, scale, y_scale, y_zero)


def _convolved(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, bias: Tensor | None, **geometry: Any
) -> Tensor:
    return conv(_centred(x, x_zero), _centred(w, w_zero and _leading(w_zero, w.ndim)), bias, **geometry)


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return _convolved(x, w, x_zero, w_zero, None, auto_pad=auto_pad, group=group, **window)


@operator("QLinearConv")
@operator("com.microsoft.QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    channels_last: bool = False,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    x = ops.moveaxis(x, -1, 1) if channels_last else x
    sums = _convolved(x, w, x_zero, w_zero, bias, auto_pad=auto_pad, group=group, **window)
    y = _requantised(ops.moveaxis(sums, 1, -1), _scale(x_scale, w_scale), y_scale, y_zero)
    return y if channels_last else ops.moveaxis(y, -1, 1)
