"""Expressions that round to a number format, and that go between a value and its bits. See formats.wgsl."""

import numpy as np

from anygpu.dtypes import BOOL, FLOAT16, DType, Format, Kind, bits_of, format_of, is_signed, kind_of
from anygpu.expr import Expr, apply, const, convert, intern


def rounded(value: Expr, dtype: DType) -> Expr:
    """The nearest value of a float dtype that is narrower than float32. Any other dtype changes nothing."""
    if dtype == FLOAT16:
        return _call("round_to_half", "f32", value)
    form = format_of(dtype)
    if form is None or form.kind != "f":
        return value
    if form.bits == 16:
        return _call("round_to_bfloat16", "f32", value)
    assert form.digits, "only a bitcast makes an exponent, since casts differ in how they round to one"
    nan = 0 if form.overflow == form.largest else np.nan
    limits = map(_bits, (form.largest, form.overflow, nan))
    return _call("round_to_minifloat", "f32", value, form.digits, form.bias, *limits, const(form.signs_zero, "bool"))


def decoded(code: Expr, dtype: DType) -> Expr:
    """The value whose bits are the lowest of a u32, in which the others are zero."""
    kind, form = kind_of(dtype), format_of(dtype)
    if kind == "i32":
        return field(_call("bitcast<i32>", "i32", code) if is_signed(dtype) else code, const(0, "u32"), bits_of(dtype))
    if kind != "f32":
        return convert(code, kind)
    if form is None:
        return _call("from_half" if dtype == FLOAT16 else "from_bits", "f32", code)
    name, arguments = decoder(form)
    return _call(name, "f32", code, *arguments)


def decoder(form: Format) -> tuple[str, list[Expr]]:
    """The function that gives a narrow float's value, and its arguments after the code."""
    if form.bits == 16 or not form.digits:
        return "from_bfloat16" if form.digits else "from_exponent", []
    numbers = (form.bits, form.digits, form.bias, _bits(form.largest), _bits(form.overflow))
    return "from_minifloat", [*(const(number, "u32") for number in numbers), const(form.signs_zero, "bool")]


def encoded(value: Expr, dtype: DType) -> Expr:
    """The bits of an integer, or of a float of 16 or 32 bits, as a u32."""
    if dtype == BOOL:
        return convert(value, "u32")
    if value.kind == "f32" and dtype.itemsize == 2:
        return _call("to_half" if dtype == FLOAT16 else "to_bfloat16", "u32", value)
    return apply("and", _call("bitcast<u32>", "u32", value), const(2 ** bits_of(dtype) - 1, "u32"))


def field(word: Expr, start: Expr, bits: int) -> Expr:
    """Some bits of a word, as an i32 that has a sign if the word has."""
    return convert(_call("extractBits", word.kind, word, convert(start, "u32"), bits), "i32")


def _call(function: str, kind: Kind, *arguments: Expr | int) -> Expr:
    return intern("call", kind, [x if isinstance(x, Expr) else const(x, "u32") for x in arguments], function)


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))
