"""What several families of operators do with their inputs and results."""

from typing import Literal

from anygpu.errors import ModelError
from anygpu.graph import Node, ir

Activation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
CellActivation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH"]


def activated(x: Node, activation: CellActivation) -> Node:
    if activation in ("RELU", "TANH"):
        return ir.elementwise(activation.lower(), x)
    if activation == "NONE":
        return x
    return ir.clip(x, 0, 6) if activation == "RELU6" else ir.clip(x, -1, 1)


def biased(x: Node, bias: Node | None) -> Node:
    if bias is None or bias.size == 0:
        return x
    if bias.dtype.kind != x.dtype.kind:
        raise ModelError(f"its {bias.dtype} bias has no scale.")
    return x + bias
