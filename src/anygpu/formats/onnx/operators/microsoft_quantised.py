"""ONNX Runtime's operators on 8-bit tensors. Each dequantises, computes in float32, and quantises again."""

from collections.abc import Sequence

from anygpu import operations as ops
from anygpu.dtypes import DType
from anygpu.errors import InputError
from anygpu.formats.onnx.operators.windows import AutoPad, average_pool, global_average_pool
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor
from anygpu.operations.quantised import dequantise, quantised, quotient, to_codes

# From this opset on, Softmax works along one axis, and not on all that follow it.
_ONE_AXIS_SOFTMAX = 13


def _values(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantise(quantised(x, scale, zero))


def _codes(y: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return to_codes(quotient(y, ops.reshape(scale, ())), zero and ops.reshape(zero, ()), dtype)


@operator("com.microsoft.QLinearAdd")
def qlinear_add(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    return _codes(_values(a, a_scale, a_zero) + _values(b, b_scale, b_zero), y_scale, y_zero, a.dtype)


@operator("com.microsoft.QLinearMul")
def qlinear_mul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    return _codes(_values(a, a_scale, a_zero) * _values(b, b_scale, b_zero), y_scale, y_zero, a.dtype)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    chosen = ops.where(condition, _values(a, a_scale, a_zero), _values(b, b_scale, b_zero))
    return _codes(chosen, y_scale, y_zero, a.dtype)


@operator("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    return _codes(ops.elementwise("sigmoid", _values(x, scale, zero)), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None, *, alpha: float = 0.01
) -> Tensor:
    return _codes(ops.leaky_relu(_values(x, scale, zero), alpha), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor, *, opset: int, axis: int = -1
) -> Tensor:
    axes = axis if opset >= _ONE_AXIS_SOFTMAX else range(ops.normal_axis(axis, x.ndim), x.ndim)
    return _codes(ops.softmax(_values(x, scale, zero), axes), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if len(inputs) % 3:
        raise InputError(f"each part needs its data, a scale and a zero point, but there are {len(inputs)} of those.")
    parts = map(_values, inputs[::3], inputs[1::3], inputs[2::3])
    return ops.concat([_codes(part, y_scale, y_zero, y_zero.dtype) for part in parts], axis)


@operator("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    mean = average_pool(
        _values(ops.moveaxis(x, -1, 1) if channels_last else x, scale, zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _codes(ops.moveaxis(mean, 1, -1) if channels_last else mean, y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Tensor, scale: Tensor, zero: Tensor, y_scale: Tensor, y_zero: Tensor, *, channels_last: bool = False
) -> Tensor:
    mean = global_average_pool(_values(ops.moveaxis(x, -1, 1) if channels_last else x, scale, zero))
    return _codes(ops.moveaxis(mean, 1, -1) if channels_last else mean, y_scale, y_zero, x.dtype)
