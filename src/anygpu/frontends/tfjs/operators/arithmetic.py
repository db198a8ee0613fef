"""Elementwise operators."""

from anygpu.frontends import common
from anygpu.frontends.tfjs.attributes import DataType
from anygpu.frontends.tfjs.operators.operands import Layout, along_channels, as_float
from anygpu.frontends.tfjs.registry import operator
from anygpu.frontends.tfjs.values import Complex
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL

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


for _name, _function in _UNARY.items():
    operator(_name)(common.unary(_function))
for _name, _function in _BINARY.items():
    operator(_name)(common.binary(_function))

operator("Add", "AddV2", "AddN", linear=True)(common.add)
operator("Square")(common.square)
operator("SquaredDifference")(common.squared_difference)
operator("NotEqual")(common.not_equal)
operator("FloorDiv")(common.floor_divide)
operator("Greater")(common.greater)
operator("GreaterEqual")(common.greater_equal)
operator("SelectV2")(common.where)
operator("Relu6")(common.relu6)
operator("Elu")(common.elu)


@operator("BiasAdd")
def bias_add(x: Node, bias: Node, *, data_format: Layout = "NHWC") -> Node:
    return x + along_channels(bias, x, data_format)


@operator("Sub", linear=True)
def subtract(a: Node, b: Node) -> Node:
    return a - b


@operator("Neg", linear=True)
def negative(x: Node) -> Node:
    return -x


@operator("Mul")
def multiply(a: Node | Complex, b: Node | Complex) -> Node | Complex:
    if isinstance(a, Node) and isinstance(b, Node):
        return a * b
    a, b = as_complex(a), as_complex(b)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@operator("Div", "RealDiv")
def divide(a: Node, b: Node) -> Node:
    return a / b if "f" in (a.dtype.kind, b.dtype.kind) else ir.floor_divide(a, b)


@operator("DivNoNan")
def divide_or_zero(a: Node, b: Node) -> Node:
    return ir.where(ir.equal(b, 0), 0, divide(a, b))


@operator("Reciprocal")
def reciprocal(x: Node) -> Node:
    return 1 / as_float(x)


@operator("ClipByValue")
def clip(x: Node, low: Node, high: Node) -> Node:
    return ir.clip(x, low, high)


@operator("Selu")
def selu(x: Node) -> Node:
    return _SELU_SCALE * ir.elu(x, _SELU_ALPHA)


@operator("LeakyRelu")
def leaky_relu(x: Node, *, alpha: float = 0.2) -> Node:
    return ir.leaky_relu(x, alpha)


@operator("Prelu")
def prelu(x: Node, alpha: Node) -> Node:
    return ir.leaky_relu(x, alpha)


@operator("IsFinite")
def is_finite(x: Node) -> Node:
    return ~(ir.elementwise("isnan", x) | ir.elementwise("isinf", x))


@operator("Select")
def select_rows(condition: Node, a: Node, b: Node) -> Node:
    """A vector of conditions chooses along the first axis."""
    if condition.ndim == 1 and a.ndim > 1 and condition.shape[0] == a.shape[0]:
        condition = ir.reshape(condition, condition.shape + (1,) * (a.ndim - 1))
    return ir.where(condition, a, b)


@operator("Cast")
def cast(x: Node | Complex, *, DstT: DataType, Truncate: bool = False) -> Node | Complex:
    """`Truncate` is about narrower floats, which do not exist here."""
    if DstT.name.startswith("complex"):
        return as_complex(x)
    real = x.real if isinstance(x, Complex) else x
    return ~ir.equal(real, 0) if DstT.dtype == BOOL != real.dtype else ir.cast(real, DstT.dtype)


def as_complex(x: Node | Complex) -> Complex:
    return x if isinstance(x, Complex) else Complex(as_float(x), ir.full(x.shape, 0, as_float(x).dtype))
