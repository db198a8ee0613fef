"""What several families of operators do with their inputs and results."""

from typing import Literal

from anygpu import operations as ops
from anygpu.errors import ModelError
from anygpu.expr import Dim
from anygpu.operations import Tensor

Activation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
CellActivation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH"]


def activated(x: Tensor, activation: CellActivation) -> Tensor:
    if activation in ("RELU", "TANH"):
        return ops.elementwise(activation.lower(), x)
    if activation == "NONE":
        return x
    return ops.clip(x, 0, 6) if activation == "RELU6" else ops.clip(x, -1, 1)


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or bias.size == 0:
        return x
    if bias.dtype.kind != x.dtype.kind:
        raise ModelError(f"its {bias.dtype} bias has no scale.")
    return x + bias


def integers(x: Tensor) -> list[int]:
    """The elements of a tensor of axes or counts."""
    return [int(value) for value in ops.value_of(x).flat]


def integer(x: Tensor) -> int:
    (value,) = integers(x)
    return value


def pairs(x: Tensor) -> list[tuple[Dim, Dim]]:
    """The rows of a tensor of paddings."""
    sizes = ops.sizes_of(x)
    return list(zip(sizes[::2], sizes[1::2], strict=True))
