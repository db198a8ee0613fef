"""Elementwise arithmetic and comparisons. An operand may be a Python number wherever the schema says tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu.frontends import common as shared
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.values import Complex, Scalar, as_complex, computed, operand, rounded, widened
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, DType, highest, lowest

_FLOATING = {
    **{name: name for name in ("sqrt", "rsqrt", "expm1", "log", "log1p", "log2", "log10", "erf", "sigmoid", "relu")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "round")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "bitwise_not": "not",
}
_BINARY = {
    ("atan2",): "arctan2",
    ("maximum",): "maximum",
    ("minimum",): "minimum",
    ("fmod.Tensor", "fmod.Scalar"): "fmod",
    ("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"): "mod",
    ("pow.Tensor_Tensor", "pow.Scalar"): "power",
    **{tuple(f"bitwise_{row}.{kind}" for kind in ("Tensor", "Scalar")): row for row in ("and", "or", "xor")},
    **{
        (*(f"bitwise_{side}_shift.Tensor{kind}" for kind in ("", "_Scalar")), f"{dunder}.Tensor", f"{dunder}.Scalar"): (
            f"{side}_shift"
        )
        for side, dunder in (("left", "__lshift__"), ("right", "__rshift__"))
    },
}
_COMPARISONS: dict[str, Callable[[Node, Node], Node]] = {
    "eq": ir.equal,
    "ne": shared.not_equal,
    "lt": shared.binary("less"),
    "le": shared.binary("less_equal"),
    "gt": shared.greater,
    "ge": shared.greater_equal,
}
# The fit of erfc(x) * exp(x^2) in Numerical Recipes, whose relative error is below 1.2e-7. The highest power is first.
_ERFC = (0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196, 1.00002368)

Operand = Scalar | Complex | complex


def _unary(row: str) -> Callable[..., Node]:
    def apply(x: Node, *, dtype: DType) -> Node:
        return ir.elementwise(row, ir.cast(x, dtype))

    return apply


def _binary(row: str) -> Callable[..., Node]:
    def apply(a: Scalar, b: Scalar, *, dtype: DType) -> Node:
        return ir.elementwise(row, operand(a, dtype), operand(b, dtype))

    return apply


def _comparison(function: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    def apply(a: Scalar, b: Scalar, *, common: DType) -> Node:
        return function(_promoted(a, common), _promoted(b, common))

    return apply


def _promoted(x: Scalar, common: DType) -> Node:
    """A number is rounded to the dtype of the tensor that it meets."""
    if isinstance(x, Node) and x.ndim and x.dtype == computed(common):
        return x
    return widened(rounded(operand(x, computed(common)), common))


def _logical(row: str) -> Callable[..., Node]:
    return lambda a, b: ir.elementwise(row, ir.cast(a, BOOL), ir.cast(b, BOOL))


for _name, _row in _FLOATING.items():
    operator(_name)(_unary(_row))
for _names, _row in _BINARY.items():
    operator(*_names)(_binary(_row))
for _name, _function in _COMPARISONS.items():
    operator(f"{_name}.Tensor", f"{_name}.Scalar")(_comparison(_function))
for _name in ("and", "or", "xor"):
    operator(f"logical_{_name}")(_logical(_name))
for _name in ("isnan", "isinf"):
    operator(_name)(shared.unary(_name))


def _has_complex(*values: Operand) -> bool:
    return any(isinstance(x, Complex | complex) for x in values)


def _summed(row: str, a: Any, b: Any, alpha: Scalar, dtype: DType) -> Node | Complex:
    if not (isinstance(alpha, int | float) and alpha == 1):
        b = multiply(b, alpha, dtype=dtype)
    if not _has_complex(a, b):
        return ir.elementwise(row, operand(a, dtype), operand(b, dtype))
    x, y = as_complex(a, dtype), as_complex(b, dtype)
    return Complex(ir.elementwise(row, x.real, y.real), ir.elementwise(row, x.imag, y.imag))


@operator("add.Tensor", "add.Scalar", takes_complex=True)
def add(a: Operand, b: Operand, alpha: Scalar, *, dtype: DType) -> Node | Complex:
    return _summed("add", a, b, alpha, dtype)


@operator("sub.Tensor", "sub.Scalar", takes_complex=True)
def subtract(a: Operand, b: Operand, alpha: Scalar, *, dtype: DType) -> Node | Complex:
    return _summed("subtract", a, b, alpha, dtype)


@operator("mul.Tensor", "mul.Scalar", takes_complex=True)
def multiply(a: Any, b: Any, *, dtype: DType) -> Any:
    if not _has_complex(a, b):
        return operand(a, dtype) * operand(b, dtype)
    x, y = as_complex(a, dtype), as_complex(b, dtype)
    return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@operator("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", takes_complex=True)
def divide(a: Any, b: Any, rounding_mode: str | None = None, *, dtype: DType) -> Node | Complex:
    if _has_complex(a, b):
        y = as_complex(b, dtype)
        size = absolute(y)
        turned = multiply(a, Complex(y.real / size, -y.imag / size), dtype=dtype)
        return Complex(turned.real / size, turned.imag / size)
    a, b = operand(a, dtype), operand(b, dtype)
    return ir.floor_divide(a, b) if rounding_mode == "floor" else truncate(a / b) if rounding_mode else a / b


@operator("pow.Tensor_Scalar")
def power(x: Node, exponent: Scalar, *, dtype: DType) -> Node:
    x = ir.cast(x, dtype)
    if dtype.kind == "f" and isinstance(exponent, int | float) and exponent in (-0.5, -1, -2):
        return ir.elementwise("rsqrt", x) if exponent == -0.5 else 1 / x**-exponent
    return x ** operand(exponent, dtype)


@operator("neg", takes_complex=True)
def negative(x: Node | Complex) -> Node | Complex:
    return x.mapped(Node.__neg__) if isinstance(x, Complex) else -x


@operator("abs", takes_complex=True)
def absolute(x: Node | Complex) -> Node:
    return hypot(x.real, x.imag, dtype=x.real.dtype) if isinstance(x, Complex) else ir.elementwise("abs", x)


@operator("hypot")
def hypot(a: Node, b: Node, *, dtype: DType) -> Node:
    """Without squaring anything that might overflow."""
    a, b = (ir.elementwise("abs", ir.cast(x, dtype)) for x in (a, b))
    large, small = ir.maximum(a, b), ir.minimum(a, b)
    size = large * ir.elementwise("sqrt", 1 + (small / large) ** 2)
    return ir.where(
        ir.elementwise("isinf", a) | ir.elementwise("isinf", b), math.inf, ir.where(ir.equal(large, 0), 0, size)
    )


@operator("exp", takes_complex=True)
def exp(x: Node | Complex, *, dtype: DType) -> Node | Complex:
    return (
        polar(ir.elementwise("exp", x.real), x.imag)
        if isinstance(x, Complex)
        else ir.elementwise("exp", ir.cast(x, dtype))
    )


@operator("polar", takes_complex=True)
def polar(size: Node, angle: Node) -> Complex:
    return Complex(size * ir.elementwise("cos", angle), size * ir.elementwise("sin", angle))


@operator("exp2")
def exp2(x: Node, *, dtype: DType) -> Node:
    return 2.0 ** ir.cast(x, dtype)


@operator("ldexp.Tensor")
def ldexp(x: Node, exponent: Node, *, dtype: DType) -> Node:
    return ir.cast(x, dtype) * exp2(exponent, dtype=dtype)


@operator("erfc")
def erfc(x: Node, *, dtype: DType) -> Node:
    x = ir.cast(x, dtype)
    if dtype.itemsize > 4:
        return 1 - ir.elementwise("erf", x)
    t = 2 / (2 + ir.elementwise("abs", x))
    total = t * _ERFC[0]
    for coefficient in _ERFC[1:]:
        total = t * (total + coefficient)
    tail = t * ir.elementwise("exp", total - 1.26551223 - x * x)
    return ir.where(x < 0, 2 - tail, tail)


@operator("reciprocal")
def reciprocal(x: Node, *, dtype: DType) -> Node:
    return 1 / ir.cast(x, dtype)


@operator("sign")
def sign(x: Node) -> Node:
    """That of NaN is 0."""
    return x if x.dtype == BOOL else ir.cast(x > 0, x.dtype) - ir.cast(x < 0, x.dtype)


@operator("signbit")
def signbit(x: Node) -> Node:
    return (ir.bit_cast(x, np.dtype(f"i{x.dtype.itemsize}")) if x.dtype.kind == "f" else x) < 0


@operator("copysign.Tensor", "copysign.Scalar")
def copysign(x: Node, sign: Scalar, *, dtype: DType) -> Node:
    size = ir.elementwise("abs", ir.cast(x, dtype))
    return ir.where(signbit(operand(sign, dtype)), -size, size)


@operator("trunc")
def truncate(x: Node) -> Node:
    return ir.where(x < 0, ir.elementwise("ceil", x), ir.elementwise("floor", x)) if x.dtype.kind == "f" else x


@operator("round.decimals")
def round_to(x: Node, decimals: int) -> Node:
    scale = 10.0 ** abs(decimals)
    return ir.elementwise("round", x * scale) / scale if decimals >= 0 else ir.elementwise("round", x / scale) * scale


@operator("fmax")
def fmax(a: Node, b: Node, *, dtype: DType) -> Node:
    return _skipping_nan("maximum", ir.cast(a, dtype), ir.cast(b, dtype))


@operator("fmin")
def fmin(a: Node, b: Node, *, dtype: DType) -> Node:
    return _skipping_nan("minimum", ir.cast(a, dtype), ir.cast(b, dtype))


def _skipping_nan(row: str, a: Node, b: Node) -> Node:
    return ir.where(ir.elementwise("isnan", a), b, ir.where(ir.elementwise("isnan", b), a, ir.elementwise(row, a, b)))


@operator("logical_not")
def logical_not(x: Node) -> Node:
    return ~ir.cast(x, BOOL)


@operator("clamp", "clamp.Tensor", "hardtanh")
def clamp(x: Node, low: Scalar | None, high: Scalar | None, *, dtype: DType) -> Node:
    def bound(value: Scalar | None) -> Node | None:
        if isinstance(value, int) and dtype.kind in "iu":
            value = min(max(value, lowest(dtype)), highest(dtype))
        return None if value is None else operand(value, dtype)

    return ir.clip(ir.cast(x, dtype), bound(low), bound(high))


@operator("where.self", takes_complex=True)
def where(condition: Node, a: Any, b: Any, *, dtype: DType) -> Node | Complex:
    if _has_complex(a, b):
        x, y = as_complex(a, dtype), as_complex(b, dtype)
        return Complex(ir.where(condition, x.real, y.real), ir.where(condition, x.imag, y.imag))
    return ir.where(condition, operand(a, dtype), operand(b, dtype))
