"""Elementwise operations and products, under NumPy's names."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anygpu.api.tensors.arguments import as_dtype
from anygpu.api.tensors.core import Operand, Tensor, apply, as_tensor
from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, FLOAT32, INT64, DType

__all__ = [
    "abs", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "astype", "bitwise_and",
    "bitwise_or", "bitwise_xor", "ceil", "clip", "cos", "cosh", "divide", "einsum", "equal", "erf", "exp", "expm1",
    "floor", "floor_divide", "fmod", "gelu", "greater", "greater_equal", "hypot", "invert", "isfinite", "isinf",
    "isnan", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10", "logical_and", "logical_not",
    "logical_or", "logical_xor", "matmul", "maximum", "minimum", "mod", "multiply", "negative", "not_equal", "power",
    "reciprocal", "relu", "remainder", "right_shift", "round", "rsqrt", "sigmoid", "sign", "silu", "sin", "sinh",
    "softplus", "sqrt", "square", "subtract", "tan", "tanh", "where",
]  # fmt: skip

# What operators and NumPy's own ufuncs come to.
UFUNCS: dict[str, Callable[..., Tensor]] = {}

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def floating(x: Node) -> Node:
    return x if x.dtype.kind == "f" else ir.cast(x, FLOAT32)


def typed(name: str, operands: Sequence[Operand]) -> list[Tensor]:
    """Python's numbers take the dtype of the other operands, where that is of their kind or above it."""
    tensors = {at: as_tensor(name, x) for at, x in enumerate(operands) if not _is_number(x)}
    dtypes = [x.dtype for x in tensors.values()]
    like = np.result_type(*([dtype for dtype in dtypes if dtype.kind == "f"] or dtypes or [BOOL]))
    return [tensors[at] if at in tensors else _number(name, x, like) for at, x in enumerate(operands)]


def _is_number(operand: Any) -> bool:
    return isinstance(operand, int | float)


def _number(name: str, number: Any, like: DType) -> Tensor:
    if isinstance(number, int) and number.bit_length() > 128:
        raise InputError(f"{name}: an integer of {number.bit_length()} bits fits no dtype.")
    if like.kind == "f" or isinstance(number, float) or name == "divide":
        with np.errstate(over="ignore"):
            return as_tensor(name, np.asarray(float(number), like if like.kind == "f" else FLOAT32))
    if isinstance(number, bool):
        return as_tensor(name, number)
    dtype = INT64 if like == BOOL else like
    limits = np.iinfo(dtype)
    if limits.min <= number <= limits.max:
        return as_tensor(name, np.asarray(number, dtype))
    if name in _COMPARISONS:
        return as_tensor(name, number)
    raise InputError(f"{name}: {number} does not fit in {dtype}. Convert the tensor first, with astype.")


def _meaning(row: str | Callable[..., Node]) -> Callable[..., Node]:
    return functools.partial(ir.elementwise, row) if isinstance(row, str) else row


def _named(name: str, function: Callable[..., Tensor]) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise {name}."
    UFUNCS[name] = function


def _unary(name: str, row: str | Callable[..., Node] | None = None) -> Callable[[Operand], Tensor]:
    meaning = _meaning(row or name)

    def function(x: Operand) -> Tensor:
        return apply(name, meaning, x)

    _named(name, function)
    return function


def _binary(name: str, row: str | Callable[..., Node] | None = None) -> Callable[[Operand, Operand], Tensor]:
    meaning = _meaning(row or name)

    def function(a: Operand, b: Operand) -> Tensor:
        return apply(name, meaning, *typed(name, (a, b)))

    _named(name, function)
    return function


def _truth(x: Node) -> Node:
    return ir.cast(x, BOOL)


def _divide(a: Node, b: Node) -> Node:
    a, b = ir.promote(a, b)
    return floating(a) / floating(b)


def _hypot(a: Node, b: Node) -> Node:
    """Scaled by a power of two, so that the squares neither overflow nor vanish."""
    x, y = (ir.elementwise("abs", floating(side)) for side in ir.promote(a, b))
    larger, dtype = ir.cast(ir.maximum(x, y), FLOAT32), x.dtype
    scale = ir.where(larger > 1e18, 2.0**-70, ir.where(larger < 1e-18, 2.0**70, 1.0))
    root = ir.elementwise("sqrt", (x * scale) ** 2 + (y * scale) ** 2) / scale
    return ir.cast(ir.where(ir.elementwise("isinf", x) | ir.elementwise("isinf", y), np.inf, root), dtype)


