"""Elementwise arithmetic, comparisons and changes of type."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from anygpu.errors import ModelError
from anygpu.frontends.tflite.operators.operands import Activation, activated
from anygpu.frontends.tflite.registry import Declarations, operator
from anygpu.frontends.tflite.weights import HELD_AS
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32

# Each operator's row in the scalar table.
_UNARY = {
    **{name: name.lower() for name in ("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "RELU", "ROUND", "RSQRT")},
    **{name: name.lower() for name in ("SIGN", "SIN", "SQRT", "TANH")},
    "LOGICAL_NOT": "not",
    "LOGISTIC": "sigmoid",
    "NEG": "negative",
}
_BINARY = {
    **{name: name.lower() for name in ("EQUAL", "LESS", "LESS_EQUAL", "MAXIMUM", "MINIMUM", "RIGHT_SHIFT")},
    "ATAN2": "arctan2",
    "BITWISE_XOR": "xor",
    "FLOOR_MOD": "mod",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "POW": "power",
}
_ACTIVATED = {"ADD": "add", "SUB": "subtract", "MUL": "multiply", "DIV": "divide"}


def _register(name: str, function: str) -> None:
    def unary(x: Node) -> Node:
        return ir.elementwise(function, x)

    def binary(a: Node, b: Node) -> Node:
        return ir.elementwise(function, a, b)

    def with_activation(a: Node, b: Node, *, activation: Activation = "NONE") -> Node:
        return activated(binary(a, b), activation)

    operator(name)(unary if name in _UNARY else binary if name in _BINARY else with_activation)


for _name, _function in (_UNARY | _BINARY | _ACTIVATED).items():
    _register(_name, _function)


@operator("GREATER")
def greater(a: Node, b: Node) -> Node:
    return a > b


@operator("GREATER_EQUAL")
def greater_equal(a: Node, b: Node) -> Node:
    return a >= b


@operator("NOT_EQUAL")
def not_equal(a: Node, b: Node) -> Node:
    return ~ir.equal(a, b)


@operator("SQUARE")
def square(x: Node) -> Node:
    return x * x


@operator("SQUARED_DIFFERENCE")
def squared_difference(a: Node, b: Node) -> Node:
    return square(a - b)


@operator("FLOOR_DIV")
def floor_div(a: Node, b: Node) -> Node:
    return ir.floored_quotient(a, b)


@operator("ADD_N")
def add_n(first: Node, *others: Node) -> Node:
    return functools.reduce(Node.__add__, others, first)


@operator("SELECT", raw=True)
def select(condition: Node, a: Node, b: Node) -> Node:
    """A vector chooses between whole rows."""
    return ir.where(ir.reshape(condition, condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


@operator("SELECT_V2", raw=True)
def select_v2(condition: Node, a: Node, b: Node) -> Node:
    return ir.where(condition, a, b)


@operator("BUCKETIZE")
def bucketize(x: Node, *, boundaries: Sequence[float]) -> Node:
    return ir.reduce("sum", ir.cast(x[..., None] >= np.array(boundaries, FLOAT32), INT32), -1)


@operator("CAST", raw=True, on_complex=True)
def cast(x: Node, *, operands: Declarations, results: Declarations) -> Node:
    dtype, was_complex = HELD_AS[results[0].type], operands[0].type == "complex64"
    if results[0].type != "complex64":
        return ir.cast(x[0] if was_complex else x, dtype)
    return x if was_complex else ir.stack([ir.cast(x, dtype), ir.full(x.shape, 0, dtype)])


@operator("QUANTIZE")
@operator("DEQUANTIZE")
@operator("DENSIFY", raw=True)
def converted(x: Node) -> Node:
    """The declarations of the input and the output say all there is to do."""
    return x


@operator("FAKE_QUANT")
def fake_quant(x: Node, *, min: float, max: float, num_bits: int, narrow_range: bool = False) -> Node:
    """Rounds to a grid over the range, which is shifted so that 0 lies on it."""
    if not 2 <= num_bits <= 16 or not min < max:
        raise ModelError(f"{num_bits} bits cannot cover the range from {min} to {max}.")
    steps = 2**num_bits - 1 - narrow_range
    scale = np.float32(max - min) / np.float32(steps)
    zero = int(np.clip(math.floor(np.float32(-min) / scale + 0.5), 0, steps))
    low, high = float(-zero * scale), float((steps - zero) * scale)
    return ir.elementwise("floor", (ir.clip(x, low, high) - low) * float(1 / scale) + 0.5) * float(scale) + low
