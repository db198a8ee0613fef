"""Interval arithmetic, for the least and the greatest value that an integer tensor can hold."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from anygpu.graph.dtypes import DType, bits_of, is_float, is_signed
from anygpu.graph.expr import Dim, Expr, Int
from anygpu.graph.expr.index import SCALAR_ROWS

# A symbolic size is taken to be at most this, under a guard. A few of them then add up within 32 bits.
_LARGEST_SYMBOL = 1 << 28


class Range(NamedTuple):
    low: int
    high: int

    @classmethod
    def of(cls, dtype: DType) -> "Range":
        if is_float(dtype):
            return cls(-(2**1024), 2**1024)
        count = 2 if dtype.kind == "b" else 2 ** bits_of(dtype)
        return cls(-count // 2, count // 2 - 1) if is_signed(dtype) else cls(0, count - 1)

    @property
    def size(self) -> int:
        """The greatest absolute value."""
        return max(-self.low, self.high)

    def fits(self, dtype: DType) -> bool:
        return self.low >= (whole := Range.of(dtype)).low and self.high <= whole.high


def size_range(size: Dim | Expr) -> Range:
    if not isinstance(size, Int):
        return Range(size.low, size.high) if isinstance(size, Expr) else Range(int(size), int(size))
    if size.op == "symbol":
        return Range(size.low, _LARGEST_SYMBOL if size <= _LARGEST_SYMBOL else size.high)
    found, *others = map(size_range, size.args)
    for other in others:
        found = ON_RANGES[SCALAR_ROWS[size.op]](found, other) or Range(size.low, size.high)
    return Range(max(found.low, size.low), min(found.high, size.high))


def hull(values: Iterable[int]) -> Range:
    return Range(min(values := list(values)), max(values))


def corners(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    """For a function that is monotonic in each operand."""
    return hull(itertools.starmap(function, itertools.product(a, b)))


def sum_range(term: Range, count: Dim) -> Range:
    """Of up to `count` terms."""
    return corners(operator.mul, term, Range(0, size_range(count).high))


def _quotient(a: Range, b: Range) -> Range:
    """Rounded either way. Dividing by zero gives zero."""
    if b.low <= 0:
        return Range(0, a.high) if min(a.low, b.low) >= 0 else Range(-a.size, a.size)
    return hull((*corners(operator.floordiv, a, b), *corners(lambda x, y: -(-x // y), a, b)))


def _bitwise(a: Range, b: Range) -> Range:
    bound = 1 << max(a.size, b.size).bit_length()
    return Range(0 if min(a.low, b.low) >= 0 else -bound, bound - 1)


def _masked(a: Range, b: Range) -> Range:
    masks = [x.high for x in (a, b) if x.low >= 0]
    return Range(0, min(masks)) if masks else _bitwise(a, b)


def _shifted(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range | None]:
    return lambda a, b: corners(function, a, b) if b.low >= 0 and b.high < 64 else None


ON_RANGES: dict[str, Callable[..., Range | None]] = {
    "add": lambda a, b: corners(operator.add, a, b),
    "subtract": lambda a, b: corners(operator.sub, a, b),
    "multiply": lambda a, b: corners(operator.mul, a, b),
    "divide": _quotient,
    "floor_divide": _quotient,
    "mod": lambda a, b: Range(min(b.low + 1, 0), max(b.high - 1, 0)),
    "fmod": lambda a, b: Range(max(min(a.low, 0), -b.size), min(max(a.high, 0), b.size)),
    "maximum": lambda a, b: corners(max, a, b),
    "minimum": lambda a, b: corners(min, a, b),
    "negative": lambda a: Range(-a.high, -a.low),
    "abs": lambda a: Range(0, a.size),
    "sign": lambda a: Range(max(min(a.low, 0), -1), 1),
    "relu": lambda a: Range(max(a.low, 0), max(a.high, 0)),
    "and": _masked,
    "or": _bitwise,
    "xor": _bitwise,
    "not": lambda a: Range(~a.high, ~a.low),
    "left_shift": _shifted(operator.lshift),
    "right_shift": _shifted(operator.rshift),
    "where": lambda condition, a, b: hull((*a, *b)),
}
