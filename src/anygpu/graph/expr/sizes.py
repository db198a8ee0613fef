"""Integer operators as a model applies them to its sizes. A truth value is 0 or 1.

Most comparisons record a guard, since they come out the same for all but the smallest sizes. Whether a window divides
a size changes from one size to the next, so that stays an expression.
"""

import operator
from collections.abc import Callable

from anygpu.graph.dtypes import INT32_MAX
from anygpu.graph.expr.core import walk
from anygpu.graph.expr.index import Dim, Int, as_dim, ceil_div, high, low, maximum, minimum, product, terms_of

# The largest window that a size is taken to be padded to.
_WIDEST = 1 << 16
_HIGHEST_POWER = 4


def tidied(size: Dim) -> Dim:
    """The same number in fewer terms or tighter bounds. A size padded to a window becomes a multiple of the window."""
    if not isinstance(size, Int) or not any(part.op in ("quotient", "remainder") for part in walk([size])):
        return size
    plain = _without_remainders(size)
    forms = [size, plain]
    for atoms, count in terms_of(plain).items():
        if len(atoms) == 1 and atoms[0].op == "quotient":
            x, divisor = map(as_dim, atoms[0].args)
            if isinstance(divisor, int) and count % divisor == 0:
                forms.append(plain - count * atoms[0] + count // divisor * (x - x % divisor))
    return min(forms, key=_untidiness)


def _untidiness(size: Dim) -> tuple[bool, int, int]:
    counts = terms_of(size).values()
    return not _is_narrow(size), len(counts), sum(count < 0 for count in counts)


def _without_remainders(size: Dim) -> Dim:
    return sum(count * product(map(_in_quotients, atoms)) for atoms, count in terms_of(size).items())


def _in_quotients(atom: Int) -> Dim:
    if atom.op not in ("quotient", "remainder") or not isinstance(divisor := as_dim(atom.args[1]), int):
        return atom
    x = _without_remainders(as_dim(atom.args[0]))
    even = sum(count // divisor * product(atoms) for atoms, count in terms_of(x).items() if count % divisor == 0)
    rest = x - even * divisor
    is_falling = all(count < 0 for atoms, count in terms_of(rest).items() if atoms)
    quotient = even + (-ceil_div(-rest, divisor) if is_falling else rest // divisor)
    return quotient if atom.op == "quotient" else x - quotient * divisor


def _is_narrow(size: Dim) -> bool:
    return high(size) - low(size) <= _WIDEST


def _is_periodic(size: Dim) -> bool:
    return isinstance(size, Int) and _is_narrow(size) and any(part.op == "remainder" for part in walk([size]))


def _is_positive(size: Dim) -> Dim:
    size = tidied(size)
    return minimum(maximum(size, 0), 1) if _is_periodic(size) else int(size > 0)


def is_nonzero(size: Dim) -> Dim:
    size = tidied(size)
    return minimum(abs(size), 1) if _is_periodic(size) else int(size != 0)


def _chosen(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, Int) and not any(isinstance(x, int) and abs(x) >= INT32_MAX // 2 for x in (a, b)):
        return b + condition * (a - b)
    return a if condition else b


def _truncated(a: Dim, b: Dim) -> Dim:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _power(base: Dim, exponent: Dim) -> Dim | None:
    if isinstance(exponent, Int) or not 0 <= exponent <= _HIGHEST_POWER:
        return None
    return product([base] * exponent)


# By their names in the scalar table. A result of None is left to the GPU.
ON_SIZES: dict[str, Callable[..., Dim | None]] = {
    "add": lambda a, b: tidied(a + b),
    "subtract": lambda a, b: tidied(a - b),
    "multiply": operator.mul,
    "divide": _truncated,
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "fmod": lambda a, b: a % abs(b) if a >= 0 else -(-a % abs(b)),
    "power": _power,
    "negative": lambda a: tidied(-a),
    "abs": abs,
    "sign": lambda a: _is_positive(a) - _is_positive(-a),
    "relu": lambda a: maximum(a, 0),
    "floor": lambda a: a,
    "ceil": lambda a: a,
    "round": lambda a: a,
    "maximum": maximum,
    "minimum": minimum,
    "left_shift": lambda a, b: a * 2**b if isinstance(b, int) and 0 <= b < 31 else None,
    "right_shift": lambda a, b: a // 2**b if isinstance(b, int) and 0 <= b < 31 else None,
    "equal": lambda a, b: 1 - is_nonzero(a - b),
    "less": lambda a, b: _is_positive(b - a),
    "less_equal": lambda a, b: 1 - _is_positive(a - b),
    "where": _chosen,
}

ON_TRUTHS: dict[str, Callable[..., Dim | None]] = {
    "and": minimum,
    "or": maximum,
    "xor": lambda a, b: abs(a - b),
    "not": lambda a: 1 - a,
    "equal": lambda a, b: 1 - abs(a - b),
    "where": _chosen,
}
