"""Elementwise arithmetic and reductions."""

import math
from collections.abc import Sequence

import numpy as np

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph import is_one, neutral
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32, INT64, UINT64, DType, format_of, kind_of, summed
from anygpu.graph.expr import SCALARS, Dim, product
from anygpu.graph.ir.core import Operand, as_tensor, constant, emit, normal_axes, normal_axis, scalar_of
from anygpu.graph.ir.reads import value_of
from anygpu.graph.ir.views import aligned, broadcast_shapes, broadcast_to, full, moveaxis, squeeze
from anygpu.graph.node import OPERATORS, Node

Axes = int | Sequence[int] | None

# Adding +0.0 changes -0.0.
_NEUTRAL = {"add": -0.0, "subtract": 0.0, "multiply": 1, "divide": 1, "floor_divide": 1, "power": 1}
_BITS = {2: ("half", np.dtype(np.uint16)), 4: ("single", INT32), 8: ("double", INT64)}


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else emit("cast", (x,), x.shape, dtype)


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
        return cast(emit("elementwise", (x,), x.shape, bits, function=f"bits_of_{width}"), dtype)
    if dtype.kind == "f":
        return emit("elementwise", (cast(x, bits),), x.shape, dtype, function=f"{width}_of_bits")
    return cast(x, dtype)


def promote(*operands: Operand) -> list[Node]:
    """Bring operands to one dtype. Floats win over integers without growing, and Python numbers give way."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Node | np.ndarray)]
    tensors = [as_tensor(operand, _common(dtypes) if dtypes else None) for operand in operands]
    dtype = _common([x.dtype for x in tensors])
    return [cast(x, dtype) for x in tensors]


def _common(dtypes: list[DType]) -> DType:
    return np.result_type(*([dtype for dtype in dtypes if dtype.kind == "f"] or dtypes))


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
    return emit("elementwise", inputs, shape, BOOL if scalar.compares else dtype, function=function)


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
    return x.op == "broadcast" and any(other.op != "broadcast" and other.shape == x.shape for other in operands)


def _simplified(function: str, inputs: list[Node]) -> Node | None:
    first, last = scalar_of(inputs[0]), scalar_of(inputs[-1])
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


def reduce(kind: str, x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    """`kind` is sum, mean, prod, max or min. On booleans, max is "any" and min is "all"."""
    reduced = normal_axes(axes, x.ndim)
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    count: Dim = product(x.shape[axis] for axis in reduced)
    if count == 0:
        result = full(shape, math.nan if kind == "mean" and x.dtype.kind == "f" else neutral(kind, x.dtype), x.dtype)
    elif is_one(count):
        result = x
    elif x.dtype == BOOL:
        result = cast(reduce(kind, cast(x, INT64), reduced, True), BOOL)
    elif kind == "mean" and x.dtype.kind != "f":
        total = reduce("sum", cast(x, UINT64 if x.dtype == UINT64 else INT64), reduced, True)
        result = cast(total / count, x.dtype)
    else:
        result = emit("reduce", (x,), shape, x.dtype, kind=kind, axes=reduced)
    return result if keepdims else squeeze(result, reduced)


def arg_reduce(kind: str, x: Node, axis: int, keepdims: bool = False) -> Node:
    """Where the first largest (`max`) or smallest (`min`) value is."""
    axis = normal_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise InputError(f"arg{kind}: axis {axis} of shape {x.shape} is empty.")
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    result = emit("arg_reduce", (_ordered(x),), shape, INT64, kind=kind, axes=(axis,))
    return result if keepdims else squeeze(result, axis)


def scan(kind: str, x: Node, axis: int) -> Node:
    """The running `sum` or `prod`, each element included."""
    rows = moveaxis(_ordered(x), axis, -1)
    return moveaxis(emit("scan", (rows,), rows.shape, rows.dtype, kind=kind), -1, axis)


def argsort(x: Node, k: Dim, axis: int = -1, largest: bool = True) -> Node:
    """Where the k largest or smallest values are, best first. Ties go to the lower index; NaN is largest."""
    rows = moveaxis(_ordered(x), axis, -1)
    if not 0 <= k <= rows.shape[-1]:
        raise InputError(f"topk: k is {k}, but axis {axis} of shape {x.shape} has {rows.shape[-1]} entries.")
    return moveaxis(emit("argsort", (rows,), (*rows.shape[:-1], k), INT64, largest=largest), -1, axis)


def _ordered(x: Node) -> Node:
    return cast(x, INT64) if x.dtype == BOOL else x


OPERATORS["elementwise"] = elementwise
