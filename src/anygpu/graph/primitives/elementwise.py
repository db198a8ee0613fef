"""Primitives whose elements each depend on one position alone: counting, casts and arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT64, Array, DType, format_of, kind_of, summed
from anygpu.graph.expr import SCALARS, Dim, Int, same_shape
from anygpu.graph.expr.index import may_be_zero
from anygpu.graph.expr.sizes import ON_SIZES, ON_TRUTHS, is_nonzero
from anygpu.graph.node import OPERATORS, Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import element_by_element
from anygpu.graph.primitives.constants import Operand, as_tensor, constant, scalar_of
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.inputs import value_of
from anygpu.graph.primitives.views import Broadcast, aligned, broadcast_shapes, broadcast_to
from anygpu.graph.ranges import ON_RANGES, Range, size_range
from anygpu.graph.reference import computable

__all__ = [
    "Bounded", "Cast", "Elementwise", "Iota", "Pointwise", "bit_cast", "cast", "clip", "counter", "elementwise",
    "equal", "floor_divide", "floored_quotient", "iota", "maximum", "minimum", "promote", "range_length", "where",
]  # fmt: skip

# Adding +0.0 changes -0.0.
_NEUTRAL = {"add": -0.0, "subtract": 0.0, "multiply": 1, "divide": 1, "floor_divide": 1, "power": 1}
_BITS = {2: ("half", np.dtype(np.uint16)), 4: ("single", INT32), 8: ("double", INT64)}
_LARGEST_SHAPE = 8


class Iota(Primitive):
    is_light = is_pinnable = works_in_any_width = may_expand = keeps_all_rows = True

    def evaluate(self, node: Node, shape: tuple[int, ...]) -> Array:
        return np.arange(shape[0])

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range:
        return Range(0, size_range(node.shape[0]).high - 1)


def iota(count: Dim, dtype: DType = INT64) -> Node:
    """0, 1, ... count - 1."""
    return emit(Iota(), (), (count,), dtype)


def counter(count: Dim, dtype: DType) -> Node:
    """An `iota` that is not marked constant, which would fold what follows into tables."""
    return Node(Iota(), (), (count,), dtype)


class Pointwise(Primitive):
    """It reads its operands at the position that it computes."""

    is_light = is_pinnable = works_in_any_width = folds_by_shard = keeps_all_rows = True

    def before_transpose(self, order: Sequence[int]) -> Primitive:
        return self

    def shard(self, node: Node, box: Box) -> Slicing:
        return element_by_element(node, box)


class Bounded(Pointwise):
    """Passes a float64 on, and reports one that is beyond float32's range."""

    is_checked = True

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        return x


class Cast(Pointwise):
    keeps_values, first_index, prominence = True, 0, 1

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        return x.astype(node.dtype)

    def on_sizes(self, node: Node, values: Sequence[Array]) -> Array | None:
        if node.dtype.kind == "b" and node.size <= _LARGEST_SHAPE and not any(map(may_be_zero, values[0].flat)):
            return np.asarray(np.frompyfunc(is_nonzero, 1, 1)(values[0]), object)
        return values[0] if node.dtype.itemsize >= 4 else None


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else emit(Cast(), (x,), x.shape, dtype)


def bit_cast(x: Node, dtype: DType) -> Node:
    """The same bits, read as another dtype of the same width."""
    if x.dtype == dtype:
        return x
    if x.dtype.itemsize != dtype.itemsize:
        raise InputError(f"the bits of {x.dtype} cannot be read as {dtype}, which has another width.")
    if x.is_constant:
        return constant(value_of(x).view(dtype))
    if format_of(x.dtype) or format_of(dtype):
        raise UnsupportedError(f"a GPU does not hold the bits of {x.dtype} and {dtype} as they are.")
    width, bits = _BITS.get(dtype.itemsize, ("", dtype))
    if x.dtype.kind == "f":
        return cast(emit(Elementwise(function=f"bits_of_{width}"), (x,), x.shape, bits), dtype)
    if dtype.kind == "f":
        return emit(Elementwise(function=f"{width}_of_bits"), (cast(x, bits),), x.shape, dtype)
    return cast(x, dtype)


