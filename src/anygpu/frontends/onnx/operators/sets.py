"""Selections whose length the data decides. Each reads one count back."""

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import one_size
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT64


def _along(x: Node, axis: int | None) -> tuple[Node, int]:
    """No axis means the flattened tensor."""
    return (ir.reshape(x, (x.size,)), 0) if axis is None else (x, ir.normal_axis(axis, x.ndim))


@operator("Compress", since=9)
def compress(x: Node, condition: Node, *, axis: int | None = None) -> Node:
    if condition.ndim != 1:
        raise InputError(f"the condition must be a vector, but has shape {condition.shape}.")
    x, axis = _along(x, axis)
    positions, count = ir.nonzero(condition[: x.shape[axis]])
    return ir.take(x, positions[: one_size(count, "the count"), 0], axis, trusted=True)


@operator("Unique", since=11)
def unique(x: Node, *, axis: int | None = None, sorted: bool = True) -> list[Node]:
    x, axis = _along(x, axis)
    if (length := x.shape[axis]) == 0:
        return [x, *[ir.full((0,), 0, INT64)] * 3]
    rows = ir.reshape(ir.moveaxis(x, axis, 0), (length, -1)) if x.size != 0 else ir.full((length, 1), 0, INT64)
    found = ir.distinct_rows(rows, sorted)
    count = one_size(found.total, "the count")
    firsts = found.firsts[:count]
    return [ir.take(x, firsts, axis, trusted=True), firsts, found.places, found.repeats[:count]]
