"""Gathers, scatters and selections."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from anygpu import operations as ops
from anygpu.dtypes import INT32, INT64
from anygpu.errors import InputError
from anygpu.formats.onnx.operators.operands import one_size, widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_SCATTER_KINDS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take_along_axis(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return ops.gather_nd(x, indices, batch_dims)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scattered(lambda data, new, kind: ops.put_along_axis(data, indices, new, axis, kind), x, updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    return _scattered(lambda data, new, kind: ops.scatter_nd(data, indices, new, kind), x, updates, reduction)


def _scattered(
    scatter: Callable[[Tensor, Tensor, str], Tensor], x: Tensor, updates: Tensor, reduction: Reduction
) -> Tensor:
    if reduction != "mean":
        return scatter(x, updates, _SCATTER_KINDS[reduction])
    floating = x.dtype.kind == "f"
    total = scatter(widened(x) if floating else ops.cast(x, INT64), updates, "sum")
    count = scatter(ops.full(x.shape, 1, INT32), ops.full(updates.shape, 1, INT32), "sum")
    return ops.cast(total / count if floating else ops.floor_divide(total, count), x.dtype)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = one_size(depth, "depth")
    if count < 1 or values.shape != (2,):
        raise InputError(f"needs a positive depth and two values, but got {count} and shape {values.shape}.")
    indices = ops.cast(indices, INT64)
    return ops.where(ops.one_hot(ops.where(indices < 0, indices + count, indices), count, axis), values[1], values[0])


@operator("TopK")
def topk(x: Tensor, k: Tensor, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """Without `sorted` any order will do, so the sorted one does."""
    return ops.topk(x, int(one_size(k, "k")), axis, largest)
