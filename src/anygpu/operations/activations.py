"""Activations that several formats have, and that are more than one row of the scalar table."""

import math

from anygpu.operations.core import Operand, Tensor
from anygpu.operations.maths import clip, elementwise, where


def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return where(x < 0, x * slope, x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return where(x < 0, alpha * elementwise("expm1", x), x)


def hard_sigmoid(x: Tensor, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    return clip(x * slope + offset, 0, 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if not approximate:
        return elementwise("gelu", x)
    # 0.5 * (1 + tanh(y)) is sigmoid(2 * y), which does not cancel for negative y.
    return x * elementwise("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
