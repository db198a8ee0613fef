"""The graph's arithmetic as expressions that no driver can change.

Drivers regroup and cancel floats: to them `1 - x + 1e-8` is `1 - x`, and `x - x` is 0 even for infinity. So each step's
operands and its result pass through a fence, which costs one integer addition. A kernel's own sums have none.
"""

import functools
import math
from collections.abc import Sequence

from anygpu.graph.expr import Dim, Expr, Int, apply, const, convert, intern
from anygpu.graph.expr.index import SCALAR_ROWS

_ABSORBING = ("add", "subtract", "multiply", "divide")
# These have a known result if both operands are the same.
_CANCELLING = ("subtract", "divide", "equal", "less", "less_equal")


def step(function: str, operands: Sequence[Expr]) -> Expr:
    """One elementwise node."""
    last = operands[-1]
    if last.kind != "f32" or all(x.op == "const" for x in operands):
        return fenced(apply(function, *operands))
    if function == "divide" and last.op == "const" and _has_exact_reciprocal(last.payload):
        return step("multiply", [operands[0], const(1 / last.payload, "f32")])
    hidden = [_fence(x) if _is_special(x, function) else fenced(x) for x in operands]
    if function in _CANCELLING and not any(x.op == "const" for x in operands):
        hidden[-1] = _fence(hidden[-1])
    return fenced(apply(function, *hidden))


def fenced(value: Expr) -> Expr:
    """A compiler knows nothing of a load in any case."""
    return value if value.kind != "f32" or value.op in ("const", "load") or _is_fence(value) else _fence(value)


def unfenced(value: Expr) -> Expr:
    """For a value that is only stored."""
    return value.args[0] if _is_fence(value) else value


def in_64_bits(size: Dim | Expr) -> Expr:
    """A size that may not fit in the 32 bits of index arithmetic."""
    if not isinstance(size, Int):
        return const(size.payload if isinstance(size, Expr) else size, "i64")
    if size.op == "symbol":
        return convert(size, "i64")
    return functools.reduce(functools.partial(apply, SCALAR_ROWS[size.op]), map(in_64_bits, size.args))


def _fence(value: Expr) -> Expr:
    return intern("call", "f32", (value,), "fence")


def _is_fence(value: Expr) -> bool:
    return value.op == "call" and value.payload == "fence"


def _is_special(value: Expr, function: str) -> bool:
    """Whether a literal invites a shortcut that is wrong for infinity, NaN or the sign of zero."""
    if value.op != "const" or value.kind != "f32":
        return False
    return not math.isfinite(value.payload) or (value.payload == 0 and function in _ABSORBING)


def _has_exact_reciprocal(number: float) -> bool:
    mantissa, power = math.frexp(number)
    return abs(mantissa) == 0.5 and abs(power) < 126
