"""Operators that read a shape, or make a tensor from nothing but numbers."""

from anygpu.errors import InputError, ModelError
from anygpu.frontends.onnx.operators.operands import scalar, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32, DType
from anygpu.graph.expr import Dim, ceil_div


@operator("Shape")
def shape(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return ir.sizes(x.shape[start:end])


@operator("Size")
def size(x: Node) -> Node:
    return ir.sizes(x.size)


@operator("Constant")
def constant(
    *,
    value: Node | None = None,
    sparse_value: Node | None = None,
    value_float: Node | None = None,
    value_floats: Node | None = None,
    value_int: Node | None = None,
    value_ints: Node | None = None,
) -> Node:
    given = [x for x in (value, sparse_value, value_float, value_floats, value_int, value_ints) if x is not None]
    if len(given) != 1:
        raise ModelError(f"needs one value, but has {len(given)}.")
    return given[0] if value_floats is None else ir.cast(value_floats, FLOAT32)


@operator("ConstantOfShape")
def constant_of_shape(shape: Node, *, value: Node | None = None) -> Node:
    fill = ir.constant(0, FLOAT32) if value is None else scalar(value, "value")
    return ir.broadcast_to(fill, ir.sizes_of(shape))


@operator("EyeLike")
def eye_like(x: Node, *, dtype: DType | None = None, k: int = 0) -> Node:
    if x.ndim != 2:
        raise InputError(f"needs a matrix, but got shape {x.shape}.")
    return ir.cast(ir.one_hot(ir.iota(x.shape[0]) + k, x.shape[1]), x.dtype if dtype is None else dtype)


@operator("Range")
def range_(start: Node, limit: Node, delta: Node, *, stash_type: DType = FLOAT32) -> Node:
    """float16 is counted in float32, which is as exact as any `stash_type` that a GPU has."""
    start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    step = ir.value_of(delta).item()
    if step == 0:
        raise InputError("delta is 0.")
    first, end = _whole(start), _whole(limit)
    if first is not None and end is not None and step % 1 == 0:
        count = ceil_div(end - first if step > 0 else first - end, abs(int(step)))
    else:
        count = ir.range_length(ir.value_of(start).item(), ir.value_of(limit).item(), step)
    origin = widened(start)
    steps = ir.cast(ir.iota(count if count > 0 else 0, INT32), origin.dtype)
    return ir.cast(steps * step + origin, start.dtype)


def _whole(x: Node) -> Dim | None:
    """A scalar's value if it is an integer. A size that was cast to a float stays symbolic."""
    source = x
    while source.is_a(ir.Cast, ir.Reshape) and source.dtype == FLOAT32:
        source = source.inputs[0]
    if source.dtype.kind in "iu":
        return ir.sizes_of(source)[0]
    value = ir.value_of(x).item()
    return int(value) if float(value).is_integer() else None
