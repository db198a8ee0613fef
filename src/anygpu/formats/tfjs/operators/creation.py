"""Operators that make tensors from shapes, or shapes from tensors, or that hand their input on."""

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32
from anygpu.errors import InputError
from anygpu.expr import Dim, ceil_div
from anygpu.formats.tfjs.attributes import DataType, DeclaredShape
from anygpu.formats.tfjs.operators.operands import FLOAT, as_float, as_int, integer, size_in
from anygpu.formats.tfjs.registry import operator
from anygpu.formats.tfjs.values import Complex, Value
from anygpu.operations import Tensor


@operator("Identity", "Snapshot", "StopGradient")
def identity(x: Value) -> Value:
    return x


@operator("IdentityN")
def identities(*values: Value) -> list[Value]:
    return list(values)


@operator("PlaceholderWithDefault")
def default(x: Tensor, *, shape: DeclaredShape | None = None) -> Tensor:
    return x


@operator("Print")
def print_nothing(x: Value, *shown: Value, message: str = "", first_n: int = -1, summarize: int = 3) -> Value:
    return x


@operator("FakeQuantWithMinMaxVars")
def fake_quantise(
    x: Tensor, *limits: Tensor, num_bits: int = 8, narrow_range: bool = False, min: float = 0, max: float = 0
) -> Tensor:
    """TensorFlow.js does not round here, and its models were tried that way."""
    return x


@operator("EnsureShape")
def ensure_shape(x: Tensor, given: Tensor | None = None, *, shape: DeclaredShape | None = None) -> Tensor:
    sizes = ops.sizes_of(given) if given is not None else shape.sizes if shape else None
    if sizes is not None and (len(sizes) != x.ndim or any(0 <= size != own for size, own in zip(sizes, x.shape))):
        raise InputError(f"shape {x.shape} is not the expected {tuple(sizes)}.")
    return x


def _real(x: Tensor | Complex) -> Tensor:
    return x.real if isinstance(x, Complex) else x


@operator("Shape", "ShapeN")
def shapes(*tensors: Tensor | Complex) -> list[Tensor]:
    return [ops.sizes(_real(x).shape, INT32) for x in tensors]


@operator("Size")
def size(x: Tensor | Complex) -> Tensor:
    return ops.sizes(_real(x).size, INT32)


@operator("Rank")
def rank(x: Tensor | Complex) -> Tensor:
    return ops.constant(_real(x).ndim, INT32)


@operator("BroadcastArgs")
def broadcast_args(a: Tensor, b: Tensor) -> Tensor:
    return ops.sizes(ops.broadcast_shapes(ops.sizes_of(a), ops.sizes_of(b)), INT32)


@operator("Fill")
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return ops.broadcast_to(ops.reshape(value, ()), ops.sizes_of(shape))


@operator("Zeros")
def zeros(shape: Tensor, *, T: DataType = FLOAT) -> Tensor:
    return ops.full(ops.sizes_of(shape), 0, T.dtype)


@operator("Ones")
def ones(shape: Tensor, *, T: DataType = FLOAT) -> Tensor:
    return ops.full(ops.sizes_of(shape), 1, T.dtype)


@operator("ZerosLike", linear=True)
def zeros_like(x: Tensor) -> Tensor:
    return ops.full(x.shape, 0, x.dtype)


@operator("OnesLike")
def ones_like(x: Tensor) -> Tensor:
    return ops.full(x.shape, 1, x.dtype)


@operator("Range")
def arange(start: Tensor, stop: Tensor, step: Tensor, *, Tidx: DataType | None = None) -> Tensor:
    start, stop, step = (ops.reshape(x, ()) for x in ops.promote(start, stop, step))
    count: Dim
    if (stride := ops.value_of(step).item()) == 0:
        raise InputError("the step is 0.")
    if start.dtype.kind == "f":
        count = ops.range_length(ops.value_of(start).item(), ops.value_of(stop).item(), stride)
    else:
        count = ceil_div((size_in(stop) - size_in(start)) * (1 if stride > 0 else -1), abs(stride))
    values = ops.cast(ops.iota(count if count > 0 else 0, INT32), start.dtype) * step + start
    return ops.cast(values, Tidx.dtype) if Tidx else values


@operator("LinSpace")
def linspace(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    steps = ops.cast(ops.iota(integer(count), INT32), FLOAT32)
    return start + steps * (as_float(stop - start) / max(integer(count) - 1, 1))


@operator("OneHot")
def one_hot(
    indices: Tensor,
    depth: Tensor,
    on: Tensor | None = None,
    off: Tensor | None = None,
    *,
    axis: int = -1,
    T: DataType = FLOAT,
) -> Tensor:
    hot = ops.one_hot(as_int(indices), size_in(depth), axis)
    return ops.cast(ops.where(hot, 1 if on is None else on, 0 if off is None else off), T.dtype)
