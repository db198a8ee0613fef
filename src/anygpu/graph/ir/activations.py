"""Activations that several formats have, and that are more than one row of the scalar table."""

import math

from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import Operand
from anygpu.graph.primitives.elementwise import clip, elementwise, where

__all__ = ["elu", "gelu", "hard_sigmoid", "hard_swish", "leaky_relu"]


def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(x < 0, x * slope, x)


def elu(x: Node, alpha: float = 1.0) -> Node:
    return where(x < 0, alpha * elementwise("expm1", x), x)


def hard_sigmoid(x: Node, slope: float = 1 / 6, offset: float = 0.5) -> Node:
    return clip(x * slope + offset, 0, 1)


def hard_swish(x: Node) -> Node:
    return x * hard_sigmoid(x)


def gelu(x: Node, approximate: bool = False) -> Node:
    if not approximate:
        return elementwise("gelu", x)
    # 0.5 * (1 + tanh(y)) is sigmoid(2 * y), which does not cancel for negative y.
    return x * elementwise("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
