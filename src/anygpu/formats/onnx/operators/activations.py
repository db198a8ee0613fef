"""Activations that are more than one row of the scalar table, and the softmax family."""

from typing import Literal

from anygpu import operations as ops
from anygpu.expr import product
from anygpu.formats.onnx.operators.operands import widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.leaky_relu(x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gamma * ops.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x < 0, alpha * ops.elementwise("expm1", x / alpha), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.hard_sigmoid(x, alpha, beta)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return ops.hard_swish(x)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * ops.elementwise("sigmoid", alpha * x)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return x * ops.elementwise("tanh", ops.elementwise("softplus", x))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return ops.gelu(x, approximate == "tanh")


@operator("SwiGLU")
def swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * value


@operator("GeGLU")
def geglu(gate: Tensor, value: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return ops.cast(gelu(widened(gate), approximate=approximate) * value, gate.dtype)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + ops.elementwise("abs", x))


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return ops.cast(ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)), x.dtype)


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return ops.softmax(x, axis)


@operator("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return ops.softmax(x, axis, log=True)


@operator("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = ops.normal_axis(axis, x.ndim)
    if x.size == 0:
        return x
    return ops.cast(ops.one_hot(ops.arg_reduce("max", x, axis), x.shape[axis], axis), x.dtype)


# Before opset 13, these three treat `axis` and all that follow it as one.
@operator("Softmax")
def flat_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return ops.softmax(x, range(ops.normal_axis(axis, x.ndim), x.ndim))


@operator("LogSoftmax")
def flat_log_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return ops.softmax(x, range(ops.normal_axis(axis, x.ndim), x.ndim), log=True)


@operator("Hardmax")
def flat_hardmax(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = ops.normal_axis(axis, x.ndim)
    return ops.reshape(hardmax(ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))), x.shape)
