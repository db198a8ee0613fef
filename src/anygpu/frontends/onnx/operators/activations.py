"""Activations that are more than one row of the scalar table, and the softmax family."""

from typing import Literal

from anygpu.frontends.onnx.operators.operands import widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.expr import product


@operator("LeakyRelu")
def leaky_relu(x: Node, *, alpha: float = 0.01) -> Node:
    return ir.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Node, slope: Node) -> Node:
    return ir.leaky_relu(x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Node, *, alpha: float = 1.0) -> Node:
    return ir.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Node, *, alpha: float = 1.0) -> Node:
    return ir.elu(x, alpha)


@operator("Selu")
def selu(x: Node, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Node:
    return gamma * ir.elu(x, alpha)


@operator("Celu")
def celu(x: Node, *, alpha: float = 1.0) -> Node:
    return ir.where(x < 0, alpha * ir.elementwise("expm1", x / alpha), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return ir.hard_sigmoid(x, alpha, beta)


@operator("HardSwish")
def hard_swish(x: Node) -> Node:
    return ir.hard_swish(x)


@operator("Swish")
def swish(x: Node, *, alpha: float = 1.0) -> Node:
    return x * ir.elementwise("sigmoid", alpha * x)


@operator("Mish")
def mish(x: Node) -> Node:
    return x * ir.elementwise("tanh", ir.elementwise("softplus", x))


@operator("Gelu")
def gelu(x: Node, *, approximate: Literal["none", "tanh"] = "none") -> Node:
    return ir.gelu(x, approximate == "tanh")


@operator("SwiGLU")
def swiglu(gate: Node, value: Node, *, alpha: float = 1.0) -> Node:
    return swish(gate, alpha=alpha) * value


@operator("GeGLU")
def geglu(gate: Node, value: Node, *, approximate: Literal["none", "tanh"] = "none") -> Node:
    return ir.cast(gelu(widened(gate), approximate=approximate) * value, gate.dtype)


@operator("Softsign")
def softsign(x: Node) -> Node:
    return x / (1 + ir.elementwise("abs", x))


@operator("Shrink")
def shrink(x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    return ir.cast(ir.where(x < -lambd, x + bias, ir.where(x > lambd, x - bias, 0)), x.dtype)


@operator("Softmax", since=13)
def softmax(x: Node, *, axis: int = -1) -> Node:
    return ir.softmax(x, axis)


@operator("LogSoftmax", since=13)
def log_softmax(x: Node, *, axis: int = -1) -> Node:
    return ir.softmax(x, axis, log=True)


@operator("Hardmax", since=13)
def hardmax(x: Node, *, axis: int = -1) -> Node:
    axis = ir.normal_axis(axis, x.ndim)
    if x.size == 0:
        return x
    return ir.cast(ir.one_hot(ir.arg_reduce("max", x, axis), x.shape[axis], axis), x.dtype)


# Before opset 13, these three treat `axis` and all that follow it as one.
@operator("Softmax")
def flat_softmax(x: Node, *, axis: int = 1) -> Node:
    return ir.softmax(x, range(ir.normal_axis(axis, x.ndim), x.ndim))


@operator("LogSoftmax")
def flat_log_softmax(x: Node, *, axis: int = 1) -> Node:
    return ir.softmax(x, range(ir.normal_axis(axis, x.ndim), x.ndim), log=True)


@operator("Hardmax")
def flat_hardmax(x: Node, *, axis: int = 1) -> Node:
    axis = ir.normal_axis(axis, x.ndim)
    return ir.reshape(hardmax(ir.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))), x.shape)
