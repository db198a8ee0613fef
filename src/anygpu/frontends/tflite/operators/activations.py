"""Activations and norms."""

from typing import Literal

from anygpu.frontends.tflite.operators.operands import activated
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir


@operator("RELU6")
def relu6(x: Node) -> Node:
    return activated(x, "RELU6")


@operator("RELU_N1_TO_1")
def relu_n1_to_1(x: Node) -> Node:
    return activated(x, "RELU_N1_TO_1")


@operator("RELU_0_TO_1")
def relu_0_to_1(x: Node) -> Node:
    return ir.clip(x, 0, 1)


@operator("LEAKY_RELU")
def leaky_relu(x: Node, *, alpha: float = 0.0) -> Node:
    return ir.leaky_relu(x, alpha)


@operator("PRELU")
def prelu(x: Node, slope: Node) -> Node:
    return ir.leaky_relu(x, slope)


@operator("ELU")
def elu(x: Node) -> Node:
    return ir.elu(x)


@operator("HARD_SWISH")
def hard_swish(x: Node) -> Node:
    return ir.hard_swish(x)


@operator("GELU")
def gelu(x: Node, *, approximate: bool = False) -> Node:
    return ir.gelu(x, approximate)


@operator("SOFTMAX")
def softmax(x: Node, *, beta: float) -> Node:
    return ir.softmax(x * beta)


@operator("LOG_SOFTMAX")
def log_softmax(x: Node) -> Node:
    return ir.softmax(x, log=True)


@operator("L2_NORMALIZATION")
def l2_normalization(x: Node, *, activation: Literal["NONE"] = "NONE") -> Node:
    return x / ir.maximum(ir.elementwise("sqrt", ir.reduce("sum", x * x, -1, keepdims=True)), 1e-6)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(x: Node, *, radius: int, bias: float, alpha: float, beta: float) -> Node:
    lines = ir.reshape(x * x, (-1, 1, x.shape[-1], 1))
    sums = ir.pool("sum", lines, ir.Window((1, 2 * radius + 1), (1, 1), (1, 1)), [(0, 0), (radius, radius)])
    return x * (bias + alpha * ir.reshape(sums, x.shape)) ** -beta
