"""Floats that a model computes from its sizes, and the integers that they round to, such as floor(0.7 * height).

A formula in integers stands for such a result only where it is what floating point gives, to the last bit. That is
either proved, for one rounding of small enough numbers, or found by trying all the sizes around the present one.
Guards hold a plan to those sizes.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anygpu.graph.dtypes import Array, DType
from anygpu.graph.expr.index import Dim, Int, example, maximum, may_be_zero, minimum, same, terms_of
from anygpu.graph.expr.scalar import SCALARS
from anygpu.graph.expr.sizes import ON_SIZES

ROUNDINGS = ("floor", "ceil", "round", "truncate")
# A quotient of integers up to this rounds in float32 to no whole or half number but its own value.
_EXACT = 1 << 22
# So many sizes are tried on either side.
_TRIED = 1 << 16
_MOST_STEPS = 20


class _Ratio(NamedTuple):
    """The float is this fraction, or if it `is_rounded` the nearest one to it. The denominator is positive."""

    numerator: Dim
    denominator: Dim = 1
    is_rounded: bool = False


class _Line(NamedTuple):
    """The float is about `slope * size + offset`, and `floats` gives just what it is for an array of sizes."""

    size: Int | None
    slope: Fraction
    offset: Fraction
    floats: Callable[[Array], Any]


@dataclass(frozen=True, eq=False)
class Real:
    """What is known of a float that depends on sizes."""

    ratio: _Ratio | None
    line: _Line | None


# None is a float of which nothing is known.
Float: TypeAlias = Real | np.floating | None


def simplest_fraction(number: float) -> Fraction:
    """A short fraction that rounds to the same float32."""
    candidates = (Fraction(number).limit_denominator(1 << bits) for bits in range(1, 25))
    return next((short for short in candidates if np.float32(float(short)) == np.float32(number)), Fraction(number))


def as_float(size: Dim, dtype: DType) -> Float:
    if not isinstance(size, Int):
        return np.array(size).astype(dtype)[()]  # type: ignore[return-value]
    if may_be_zero(size):
        return None
    return Real(_checked(_Ratio(size)), _Line(size, Fraction(1), Fraction(0), lambda sizes: sizes.astype(dtype)))


def converted(x: Float, dtype: DType) -> Float:
    if not isinstance(x, Real):
        return None if x is None else dtype.type(x)
    line = x.line
    return Real(x.ratio, line and line._replace(floats=lambda sizes: line.floats(sizes).astype(dtype)))


def computed(function: str, dtype: DType, *operands: Float) -> Float:
    """A row of the scalar table, on floats of this dtype."""
    known = [x for x in operands if x is not None]
    if len(known) < len(operands):
        return None
    if not any(isinstance(x, Real) for x in known):
        return dtype.type(SCALARS[function].numpy(*known))  # type: ignore[no-any-return]
    if function in ROUNDINGS:
        return None if (whole := as_integer(function, known[0])) is None else as_float(whole, dtype)
    if function == "negative":
        return computed("multiply", dtype, known[0], dtype.type(-1))
    if function not in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
        return None
    a, b = map(_as_real, known)
    ratio = _joined_ratios(function, _unrounded(a), _unrounded(b))
    if ratio is not None and not ratio.is_rounded and same(ratio.denominator, 1):
        return as_float(ratio.numerator, dtype)
    line = a.line and b.line and _joined_lines(function, a.line, b.line)
    return Real(ratio, line) if ratio or line else None


def compared(function: str, a: Float, b: Float) -> Dim | None:
    if a is None or b is None:
        return None
    x, y = _unrounded(_as_real(a)), _unrounded(_as_real(b))
    return x and y and ON_SIZES[function](x.numerator * y.denominator, y.numerator * x.denominator)


def as_integer(rounding: str, x: Float) -> Dim | None:
    if x is None:
        return None
    if not isinstance(x, Real):
        return int(_rounded_floats(rounding, x)) if np.isfinite(x) else None
    if x.ratio is None:
        return None if x.line is None else _by_trial(rounding, x.line)
    if rounding == "truncate":
        rounding = "floor" if x.ratio.numerator >= 0 else "ceil"
    return _rounded(rounding, x.ratio.numerator, x.ratio.denominator)  # type: ignore[no-any-return]


def _rounded(rounding: str, numerator: Any, denominator: Dim) -> Any:
    """For sizes and for arrays. Halves round to even: up at 1.5, 3.5 and so on, and only past 0.5, 2.5 and so on."""
    if rounding == "round":
        twice, period = 2 * numerator + denominator, 4 * denominator
        return twice // period + (twice + 2 * denominator - 1) // period
    return (numerator + (denominator - 1 if rounding == "ceil" else 0)) // denominator


def _rounded_floats(rounding: str, x: Any) -> Any:
    return np.trunc(x) if rounding == "truncate" else SCALARS[rounding].numpy(x)


def _as_real(x: Real | np.floating) -> Real:
    if isinstance(x, Real):
        return x
    if not abs(x) <= _EXACT:
        return Real(None, None)
    exact = Fraction(float(x))
    ratio = _checked(_Ratio(exact.numerator, exact.denominator))
    return Real(ratio, _Line(None, Fraction(0), exact if ratio else simplest_fraction(float(x)), lambda sizes: x))


def _checked(ratio: _Ratio) -> _Ratio | None:
    fits = -_EXACT <= ratio.numerator <= _EXACT and ratio.denominator <= _EXACT
    return ratio if fits else None


def _unrounded(x: Real) -> _Ratio | None:
    """A quotient of several sizes that leaves no remainder, such as a count of windows, is held to that."""
    if x.ratio is None or not x.ratio.is_rounded:
        return x.ratio
    numerator, denominator, _ = x.ratio
    is_whole = x.line is None and example(numerator) % example(denominator) == 0
    return _Ratio(numerator // denominator) if is_whole and numerator % denominator == 0 else None


def _joined_ratios(function: str, a: _Ratio | None, b: _Ratio | None) -> _Ratio | None:
    if a is None or b is None:
        return None
    left, right = a.numerator * b.denominator, b.numerator * a.denominator
    if function == "divide":
        if right == 0:
            return None
        numerator, denominator = (left, right) if right > 0 else (-left, -right)
    else:
        denominator = a.denominator * b.denominator
        whole = a.numerator * b.numerator if function == "multiply" else ON_SIZES[function](left, right)
        assert whole is not None
        numerator = whole
    if same(numerator % denominator, 0):
        return _checked(_Ratio(numerator // denominator))
    common = math.gcd(*terms_of(numerator).values(), *terms_of(denominator).values())
    numerator, denominator = numerator // common, denominator // common
    return _checked(_Ratio(numerator, denominator, isinstance(denominator, Int) or denominator.bit_count() > 1))


def _joined_lines(function: str, a: _Line, b: _Line) -> _Line | None:
    if a.size is not None and b.size is not None and a.size is not b.size:
        return None
    if function in ("add", "subtract"):
        sign = 1 if function == "add" else -1
        slope, offset = a.slope + sign * b.slope, a.offset + sign * b.offset
    elif function == "multiply" and not (a.slope and b.slope):
        slope, offset = a.slope * b.offset + b.slope * a.offset, a.offset * b.offset
    elif function == "divide" and b.offset and not b.slope:
        slope, offset = a.slope / b.offset, a.offset / b.offset
    else:
        return None
    size = b.size if a.size is None else a.size
    return _Line(size, slope, offset, lambda sizes: SCALARS[function].numpy(a.floats(sizes), b.floats(sizes)))


def _by_trial(rounding: str, line: _Line) -> Dim | None:
    """Where the exact value lies on a boundary, the float may fall short of it or pass it.

    Which it does changes about twice for each doubling of the size, so a few steps in the formula can follow it.
    """
    size, unit = line.size, math.lcm(line.slope.denominator, line.offset.denominator)
    slope, offset = int(line.slope * unit), int(line.offset * unit)
    if size is None:
        return None
    # The formula must fit a shader's integers.
    most = ((1 << 27) - abs(offset) - 8 * unit) // max(abs(slope), 1)
    if not 0 <= (present := example(size)) <= most:
        return None
    tried = np.arange(max(present - _TRIED, 0), min(present + _TRIED, most) + 1)
    with np.errstate(all="ignore"):
        wanted = _rounded_floats(rounding, line.floats(tried))

    def formula(sizes: Any, nudge: Dim) -> Any:
        if same(nudge, 0):
            return _rounded(rounding, slope * sizes + offset, unit)
        return _rounded(rounding, 4 * (slope * sizes + offset) + nudge, 4 * unit)

    def around(is_right: Array) -> range:
        wrong = tried[~is_right]
        first = wrong[wrong <= present].max(initial=tried[0] - 1) + 1
        return range(int(first), int(wrong[wrong >= present].min(initial=tried[-1] + 1)))

    right = {nudge: formula(tried, nudge) == wanted for nudge in (0, -1, 1)}
    spans = {nudge: around(is_right) for nudge, is_right in right.items()}
    best = max(spans, key=lambda nudge: len(spans[nudge]))
    span, widest = spans[best], around(right[-1] | right[1])
    chosen: Dim = best
    if len(span) < min(len(widest), _TRIED // 8):
        ties = tried[(right[-1] != right[1]) & (tried >= widest.start) & (tried < widest.stop)]
        nudges = np.where(right[1][ties - tried[0]], 1, -1)
        turns = [widest.start, *ties[1:][np.diff(nudges) != 0].tolist(), widest.stop]
        first = max(bisect.bisect(turns, present) - 1 - _MOST_STEPS // 2, 0)
        turns = turns[first : first + _MOST_STEPS + 2]
        sign = int(nudges[0]) * (-1) ** first
        steps = (minimum(maximum(size - turn + 1, 0), 1) * 2 * (-1) ** i for i, turn in enumerate(turns[1:-1]))
        span, chosen = range(turns[0], turns[-1]), sign * (1 - sum(steps))
    return formula(size, chosen) if span and span[0] <= size <= span[-1] else None
