"""Elementwise arithmetic, comparisons, logic and casts."""

import functools
from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import DType
from anygpu.formats.onnx.operators.operands import scalar, widened
from anygpu.formats.onnx.registry import Function, operator
from anygpu.formats.onnx.widening import takes_any_format
from anygpu.operations import Tensor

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


def _unary(function: str) -> Function:
    return lambda x: ops.elementwise(function, x)


def _binary(function: str) -> Function:
    return lambda *inputs: functools.reduce(functools.partial(ops.elementwise, function), inputs)


for _name, _function in _UNARY.items():
    operator(_name)(_unary(_function))
for _name, _function in _BINARY.items():
    operator(_name)(_binary(_function))


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return ops.cast(functools.reduce(Tensor.__add__, map(widened, inputs)) / len(inputs), inputs[0].dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    return ops.elementwise("fmod" if fmod else "mod", a, b)


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.dtype.kind != "f" and base.dtype.kind != "f":
        return base ** ops.cast(exponent, base.dtype)
    result = ops.cast(base**exponent, base.dtype)
    if base.dtype.kind == "f":
        return result
    # A floating-point power may fall just short of the integer that it should be.
    whole = ops.cast(exponent, base.dtype)
    return ops.where(ops.equal(whole, exponent), base**whole, result)


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return ops.elementwise("left_shift" if direction == "LEFT" else "right_shift", x, amount)


@operator("BitCast", since=26)
@takes_any_format
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    return ops.bit_cast(x, to)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    infinite = ops.elementwise("isinf", x)
    if detect_negative and detect_positive:
        return infinite
    return infinite & ops.where(x < 0, detect_negative, detect_positive)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(condition, a, b)


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    low, high = (None if bound is None else ops.cast(scalar(bound, "a bound"), x.dtype) for bound in (min, max))
    return ops.clip(x, low, high)
