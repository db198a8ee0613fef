"""Selections whose length the data decides. Each reads one count back."""

from anygpu import operations as ops
from anygpu.dtypes import INT64
from anygpu.errors import InputError
from anygpu.formats.onnx.operators.operands import one_size
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """No axis means the flattened tensor."""
    return (ops.reshape(x, (x.size,)), 0) if axis is None else (x, ops.normal_axis(axis, x.ndim))


@operator("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise InputError(f"the condition must be a vector, but has shape {condition.shape}.")
    x, axis = _along(x, axis)
    positions, count = ops.nonzero(condition[: x.shape[axis]])
    return ops.take(x, positions[: one_size(count, "the count"), 0], axis, trusted=True)


@operator("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: bool = True) -> list[Tensor]:
    x, axis = _along(x, axis)
    if (length := x.shape[axis]) == 0:
        return [x, *[ops.full((0,), 0, INT64)] * 3]
    rows = ops.reshape(ops.moveaxis(x, axis, 0), (length, -1)) if x.size != 0 else ops.full((length, 1), 0, INT64)
    found = ops.distinct_rows(rows, sorted)
    count = one_size(found.total, "the count")
    firsts = found.firsts[:count]
    return [ops.take(x, firsts, axis, trusted=True), firsts, found.places, found.repeats[:count]]
