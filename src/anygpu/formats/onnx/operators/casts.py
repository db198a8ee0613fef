"""Changes of element type."""

from typing import Literal, TypeAlias

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32, DType, Format, format_of
from anygpu.formats.onnx.registry import operator
from anygpu.formats.onnx.widening import takes_any_format
from anygpu.operations import Tensor
from anygpu.operations.quantised import plain

RoundMode: TypeAlias = Literal["up", "down", "nearest"]

# Added to a float32's bits, these carry into the exponent where it rounds up.
_CARRIES = {"up": 2**23 - 1, "down": 0, "nearest": 2**22}
_INFINITY_BITS = 0xFF << 23


@operator("Cast")
@takes_any_format
def cast(x: Tensor, *, to: DType, saturate: bool = True, round_mode: RoundMode = "up") -> Tensor:
    if x.dtype == to or (form := format_of(to)) is None:
        return x if x.dtype == to else ops.cast(plain(x), to)
    x = plain(x)
    if form.kind != "f":
        return ops.cast(_truncated(x, form) if x.dtype.kind == "f" else x, to)
    x = ops.cast(x, FLOAT32)
    if not form.digits:
        return ops.cast(_power_of_two(x, saturate, round_mode), to)
    return ops.cast(ops.clip(x, -form.largest, form.largest) if saturate and form.bits == 8 else x, to)


@operator("CastLike")
@takes_any_format
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: RoundMode = "up") -> Tensor:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


def _truncated(x: Tensor, form: Format) -> Tensor:
    """ONNX leaves a float that is out of range undefined. Its reference gives zero."""
    low = -(2 ** (form.bits - 1)) if form.kind == "i" else 0
    return ops.cast(ops.where((x > low - 1) & (x < low + 2**form.bits), x, 0), INT32)


def _power_of_two(x: Tensor, saturate: bool, round_mode: RoundMode) -> Tensor:
    """Round to a float8e8m0, whose code 255 is NaN."""
    size = ops.bit_cast(x, INT32) & (2**31 - 1)
    # Code 0 is 2 ** -127, which lies in the middle of float32's subnormals.
    even = ops.where(size < 2**23, ops.maximum(2 * size - 2**23, 0), ops.minimum(size, _INFINITY_BITS))
    code = ops.elementwise("right_shift", even + _CARRIES[round_mode], 23)
    if saturate:
        code = ops.where(size > _INFINITY_BITS, 255, ops.minimum(code, 254))
    else:
        code = ops.where(size < 2**22, 255, code)
    return ops.bit_cast(code * 2**23 + ops.cast(ops.equal(code % 255, 0), INT32) * 2**22, FLOAT32)
