"""Operators that read a shape, or make a tensor from nothing but numbers."""

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32, DType
from anygpu.errors import InputError, ModelError
from anygpu.expr import Dim, ceil_div
from anygpu.formats.onnx.operators.operands import scalar, widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ops.sizes(x.shape[start:end])


@operator("Size")
def size(x: Tensor) -> Tensor:
    return ops.sizes(x.size)


@operator("Constant")
def constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: Tensor | None = None,
    value_floats: Tensor | None = None,
    value_int: Tensor | None = None,
    value_ints: Tensor | None = None,
) -> Tensor:
    given = [x for x in (value, sparse_value, value_float, value_floats, value_int, value_ints) if x is not None]
    if len(given) != 1:
        raise ModelError(f"needs one value, but has {len(given)}.")
    return given[0] if value_floats is None else ops.cast(value_floats, FLOAT32)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    fill = ops.constant(0, FLOAT32) if value is None else scalar(value, "value")
    return ops.broadcast_to(fill, ops.sizes_of(shape))


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: DType | None = None, k: int = 0) -> Tensor:
    if x.ndim != 2:
        raise InputError(f"needs a matrix, but got shape {x.shape}.")
    return ops.cast(ops.one_hot(ops.iota(x.shape[0]) + k, x.shape[1]), x.dtype if dtype is None else dtype)


@operator("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: DType = FLOAT32) -> Tensor:
    """float16 is counted in float32, which is as exact as any `stash_type` that a GPU has."""
    start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    step = ops.value_of(delta).item()
    if step == 0:
        raise InputError("delta is 0.")
    first, end = _whole(start), _whole(limit)
    if first is not None and end is not None and step % 1 == 0:
        count = ceil_div(end - first if step > 0 else first - end, abs(int(step)))
    else:
        count = ops.range_length(ops.value_of(start).item(), ops.value_of(limit).item(), step)
    origin = widened(start)
    steps = ops.cast(ops.iota(count if count > 0 else 0, INT32), origin.dtype)
    return ops.cast(steps * step + origin, start.dtype)


def _whole(x: Tensor) -> Dim | None:
    """A scalar's value if it is an integer. A size that was cast to a float stays symbolic."""
    source = x
    while source.op in ("cast", "reshape") and source.dtype == FLOAT32:
        source = source.inputs[0]
    if source.dtype.kind in "iu":
        return ops.sizes_of(source)[0]
    value = ops.value_of(x).item()
    return int(value) if float(value).is_integer() else None