negative = _unary("negative")
abs = _unary("absolute", "abs")
sign = _unary("sign")
floor = _unary("floor")
ceil = _unary("ceil")
round = _unary("rint", "round")
square = _unary("square", lambda x: x * x)
reciprocal = _unary("reciprocal", lambda x: 1 / floating(x))
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
exp = _unary("exp")
expm1 = _unary("expm1")
log = _unary("log")
log1p = _unary("log1p")
log2 = _unary("log2")
log10 = _unary("log10")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
arcsin = _unary("arcsin")
arccos = _unary("arccos")
arctan = _unary("arctan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
arcsinh = _unary("arcsinh")
arccosh = _unary("arccosh")
arctanh = _unary("arctanh")
erf = _unary("erf")
relu = _unary("relu")
sigmoid = _unary("sigmoid")
softplus = _unary("softplus")
gelu = _unary("gelu")
silu = _unary("silu", lambda x: x * ir.elementwise("sigmoid", x))
isnan = _unary("isnan")
isinf = _unary("isinf")
isfinite = _unary("isfinite", lambda x: ~(ir.elementwise("isnan", x) | ir.elementwise("isinf", x)))
invert = _unary("invert", "not")
logical_not = _unary("logical_not", lambda x: ~_truth(x))

add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide", _divide)
floor_divide = _binary("floor_divide", ir.floor_divide)
remainder = mod = _binary("remainder", "mod")
fmod = _binary("fmod")
maximum = _binary("maximum")
minimum = _binary("minimum")
arctan2 = _binary("arctan2")
hypot = _binary("hypot", _hypot)
equal = _binary("equal")
not_equal = _binary("not_equal", lambda a, b: ~ir.equal(a, b))
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater", lambda a, b: b < a)
greater_equal = _binary("greater_equal", lambda a, b: b <= a)
bitwise_and = _binary("bitwise_and", "and")
bitwise_or = _binary("bitwise_or", "or")
bitwise_xor = _binary("bitwise_xor", "xor")
left_shift = _binary("left_shift")
right_shift = _binary("right_shift")
logical_and = _binary("logical_and", lambda a, b: _truth(a) & _truth(b))
logical_or = _binary("logical_or", lambda a, b: _truth(a) | _truth(b))
logical_xor = _binary("logical_xor", lambda a, b: _truth(a) ^ _truth(b))

_raise = _meaning("power")


def power(a: Operand, b: Operand) -> Tensor:
    """Elementwise power."""
    # The compiler has cheaper and more exact forms of these.
    if isinstance(b, int | float) and b in (0.5, 2, 3):
        return apply("power", _fixed_power, a, exponent=float(b) if isinstance(b, float) else b)
    return apply("power", _raise, *typed("power", (a, b)))


def _fixed_power(x: Node, exponent: float) -> Node:
    return x**exponent


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere."""
    return apply("where", ir.where, condition, *typed("where", (a, b)))


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit values from below, above or both."""
    result = as_tensor("clip", x)
    if result.dtype.kind in "iu":
        limits = np.iinfo(result.dtype)
        min = builtins.max(min, limits.min) if isinstance(min, int) else min
        max = builtins.min(max, limits.max) if isinstance(max, int) else max
    result = result if min is None else maximum(result, min)
    return result if max is None else minimum(result, max)


def astype(x: Operand, dtype: DTypeLike) -> Tensor:
    """Convert. Floats become integers by dropping their fraction."""
    return cast(as_tensor("astype", x), as_dtype("astype", dtype))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Unlike `astype`, this keeps float64, which a model may take."""
    return x if x.dtype == dtype else apply("astype", ir.cast, x, dtype=dtype)


def matmul(a: Operand, b: Operand) -> Tensor:
    """The product of matrices or vectors, with leading axes broadcast."""
    return apply("matmul", ir.matmul, a, b)


def einsum(equation: str, *operands: Operand) -> Tensor:
    """Sums of products, in Einstein's notation."""
    if not isinstance(equation, str) or not operands:
        raise InputError('einsum: needs an equation, such as "ij,jk->ik", and then its operands.')
    return apply("einsum", _einsum, *operands, equation=equation)


def _einsum(*operands: Node, equation: str) -> Node:
    return ir.einsum(equation, *operands)


UFUNCS |= {"power": power, "matmul": matmul}
