"""Operators that make tensors from shapes, or shapes from tensors, or that hand their input on."""

from anygpu.errors import InputError
from anygpu.frontends import common
from anygpu.frontends.common import integer, size_in
from anygpu.frontends.tfjs.attributes import DataType, DeclaredShape
from anygpu.frontends.tfjs.operators.operands import FLOAT, as_float, as_int
from anygpu.frontends.tfjs.registry import operator
from anygpu.frontends.tfjs.values import Complex, Value
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import Dim, ceil_div

operator("Fill")(common.fill)
operator("ZerosLike", linear=True)(common.zeros_like)


@operator("Identity", "Snapshot", "StopGradient")
def identity(x: Value) -> Value:
    return x


@operator("IdentityN")
def identities(*values: Value) -> list[Value]:
    return list(values)


@operator("PlaceholderWithDefault")
def default(x: Node, *, shape: DeclaredShape | None = None) -> Node:
    return x


@operator("Print")
def print_nothing(x: Value, *shown: Value, message: str = "", first_n: int = -1, summarize: int = 3) -> Value:
    return x


@operator("FakeQuantWithMinMaxVars")
def fake_quantise(
    x: Node, *limits: Node, num_bits: int = 8, narrow_range: bool = False, min: float = 0, max: float = 0
) -> Node:
    """TensorFlow.js does not round here, and its models were tried that way."""
    return x


@operator("EnsureShape")
def ensure_shape(x: Node, given: Node | None = None, *, shape: DeclaredShape | None = None) -> Node:
    sizes = ir.sizes_of(given) if given is not None else shape.sizes if shape else None
    if sizes is not None and (len(sizes) != x.ndim or any(0 <= size != own for size, own in zip(sizes, x.shape))):
        raise InputError(f"shape {x.shape} is not the expected {tuple(sizes)}.")
    return x


def _real(x: Node | Complex) -> Node:
    return x.real if isinstance(x, Complex) else x


@operator("Shape", "ShapeN")
def shapes(*tensors: Node | Complex) -> list[Node]:
    return [ir.sizes(_real(x).shape, INT32) for x in tensors]


@operator("Size")
def size(x: Node | Complex) -> Node:
    return ir.sizes(_real(x).size, INT32)


@operator("Rank")
def rank(x: Node | Complex) -> Node:
    return ir.constant(_real(x).ndim, INT32)


@operator("BroadcastArgs")
def broadcast_args(a: Node, b: Node) -> Node:
    return ir.sizes(ir.broadcast_shapes(ir.sizes_of(a), ir.sizes_of(b)), INT32)


@operator("Zeros")
def zeros(shape: Node, *, T: DataType = FLOAT) -> Node:
    return ir.full(ir.sizes_of(shape), 0, T.dtype)


@operator("Ones")
def ones(shape: Node, *, T: DataType = FLOAT) -> Node:
    return ir.full(ir.sizes_of(shape), 1, T.dtype)


@operator("OnesLike")
def ones_like(x: Node) -> Node:
    return ir.full(x.shape, 1, x.dtype)


@operator("Range")
def arange(start: Node, stop: Node, step: Node, *, Tidx: DataType | None = None) -> Node:
    start, stop, step = (ir.reshape(x, ()) for x in ir.promote(start, stop, step))
    count: Dim
    if (stride := ir.value_of(step).item()) == 0:
        raise InputError("the step is 0.")
    if start.dtype.kind == "f":
        count = ir.range_length(ir.value_of(start).item(), ir.value_of(stop).item(), stride)
    else:
        count = ceil_div((size_in(stop) - size_in(start)) * (1 if stride > 0 else -1), abs(stride))
    values = ir.cast(ir.iota(count if count > 0 else 0, INT32), start.dtype) * step + start
    return ir.cast(values, Tidx.dtype) if Tidx else values


@operator("LinSpace")
def linspace(start: Node, stop: Node, count: Node) -> Node:
    steps = ir.cast(ir.iota(integer(count), INT32), FLOAT32)
    return start + steps * (as_float(stop - start) / max(integer(count) - 1, 1))


@operator("OneHot")
def one_hot(
    indices: Node,
    depth: Node,
    on: Node | None = None,
    off: Node | None = None,
    *,
    axis: int = -1,
    T: DataType = FLOAT,
) -> Node:
    hot = ir.one_hot(as_int(indices), size_in(depth), axis)
    return ir.cast(ir.where(hot, 1 if on is None else on, 0 if off is None else off), T.dtype)
