"""The least and the greatest value that each integer tensor can hold, by interval arithmetic."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32_MAX, DType, bits_of, is_float, is_signed
from anygpu.graph.expr import Dim, Expr, Int, product
from anygpu.graph.expr.index import SCALAR_ROWS

# A symbolic size is taken to be at most this, under a guard. A few of them then add up within 32 bits.
_LARGEST_SYMBOL = 1 << 28
_MOVES = ("reshape", "transpose", "broadcast", "slice", "copy", "gather", "sample", "cast")


class Range(NamedTuple):
    low: int
    high: int

    @classmethod
    def of(cls, dtype: DType) -> "Range":
        count = 2 if dtype.kind == "b" else 2 ** bits_of(dtype)
        return cls(-count // 2, count // 2 - 1) if is_signed(dtype) else cls(0, count - 1)

    @property
    def size(self) -> int:
        """The greatest absolute value."""
        return max(-self.low, self.high)

    def fits(self, dtype: DType) -> bool:
        return self.low >= (whole := Range.of(dtype)).low and self.high <= whole.high


def range_of(node: Node, operands: Sequence[Range | None]) -> Range | None:
    """None for floats. Arithmetic that may wrap can give any value."""
    if is_float(node.dtype):
        return None
    found = _unwrapped(node, operands)
    return found if found is not None and found.fits(node.dtype) else Range.of(node.dtype)


def _unwrapped(node: Node, given: Sequence[Range | None]) -> Range | None:
    if node.is_constant:
        # Narrow constants may be large weights, which are not worth reading for this.
        if node.size == 0 or (node.op != "constant" and node.dtype.itemsize < 8):
            return None
        return Range(int((value := ir.value_of(node)).min()), int(value.max()))
    match node.op:
        case "input":
            return None if node.attrs["stored"] is None else Range.of(node.attrs["stored"])
        case "sizes":
            return _hull(itertools.chain.from_iterable(map(size_range, node.attrs["value"].flat)))
        case "iota":
            return Range(0, size_range(node.shape[0]).high - 1)
        case "arg_reduce" | "argsort":
            return Range(0, min(size_range(node.inputs[0].shape[node.attrs.get("axes", (-1,))[0]]).high, INT32_MAX) - 1)
    operands = [found for found in given if found is not None]
    if not given or given[0] is None or (node.op == "elementwise" and len(operands) < len(given)):
        return None
    first, kind = operands[0], node.attrs.get("kind")
    match node.op:
        case "elementwise" if node.attrs["function"] in _FUNCTIONS and node.dtype.kind != "b":
            return _FUNCTIONS[node.attrs["function"]](*operands)
        case "concat":
            return _hull(itertools.chain(*operands))
        case "pad":
            return _hull((*first, int(node.attrs["fill"])))
        case "sample":
            return _hull((*first, *operands[-1]))
        case "scatter" if kind in ("set", "max", "min"):
            return _hull((*first, *operands[1]))
        case "scatter" if kind == "sum":
            return _corners(operator.add, first, _total(operands[1], node.inputs[1].size))
        case "reduce" | "scan" if kind in ("max", "min"):
            return first
        case "reduce" | "scan" if kind == "prod":
            return Range(min(first.low, 0), 1) if first.size <= 1 else None
        case "reduce" | "scan":
            return _total(first, product(node.inputs[0].shape[axis] for axis in node.attrs.get("axes", (-1,))))
        case "matmul":
            return _total(_corners(operator.mul, *operands), node.inputs[0].shape[-1])
    return first if node.op in _MOVES else None


def size_range(size: Dim | Expr) -> Range:
    if not isinstance(size, Int):
        return Range(size.low, size.high) if isinstance(size, Expr) else Range(int(size), int(size))
    if size.op == "symbol":
        return Range(size.low, _LARGEST_SYMBOL if size <= _LARGEST_SYMBOL else size.high)
    found, *others = map(size_range, size.args)
    for other in others:
        found = _FUNCTIONS[SCALAR_ROWS[size.op]](found, other) or Range(size.low, size.high)
    return Range(max(found.low, size.low), min(found.high, size.high))


def _hull(values: Iterable[int]) -> Range:
    return Range(min(values := list(values)), max(values))


def _corners(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    """For a function that is monotonic in each operand."""
    return _hull(itertools.starmap(function, itertools.product(a, b)))


def _total(term: Range, count: Dim) -> Range:
    """Of up to `count` terms."""
    return _corners(operator.mul, term, Range(0, size_range(count).high))


def _quotient(a: Range, b: Range) -> Range:
    """Rounded either way. Dividing by zero gives zero."""
    if b.low <= 0:
        return Range(0, a.high) if min(a.low, b.low) >= 0 else Range(-a.size, a.size)
    return _hull((*_corners(operator.floordiv, a, b), *_corners(lambda x, y: -(-x // y), a, b)))


def _bitwise(a: Range, b: Range) -> Range:
    bound = 1 << max(a.size, b.size).bit_length()
    return Range(0 if min(a.low, b.low) >= 0 else -bound, bound - 1)


def _masked(a: Range, b: Range) -> Range:
    masks = [x.high for x in (a, b) if x.low >= 0]
    return Range(0, min(masks)) if masks else _bitwise(a, b)


def _shifted(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range | None]:
    return lambda a, b: _corners(function, a, b) if b.low >= 0 and b.high < 64 else None


_FUNCTIONS: dict[str, Callable[..., Range | None]] = {
    "add": lambda a, b: _corners(operator.add, a, b),
    "subtract": lambda a, b: _corners(operator.sub, a, b),
    "multiply": lambda a, b: _corners(operator.mul, a, b),
    "divide": _quotient,
    "floor_divide": _quotient,
    "mod": lambda a, b: Range(min(b.low + 1, 0), max(b.high - 1, 0)),
    "fmod": lambda a, b: Range(max(min(a.low, 0), -b.size), min(max(a.high, 0), b.size)),
    "maximum": lambda a, b: _corners(max, a, b),
    "minimum": lambda a, b: _corners(min, a, b),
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
    "where": lambda condition, a, b: _hull((*a, *b)),
}
