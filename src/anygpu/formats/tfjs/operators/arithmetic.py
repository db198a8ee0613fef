"""Elementwise operators."""

import functools
from collections.abc import Callable

from anygpu import operations as ops
from anygpu.dtypes import BOOL
from anygpu.formats.tfjs.attributes import DataType
from anygpu.formats.tfjs.operators.operands import Layout, along_channels, as_float
from anygpu.formats.tfjs.registry import operator
from anygpu.formats.tfjs.values import Complex
from anygpu.operations import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1", "Floor", "Log", "Log1p")},
    **{name: name.lower() for name in ("IsInf", "IsNan", "Relu", "Round", "Rsqrt", "Sigmoid", "Sign", "Sin", "Sinh")},
    **{name: name.lower() for name in ("Softplus", "Sqrt", "Tan", "Tanh")},
    **{name: f"arc{name[1:]}" for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh")},
    "LogicalNot": "not",
}
_BINARY = {
    "Atan2": "arctan2",
    "BitwiseAnd": "and",
    "Equal": "equal",
    "FloorMod": "mod",
    "Less": "less",
    "LessEqual": "less_equal",
    "LogicalAnd": "and",
    "LogicalOr": "or",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Mod": "mod",
    "Pow": "power",
}


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        return ops.elementwise(function, x)

    return apply


def _binary(function: str) -> Callable[[Tensor, Tensor], Tensor]:
    def apply(a: Tensor, b: Tensor) -> Tensor:
        return ops.elementwise(function, a, b)

    return apply


for _name, _function in _UNARY.items():
    operator(_name)(_unary(_function))
for _name, _function in _BINARY.items():
    operator(_name)(_binary(_function))


@operator("Add", "AddV2", "AddN", linear=True)
def add(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(Tensor.__add__, others, first)


@operator("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, *, data_format: Layout = "NHWC") -> Tensor:
    return x + along_channels(bias, x, data_format)


@operator("Sub", linear=True)
def subtract(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@operator("Neg", linear=True)
def negative(x: Tensor) -> Tensor:
    return -x


@operator("Mul")
def multiply(a: Tensor | Complex, b: Tensor | Complex) -> Tensor | Complex:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a * b
    a, b = as_complex(a), as_complex(b)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@operator("Div", "RealDiv")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if "f" in (a.dtype.kind, b.dtype.kind) else ops.floor_divide(a, b)


@operator("DivNoNan")
def divide_or_zero(a: Tensor, b: Tensor) -> Tensor:
    return ops.where(ops.equal(b, 0), 0, divide(a, b))


@operator("FloorDiv")
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return ops.floored_quotient(a, b)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / as_float(x)


@operator("Square")
def square(x: Tensor) -> Tensor:
    return x * x


@operator("SquaredDifference")
def squared_difference(a: Tensor, b: Tensor) -> Tensor:
    return square(a - b)


@operator("ClipByValue")
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ops.clip(x, low, high)


@operator("Relu6")
def relu6(x: Tensor) -> Tensor:
    return ops.clip(x, 0, 6)


@operator("Elu")
def elu(x: Tensor) -> Tensor:
    return ops.elu(x)


@operator("Selu")
def selu(x: Tensor) -> Tensor:
    return _SELU_SCALE * ops.elu(x, _SELU_ALPHA)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return ops.leaky_relu(x, alpha)


@operator("Prelu")
def prelu(x: Tensor, alpha: Tensor) -> Tensor:
    return ops.leaky_relu(x, alpha)


@operator("IsFinite")
def is_finite(x: Tensor) -> Tensor:
    return ~(ops.elementwise("isnan", x) | ops.elementwise("isinf", x))


@operator("NotEqual")
def not_equal(a: Tensor, b: Tensor) -> Tensor:
    return ~ops.equal(a, b)


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return b < a


@operator("GreaterEqual")
def greater_equal(a: Tensor, b: Tensor) -> Tensor:
    return b <= a


@operator("Select")
def select_rows(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A vector of conditions chooses along the first axis."""
    if condition.ndim == 1 and a.ndim > 1 and condition.shape[0] == a.shape[0]:
        condition = ops.reshape(condition, condition.shape + (1,) * (a.ndim - 1))
    return ops.where(condition, a, b)


@operator("SelectV2")
def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(condition, a, b)


@operator("Cast")
def cast(x: Tensor | Complex, *, DstT: DataType, Truncate: bool = False) -> Tensor | Complex:
    """`Truncate` is about narrower floats, which do not exist here."""
    if DstT.name.startswith("complex"):
        return as_complex(x)
    real = x.real if isinstance(x, Complex) else x
    return ~ops.equal(real, 0) if DstT.dtype == BOOL != real.dtype else ops.cast(real, DstT.dtype)


def as_complex(x: Tensor | Complex) -> Complex:
    return x if isinstance(x, Complex) else Complex(as_float(x), ops.full(x.shape, 0, as_float(x).dtype))
