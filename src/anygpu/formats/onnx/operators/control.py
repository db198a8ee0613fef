"""Operators that pass tensors on, or choose between them."""

from anygpu import operations as ops
from anygpu.dtypes import BOOL
from anygpu.errors import UnsupportedError
from anygpu.formats.onnx.operators.operands import scalar
from anygpu.formats.onnx.registry import Branch, operator
from anygpu.operations import Tensor


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout", since=10)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    training = training_mode is not None and ops.value_of(training_mode).any()
    if training and (ratio is None or ops.value_of(ratio).any()):
        raise UnsupportedError("training mode, which drops values at random, is unsupported.")
    return x, ops.full(x.shape, True, BOOL)


@operator("Dropout")
def dropout_with_float_mask(x: Tensor, ratio: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return x, ops.full(x.shape, 1, x.dtype)


@operator("If")
def if_(condition: Tensor, *, then_branch: Branch, else_branch: Branch) -> list[Tensor]:
    return ops.cond(scalar(condition, "the condition"), then_branch, else_branch)
