"""Changes of element type."""

from typing import Literal, TypeAlias

from anygpu.frontends.onnx.registry import operator
from anygpu.frontends.onnx.widening import takes_any_format
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32, DType, Format, format_of
from anygpu.graph.primitives.quantised import plain

RoundMode: TypeAlias = Literal["up", "down", "nearest"]

# Added to a float32's bits, these carry into the exponent where it rounds up.
_CARRIES = {"up": 2**23 - 1, "down": 0, "nearest": 2**22}
_INFINITY_BITS = 0xFF << 23


@operator("Cast")
@takes_any_format
def cast(x: Node, *, to: DType, saturate: bool = True, round_mode: RoundMode = "up") -> Node:
    if x.dtype == to or (form := format_of(to)) is None:
        return x if x.dtype == to else ir.cast(plain(x), to)
    x = plain(x)
    if form.kind != "f":
        return ir.cast(_truncated(x, form) if x.dtype.kind == "f" else x, to)
    x = ir.cast(x, FLOAT32)
    if not form.digits:
        return ir.cast(_power_of_two(x, saturate, round_mode), to)
    return ir.cast(ir.clip(x, -form.largest, form.largest) if saturate and form.bits == 8 else x, to)


@operator("CastLike")
@takes_any_format
def cast_like(x: Node, like: Node, *, saturate: bool = True, round_mode: RoundMode = "up") -> Node:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


def _truncated(x: Node, form: Format) -> Node:
    """ONNX leaves a float that is out of range undefined. Its reference gives zero."""
    low = -(2 ** (form.bits - 1)) if form.kind == "i" else 0
    return ir.cast(ir.where((x > low - 1) & (x < low + 2**form.bits), x, 0), INT32)


def _power_of_two(x: Node, saturate: bool, round_mode: RoundMode) -> Node:
    """Round to a float8e8m0, whose code 255 is NaN."""
    size = ir.bit_cast(x, INT32) & (2**31 - 1)
    # Code 0 is 2 ** -127, which lies in the middle of float32's subnormals.
    even = ir.where(size < 2**23, ir.maximum(2 * size - 2**23, 0), ir.minimum(size, _INFINITY_BITS))
    code = ir.elementwise("right_shift", even + _CARRIES[round_mode], 23)
    if saturate:
        code = ir.where(size > _INFINITY_BITS, 255, ir.minimum(code, 254))
    else:
        code = ir.where(size < 2**22, 255, code)
    return ir.bit_cast(code * 2**23 + ir.cast(ir.equal(code % 255, 0), INT32) * 2**22, FLOAT32)