def for_sums(x: Node) -> Node:
    return cast(x, summed(x.dtype)) if x.dtype.kind == "f" else x


def in_float32(decompose: Callable[..., Node]) -> Callable[..., Node]:
    """For a decomposition that, like its kernel, computes on float16 in float32."""

    def widened(self: Primitive, node: Node, *inputs: Node) -> Node:
        return cast(decompose(self, node, *(cast(x, FLOAT32) if x.dtype == FLOAT16 else x for x in inputs)), node.dtype)

    return widened


def floating(name: str, x: Node) -> Node:
    if x.dtype.kind != "f":
        raise InputError(f"{name} needs floating-point values, not {x.dtype}.")
    return x


def promote(*operands: Operand) -> list[Node]:
    """Bring operands to one dtype. Floats win over integers without growing, and Python numbers give way."""
    nodes = [x for x in operands if isinstance(x, Node)]
    if len(nodes) == len(operands) and len({x.dtype for x in nodes}) == 1:
        return nodes
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Node | np.ndarray)]
    tensors = [as_tensor(operand, _common(dtypes) if dtypes else None) for operand in operands]
    dtype = _common([x.dtype for x in tensors])
    return [cast(x, dtype) for x in tensors]


def _common(dtypes: list[DType]) -> DType:
    return np.result_type(*([dtype for dtype in dtypes if dtype.kind == "f"] or dtypes))


class Elementwise(Pointwise):
    """`function` is a row of the scalar table."""

    function: str

    is_arithmetic = may_expand = True
    prominence, light_cost = 6, 2

    @property
    def label(self) -> str:
        return self.function

    @property
    def may_overflow(self) -> bool:
        return self.function not in ("where", "maximum", "minimum", "negative", "abs", "double_of_bits")

    @property
    def may_jump(self) -> bool:
        return self.function in ("round", "floor", "ceil", "sign")

    def evaluate(self, node: Node, shape: tuple[int, ...], *operands: Array) -> Array:
        return SCALARS[self.function].numpy(*map(computable, operands))

    def on_sizes(self, node: Node, values: Sequence[Array]) -> Any:
        # Each comparison records a guard. That suits a shape, but a mask such as `range(n) < count` would fix count.
        rules = ON_TRUTHS if node.inputs[-1].dtype.kind == "b" else ON_SIZES
        if self.function not in rules or (node.dtype.kind == "b" and node.size > _LARGEST_SHAPE):
            return None
        if not _holds_for_zero(self.function, values):
            return None
        found = np.frompyfunc(rules[self.function], len(values), 1)(*(value.astype(object) for value in values))
        return None if any(size is None for size in np.asarray(found, object).flat) else found

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range | None:
        return ON_RANGES[self.function](*operands) if self.function in ON_RANGES and node.dtype.kind != "b" else None

    def flops(self, node: Node) -> Dim:
        return node.size


def _holds_for_zero(function: str, values: Sequence[Array]) -> bool:
    """Whether folding is right for a count that is 0, though its bounds say otherwise. Expand compares with -1."""
    if function in ("add", "subtract", "multiply", "where") or not any(may_be_zero(x) for v in values for x in v.flat):
        return True
    return function == "equal" and all(not isinstance(x, Int) and x < 0 for x in values[1].flat)


def elementwise(function: str, *operands: Operand) -> Node:
    """Apply a row of the scalar table, with NumPy's broadcasting."""
    scalar = SCALARS[function]
    if function == "where":
        inputs = [cast(as_tensor(operands[0]), BOOL), *promote(*operands[1:])]
    elif scalar.compares and _mixes_signs(operands):
        return _compared_across_signs(function, *map(as_tensor, operands))
    else:
        inputs = promote(*operands)
    dtype = inputs[-1].dtype
    if not scalar.takes(kind_of(dtype)):
        if dtype.kind == "f" or scalar.floats is None or scalar.integers is not None:
            raise InputError(f"{function} is not defined for {dtype}.")
        return elementwise(function, *(cast(x, FLOAT32) for x in inputs))
    shape = broadcast_shapes(*(x.shape for x in inputs))
    if (simpler := _simplified(function, inputs)) is not None:
        return broadcast_to(simpler, shape)
    inputs = [aligned(x.inputs[0] if _implied(x, inputs) else x, shape) for x in inputs]
    return emit(Elementwise(function=function), inputs, shape, BOOL if scalar.compares else dtype)


