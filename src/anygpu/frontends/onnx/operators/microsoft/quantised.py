"""ONNX Runtime's operators on 8-bit tensors. Each dequantises, computes in float32, and quantises again."""

from collections.abc import Callable, Sequence

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.windows import AutoPad, average_pool, global_average_pool
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType
from anygpu.graph.primitives.quantised import dequantise, quantised, quotient, to_codes

# From this opset on, Softmax works along one axis, and not on all that follow it.
_ONE_AXIS_SOFTMAX = 13


def _values(x: Node, scale: Node, zero: Node | None) -> Node:
    return dequantise(quantised(x, scale, zero))


def _codes(y: Node, scale: Node, zero: Node | None, dtype: DType) -> Node:
    return to_codes(quotient(y, ir.reshape(scale, ())), zero and ir.reshape(zero, ()), dtype)


def _binary(function: str) -> Callable[..., Node]:
    def apply(
        a: Node,
        a_scale: Node,
        a_zero: Node | None,
        b: Node,
        b_scale: Node,
        b_zero: Node | None,
        y_scale: Node,
        y_zero: Node | None = None,
    ) -> Node:
        y = ir.elementwise(function, _values(a, a_scale, a_zero), _values(b, b_scale, b_zero))
        return _codes(y, y_scale, y_zero, a.dtype)

    return apply


operator("com.microsoft.QLinearAdd")(_binary("add"))
operator("com.microsoft.QLinearMul")(_binary("multiply"))


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Node,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    y_scale: Node,
    y_zero: Node,
) -> Node:
    chosen = ir.where(condition, _values(a, a_scale, a_zero), _values(b, b_scale, b_zero))
    return _codes(chosen, y_scale, y_zero, a.dtype)


@operator("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(x: Node, scale: Node, zero: Node | None, y_scale: Node, y_zero: Node | None = None) -> Node:
    return _codes(ir.elementwise("sigmoid", _values(x, scale, zero)), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Node, scale: Node, zero: Node | None, y_scale: Node, y_zero: Node | None = None, *, alpha: float = 0.01
) -> Node:
    return _codes(ir.leaky_relu(_values(x, scale, zero), alpha), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    x: Node, scale: Node, zero: Node | None, y_scale: Node, y_zero: Node, *, opset: int, axis: int = -1
) -> Node:
    axes = axis if opset >= _ONE_AXIS_SOFTMAX else range(ir.normal_axis(axis, x.ndim), x.ndim)
    return _codes(ir.softmax(_values(x, scale, zero), axes), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(y_scale: Node, y_zero: Node, *inputs: Node, axis: int) -> Node:
    if len(inputs) % 3:
        raise InputError(f"each part needs its data, a scale and a zero point, but there are {len(inputs)} of those.")
    parts = map(_values, inputs[::3], inputs[1::3], inputs[2::3])
    return ir.concat([_codes(part, y_scale, y_zero, y_zero.dtype) for part in parts], axis)


@operator("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    x: Node,
    scale: Node,
    zero: Node | None,
    y_scale: Node,
    y_zero: Node | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    mean = average_pool(
        _values(ir.moveaxis(x, -1, 1) if channels_last else x, scale, zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _codes(ir.moveaxis(mean, 1, -1) if channels_last else mean, y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Node, scale: Node, zero: Node, y_scale: Node, y_zero: Node, *, channels_last: bool = False
) -> Node:
    mean = global_average_pool(_values(ir.moveaxis(x, -1, 1) if channels_last else x, scale, zero))
    return _codes(ir.moveaxis(mean, 1, -1) if channels_last else mean, y_scale, y_zero, x.dtype)
