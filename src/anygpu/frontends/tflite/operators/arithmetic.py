"""Elementwise arithmetic, comparisons and changes of type."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from anygpu.errors import ModelError
from anygpu.frontends import common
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


def _with_activation(function: str) -> Callable[..., Node]:
    def apply(a: Node, b: Node, *, activation: Activation = "NONE") -> Node:
        return activated(ir.elementwise(function, a, b), activation)

    return apply


for _table, _maker in ((_UNARY, common.unary), (_BINARY, common.binary), (_ACTIVATED, _with_activation)):
    for _name, _function in _table.items():
        operator(_name)(_maker(_function))

operator("ADD_N")(common.add)
operator("SQUARE")(common.square)
operator("SQUARED_DIFFERENCE")(common.squared_difference)
operator("NOT_EQUAL")(common.not_equal)
operator("FLOOR_DIV")(common.floor_divide)
operator("GREATER")(common.greater)
operator("GREATER_EQUAL")(common.greater_equal)
operator("SELECT_V2", raw=True)(common.where)


@operator("SELECT", raw=True)
def select(condition: Node, a: Node, b: Node) -> Node:
    """A vector chooses between whole rows."""
    return ir.where(ir.reshape(condition, condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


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
