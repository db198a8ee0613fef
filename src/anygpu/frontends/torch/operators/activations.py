"""Activations. PyTorch would spell most of them out in more operations."""

from anygpu.frontends.torch.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType


@operator("gelu")
def gelu(x: Node, approximate: str) -> Node:
    return ir.gelu(x, approximate == "tanh")


@operator("silu")
def silu(x: Node) -> Node:
    return x * ir.elementwise("sigmoid", x)


@operator("mish")
def mish(x: Node) -> Node:
    return x * ir.elementwise("tanh", ir.elementwise("softplus", x))


@operator("softplus")
def softplus(x: Node, beta: float, threshold: float) -> Node:
    return ir.where(x * beta > threshold, x, ir.elementwise("softplus", x * beta) / beta)


@operator("log_sigmoid")
def log_sigmoid(x: Node) -> Node:
    return -ir.elementwise("softplus", -x)


@operator("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Node, slope: Node | float) -> Node:
    return ir.leaky_relu(x, slope)


@operator("elu")
def elu(x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    return ir.where(x < 0, alpha * scale * ir.elementwise("expm1", x * input_scale), x * scale)


@operator("hardsigmoid")
def hard_sigmoid(x: Node) -> Node:
    return ir.hard_sigmoid(x)


@operator("hardswish")
def hard_swish(x: Node) -> Node:
    return ir.hard_swish(x)


@operator("_softmax")
def softmax(x: Node, dim: int, half_to_float: bool, *, dtype: DType) -> Node:
    return _softmax(x, dim, dtype, log=False)


@operator("_log_softmax")
def log_softmax(x: Node, dim: int, half_to_float: bool, *, dtype: DType) -> Node:
    return _softmax(x, dim, dtype, log=True)


def _softmax(x: Node, dim: int, dtype: DType, log: bool) -> Node:
    return ir.reshape(ir.softmax(ir.with_rank(ir.cast(x, dtype), 1), dim, log), x.shape)
