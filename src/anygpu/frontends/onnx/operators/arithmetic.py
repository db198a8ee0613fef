"""Elementwise arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable
from typing import Literal

from anygpu.frontends import common
from anygpu.frontends.onnx.operators.operands import scalar, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.frontends.onnx.widening import takes_any_format
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType

# Operators that are one row of the scalar table. Those with more than two inputs apply it from the left.
_UNARY = {
    "Abs": "abs",
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseNot": "not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "negative",
    "Not": "not",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Or": "or",
    "Sub": "subtract",
    "Sum": "add",
    "Xor": "xor",
}


def _binary(function: str) -> Callable[..., Node]:
    return lambda *inputs: functools.reduce(functools.partial(ir.elementwise, function), inputs)


for _name, _function in _UNARY.items():
    operator(_name)(common.unary(_function))
for _name, _function in _BINARY.items():
    operator(_name)(_binary(_function))

operator("Greater")(common.greater)
operator("GreaterOrEqual")(common.greater_equal)
operator("Where")(common.where)


@operator("Reciprocal")
def reciprocal(x: Node) -> Node:
    return 1 / x


@operator("Mean")
def mean(*inputs: Node) -> Node:
    return ir.cast(functools.reduce(Node.__add__, map(widened, inputs)) / len(inputs), inputs[0].dtype)


@operator("Mod")
def mod(a: Node, b: Node, *, fmod: bool = False) -> Node:
    return ir.elementwise("fmod" if fmod else "mod", a, b)


@operator("Pow")
def power(base: Node, exponent: Node) -> Node:
    if exponent.dtype.kind != "f" and base.dtype.kind != "f":
        return base ** ir.cast(exponent, base.dtype)
    result = ir.cast(base**exponent, base.dtype)
    if base.dtype.kind == "f":
        return result
    # A floating-point power may fall just short of the integer that it should be.
    whole = ir.cast(exponent, base.dtype)
    return ir.where(ir.equal(whole, exponent), base**whole, result)


@operator("BitShift")
def bit_shift(x: Node, amount: Node, *, direction: Literal["LEFT", "RIGHT"]) -> Node:
    return ir.elementwise("left_shift" if direction == "LEFT" else "right_shift", x, amount)


@operator("BitCast", since=26)
@takes_any_format
def bit_cast(x: Node, *, to: DType) -> Node:
    return ir.bit_cast(x, to)


@operator("IsInf")
def is_inf(x: Node, *, detect_negative: bool = True, detect_positive: bool = True) -> Node:
    infinite = ir.elementwise("isinf", x)
    if detect_negative and detect_positive:
        return infinite
    return infinite & ir.where(x < 0, detect_negative, detect_positive)


@operator("Clip")
def clip(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    low, high = (None if bound is None else ir.cast(scalar(bound, "a bound"), x.dtype) for bound in (min, max))
    return ir.clip(x, low, high)
