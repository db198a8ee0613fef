"""Activations and norms."""

from typing import Literal

from anygpu.frontends import common
from anygpu.frontends.tflite.operators.operands import activated
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir

operator("RELU6")(common.relu6)
operator("ELU")(common.elu)
operator("LOG_SOFTMAX")(common.log_softmax)
operator("LOCAL_RESPONSE_NORMALIZATION")(common.local_response_norm)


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


@operator("HARD_SWISH")
def hard_swish(x: Node) -> Node:
    return ir.hard_swish(x)


@operator("GELU")
def gelu(x: Node, *, approximate: bool = False) -> Node:
    return ir.gelu(x, approximate)


@operator("SOFTMAX")
def softmax(x: Node, *, beta: float) -> Node:
    return ir.softmax(x * beta)


@operator("L2_NORMALIZATION")
def l2_normalization(x: Node, *, activation: Literal["NONE"] = "NONE") -> Node:
    return x / ir.maximum(ir.elementwise("sqrt", ir.reduce("sum", x * x, -1, keepdims=True)), 1e-6)
