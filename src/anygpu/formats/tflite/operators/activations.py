"""Activations and norms."""

from typing import Literal

from anygpu import operations as ops
from anygpu.formats.tflite.operators.operands import activated
from anygpu.formats.tflite.registry import operator
from anygpu.operations import Tensor


@operator("RELU6")
def relu6(x: Tensor) -> Tensor:
    return activated(x, "RELU6")


@operator("RELU_N1_TO_1")
def relu_n1_to_1(x: Tensor) -> Tensor:
    return activated(x, "RELU_N1_TO_1")


@operator("RELU_0_TO_1")
def relu_0_to_1(x: Tensor) -> Tensor:
    return ops.clip(x, 0, 1)


@operator("LEAKY_RELU")
def leaky_relu(x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return ops.leaky_relu(x, alpha)


@operator("PRELU")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.leaky_relu(x, slope)


@operator("ELU")
def elu(x: Tensor) -> Tensor:
    return ops.elu(x)


@operator("HARD_SWISH")
def hard_swish(x: Tensor) -> Tensor:
    return ops.hard_swish(x)


@operator("GELU")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return ops.gelu(x, approximate)


@operator("SOFTMAX")
def softmax(x: Tensor, *, beta: float) -> Tensor:
    return ops.softmax(x * beta)


@operator("LOG_SOFTMAX")
def log_softmax(x: Tensor) -> Tensor:
    return ops.softmax(x, log=True)


@operator("L2_NORMALIZATION")
def l2_normalization(x: Tensor, *, activation: Literal["NONE"] = "NONE") -> Tensor:
    return x / ops.maximum(ops.elementwise("sqrt", ops.reduce("sum", x * x, -1, keepdims=True)), 1e-6)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(x: Tensor, *, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    lines = ops.reshape(x * x, (-1, 1, x.shape[-1], 1))
    sums = ops.pool("sum", lines, ops.Window((1, 2 * radius + 1), (1, 1), (1, 1)), [(0, 0), (radius, radius)])
    return x * (bias + alpha * ops.reshape(sums, x.shape)) ** -beta
