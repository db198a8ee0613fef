"""Expressions that round to a number format, and that read a value from its bits. See formats.wgsl."""

import numpy as np

from anygpu.graph.dtypes import FLOAT16, DType, Format, Kind, format_of
from anygpu.graph.expr import Expr, const, convert, intern


def rounded(value: Expr, dtype: DType) -> Expr:
    """The nearest value of a float dtype that is narrower than float32. Any other dtype changes nothing."""
    if dtype == FLOAT16:
        return _call("round_to_half", "f32", value)
    form = format_of(dtype)
    # Casts differ in how they round to a power of two, so that is done before.
    if form is None or not form.digits:
        return value
    if form.bits == 16:
        return _call("round_to_bfloat16", "f32", value)
    nan = 0 if form.overflow == form.largest else np.nan
    limits = map(_bits, (form.largest, form.overflow, nan))
    return _call("round_to_minifloat", "f32", value, form.digits, form.bias, *limits, const(form.signs_zero, "bool"))


def single_for(double: Expr) -> Expr:
    """A float64 as the float32 that rounds on to a narrower float as the float64 itself would."""
    return convert(_call("rounded_to_odd", "f64", double), "f32")


def decoder(form: Format) -> tuple[str, list[Expr]]:
    """The function that gives a narrow float's value, and its arguments after the code."""
    if form.bits == 16 or not form.digits:
        return "from_bfloat16" if form.digits else "from_exponent", []
    numbers = (form.bits, form.digits, form.bias, _bits(form.largest), _bits(form.overflow))
    return "from_minifloat", [*(const(number, "u32") for number in numbers), const(form.signs_zero, "bool")]


def field(word: Expr, start: Expr, bits: int) -> Expr:
    """Some bits of a word, as an i32 that has a sign if the word has."""
    return convert(_call("extractBits", word.kind, word, convert(start, "u32"), bits), "i32")


def _call(function: str, kind: Kind, *arguments: Expr | int) -> Expr:
    return intern("call", kind, [x if isinstance(x, Expr) else const(x, "u32") for x in arguments], function)


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))