def _mixes_signs(operands: Sequence[Operand]) -> bool:
    """Whether the operands are a uint64 and a signed integer, which no dtype holds both of."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Node)]
    return UINT64 in dtypes and any(dtype.kind == "i" for dtype in dtypes)


def _compared_across_signs(function: str, a: Node, b: Node) -> Node:
    if_negative = a.dtype.kind == "i" and function != "equal"
    return where(
        (b if a.dtype == UINT64 else a) < 0, if_negative, elementwise(function, cast(a, UINT64), cast(b, UINT64))
    )


def _implied(x: Node, operands: list[Node]) -> bool:
    """Whether a broadcast would happen anyway, because another operand has the full shape."""
    return x.is_a(Broadcast) and any(
        not other.is_a(Broadcast) and same_shape(other.shape, x.shape) for other in operands
    )


def _simplified(function: str, inputs: list[Node]) -> Node | None:
    first, last = scalar_of(inputs[0]), scalar_of(inputs[-1])
    if first is None and last is None:
        return None
    if function == "where" and first is not None:
        return inputs[1 if first else 2]
    if _is_neutral(function, last):
        return inputs[0]
    if function in ("add", "multiply") and _is_neutral(function, first):
        return inputs[1]
    if function == "power" and last in (2, 3):
        return inputs[0] * inputs[0] if last == 2 else inputs[0] * inputs[0] * inputs[0]
    if function == "power" and last == 0.5:
        return elementwise("sqrt", inputs[0])
    return None


def _is_neutral(function: str, number: float | None) -> bool:
    if number is None or number != _NEUTRAL.get(function):
        return False
    return not isinstance(number, float) or math.copysign(1, number) == math.copysign(1, _NEUTRAL[function])


def where(condition: Operand, a: Operand, b: Operand) -> Node:
    return elementwise("where", condition, a, b)


def equal(a: Operand, b: Operand) -> Node:
    return elementwise("equal", a, b)


def maximum(a: Operand, b: Operand) -> Node:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Node:
    return elementwise("minimum", a, b)


def clip(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def range_length(start: float, stop: float, step: float) -> int:
    """How many steps it takes, which is negative if they lead away."""
    if step == 0 or not math.isfinite(steps := (stop - start) / step):
        raise InputError(f"a range from {start} to {stop} in steps of {step} has no end.")
    return math.ceil(steps)


def floor_divide(a: Operand, b: Operand) -> Node:
    """NumPy's `//`. A float's comes from the exact remainder, as `1 / 0.1` rounds up to 10."""
    a, b = promote(a, b)
    if a.dtype.kind != "f":
        return elementwise("floor_divide", a, b)
    x, y = (cast(operand, summed(a.dtype)) for operand in (a, b))
    rest = elementwise("fmod", x, y)
    near = (x - rest) / y - cast(cast(rest, BOOL) & ((rest < 0) ^ (y < 0)), x.dtype)
    whole = elementwise("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return cast(where(equal(y, 0), x / y, where(equal(near, 0), x / y * 0, whole)), a.dtype)


def floored_quotient(a: Operand, b: Operand) -> Node:
    """TensorFlow's FloorDiv, which is NumPy's but for infinities."""
    a, b = promote(a, b)
    if a.dtype.kind != "f":
        return floor_divide(a, b)
    return where(elementwise("isinf", a) | elementwise("isinf", b), a / b, floor_divide(a, b))


OPERATORS["elementwise"] = elementwise
