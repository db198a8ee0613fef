"""Integer expressions for dimensions and indices, kept in one canonical form.

An `Int` is a polynomial over atoms: symbols, loop variables, quotients, remainders, minima, maxima and
integers read from tensors. Whatever turns out constant is a plain `int`.

Comparing dimensions (`==`, `<`, `int()`) answers for the run being traced. Where the bounds cannot tell, the
symbols' examples do, and a guard is recorded. `same` and `at_most` never guard: they say what is certain.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, cast

from anygpu.graph.dtypes import INT32_MAX
from anygpu.graph.expr.core import Expr, const, existing, intern, remembered, unique, walk

__all__ = [
    "Dim", "Guards", "Int", "Shape", "as_dim", "as_expr", "at_most", "ceil_div", "clamp_index", "divisible", "example",
    "is_fixed", "less", "maximum", "minimum", "offset_variable", "product", "ravel", "same", "same_shape", "symbol",
    "typical", "unravel", "variable",
]  # fmt: skip

_age = operator.attrgetter("serial")
_PLAIN = frozenset([int])

Relation = Literal["zero", "nonzero", "nonnegative"]

# A product of atoms, in order of creation, to its coefficient. The empty product is the constant term.
_Terms: TypeAlias = dict[tuple["Int", ...], int]


@dataclass(eq=False)
class Guards:
    """What one trace assumed about its symbols, each with the model's node that `asker` named at the time."""

    assumed: dict[tuple[Int, Relation], str] = field(default_factory=dict)
    asker: Callable[[], str] = str


@dataclass(frozen=True)
class Symbol:
    """A size that is known only at run time. Kernels are chosen for `typical`, and are right for any size."""

    name: str
    example: int
    typical: int
    guards: Guards
    may_be_zero: bool = False
    # The caller has declared a range for it, so it is worth some work not to specialise it.
    is_declared: bool = False


class Int(Expr):
    __slots__ = ()
    __hash__ = object.__hash__
    # Keeps NumPy scalars from wrapping an Int in an array.
    __array_priority__ = 100

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int:
            return _add(self, other) if other else self
        return _add(self, other) if _is_dim(other) else NotImplemented

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int:
            return self if other == 1 else _multiply(self, other)
        return _multiply(self, other) if _is_dim(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return _divide(other, self)[1]

    def __eq__(self, other: object) -> bool:
        return _is_dim(other) and _is_zero(self - cast(Dim, other))

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __ge__(self, other: Dim) -> bool:
        return _is_nonnegative(self - other)

    def __le__(self, other: Dim) -> bool:
        return _is_nonnegative(other - self)

    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __index__(self) -> int:
        """Specialise on the present value."""
        value = example(self)
        _is_zero(self - value)
        return value

    def __repr__(self) -> str:
        return f"{example(self)}" if is_size(self) else super().__repr__()


class _Polynomial(Int):
    """A `sum` or a `product`. Most are steps on the way to another, so their `args` are made only when asked for."""

    __slots__ = ("_args", "terms")

    _args: tuple[Expr, ...] | None
    terms: _Terms

    @property
    def args(self) -> tuple[Expr, ...]:  # type: ignore[override]
        if self._args is None:
            terms = sorted(self.terms.items(), key=lambda term: [atom.serial for atom in term[0]] or [math.inf])
            if self.op == "sum":
                self._args = tuple(cast(Int, _build({atoms: n})) if atoms else _exact(n) for atoms, n in terms)
            else:
                atoms, coefficient = terms[0]
                self._args = atoms if coefficient == 1 else (_exact(coefficient), *atoms)
        return self._args


Dim: TypeAlias = int | Int
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, value: int, typical: int, guards: Guards, is_declared: bool = False) -> Int:
    """A size of at least 1. Empty tensors are traced with a literal 0."""
    return _atom("symbol", (), Symbol(name, value, typical, guards, is_declared=is_declared), 1, INT32_MAX)


def unbound_count(name: str, value: int, guards: Guards) -> Int:
    """A stand-in for a size that may be 0. Shapes take it as at least 1, so it must not be compared as data."""
    return _atom("symbol", (), Symbol(name, value, value, guards, may_be_zero=True), 1, INT32_MAX)


def may_be_zero(value: object) -> bool:
    return isinstance(value, Int) and any(part.op == "symbol" and part.payload.may_be_zero for part in walk([value]))


def is_declared(value: Dim) -> bool:
    return isinstance(value, Int) and any(part.op == "symbol" and part.payload.is_declared for part in walk([value]))


def variable(name: str, limit: Dim) -> Dim:
    """A shader variable that runs from 0 to `limit` - 1."""
    if same(limit, 1):
        return 0
    return _atom("variable", (as_expr(limit),), name, 0, min(high(limit) - 1, INT32_MAX))


def offset_variable(name: str) -> Int:
    """A shader variable of either sign, of which nothing is known."""
    return _atom("variable", (), name, -INT32_MAX, INT32_MAX)


def as_expr(value: Dim) -> Expr:
    return value if isinstance(value, Int) else const(value, "i32")


def as_dim(expr: Expr) -> Dim:
    """Use an integer that was computed from tensors as an index."""
    if isinstance(expr, Int):
        return expr
    return int(expr.payload) if expr.op == "const" else _atom("data", (expr,), None, expr.low, expr.high)


def low(value: Dim) -> int:
    return value.low if isinstance(value, Int) else value


def high(value: Dim) -> int:
    return value.high if isinstance(value, Int) else value


def same(a: Dim, b: Dim) -> bool:
    """Whether two integers are equal for certain."""
    return a is b if isinstance(a, Int) or isinstance(b, Int) else a == b


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))


def is_fixed(values: Iterable[object]) -> bool:
    """Whether all are plain integers, and none is symbolic."""
    return _PLAIN.issuperset(map(type, values))


def factored(value: Dim) -> tuple[int, Dim]:
    """A coefficient, and what it multiplies. That is 1 for a plain integer."""
    if not isinstance(value, Int):
        return value, 1
    coefficient = math.gcd(*(terms := terms_of(value)).values())
    return coefficient, _build({atoms: n // coefficient for atoms, n in terms.items()})


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b for certain."""
    return high(a) <= low(b) or (low(a) <= high(b) and _never_negative(b - a))


def divisible(value: Dim, divisor: int) -> bool:
    """Whether the remainder is 0 for certain."""
    return all(coefficient % divisor == 0 for coefficient in terms_of(value).values())


@remembered
def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    return _atom("min", map(as_expr, (a, b)), None, min(low(a), low(b)), min(high(a), high(b)))


@remembered
def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(b, a):
        return a
    if at_most(a, b):
        return b
    return _atom("max", map(as_expr, (a, b)), None, max(low(a), low(b)), max(high(a), high(b)))


@remembered
def clamp_index(index: Dim, size: Dim) -> Dim:
    """`index` where it lies in 0..size-1, and some valid index elsewhere. A vector's lanes stay together."""
    for lanes in (8, 4):
        if divisible(size, lanes) and isinstance(lane := index % lanes, int):
            return minimum(maximum(index // lanes, 0), size // lanes - 1) * lanes + lane
    return minimum(maximum(index, 0), size - 1)


@remembered
def less(a: Dim, b: Dim) -> Expr:
    """The condition a < b, for a shader to test."""
    if at_most(a + 1, b) or at_most(b, a):
        return const(at_most(a + 1, b), "bool")
    terms = dict(terms_of(a - b))
    bound = -terms.pop((), 0)
    # With the common factor gone, the four lanes of a vector share one test.
    factor = math.gcd(*terms.values())
    left = _build({atoms: coefficient // factor for atoms, coefficient in terms.items()})
    return intern("less", "bool", (as_expr(left), as_expr(ceil_div(bound, factor))))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def product(values: Iterable[Dim]) -> Dim:
    return math.prod(cast("Iterable[int]", values))


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major offset of an index."""
    offset: Dim = 0
    for position, size in zip(index, shape):
        offset = offset * size + position
    return offset


def unravel(offset: Dim, shape: Sequence[Dim]) -> Shape:
    """The index at a row-major offset."""
    index: list[Dim] = []
    first = next((axis for axis, size in enumerate(shape) if not same(size, 1)), len(shape))
    for axis in reversed(range(len(shape))):
        offset, position = (0, offset) if axis == first else _divide(offset, shape[axis])
        index.append(position)
    return tuple(reversed(index))


@remembered
def is_size(expr: Expr) -> bool:
    """Whether an expression depends on symbols alone."""
    return expr.op in ("const", "symbol") or (expr.op in OPERATIONS and all(map(is_size, expr.args)))


def example(value: Dim) -> int:
    """The value in the run being traced."""
    return _evaluate(value, "example") if isinstance(value, Int) else value


def typical(value: Dim) -> int:
    """The value that kernels are chosen for. Typical symbols may fail a guard, and then the example stands in."""
    if not isinstance(value, Int):
        return value
    try:
        found = _evaluate(value, "typical")
    except ZeroDivisionError:
        found = 0
    return found if found > 0 else example(value)


OPERATIONS: dict[str, Callable[..., int]] = {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "min": min,
    "max": max,
}
# The same operations in the scalar table.
SCALAR_ROWS = dict(zip(OPERATIONS, ("add", "multiply", "floor_divide", "mod", "minimum", "maximum")))


@remembered
def _evaluate(value: Expr, field: str) -> int:
    if value.op in ("const", "symbol"):
        return cast(int, value.payload if value.op == "const" else getattr(value.payload, field))
    return OPERATIONS[value.op](*(_evaluate(arg, field) for arg in value.args))


def _is_dim(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "shape", ())


def _assume(value: Dim, relation: Relation) -> None:
    if isinstance(value, Int):
        found = next(part for part in walk([value]) if part.op == "symbol")
        found.payload.guards.assumed.setdefault((value, relation), found.payload.guards.asker())


def _is_zero(value: Dim) -> bool:
    if not isinstance(value, Int):
        return value == 0
    if value.low > 0 or value.high < 0 or not is_size(value):
        return False
    answer = example(value) == 0
    _assume(value, "zero" if answer else "nonzero")
    return answer


def _is_nonnegative(value: Dim) -> bool:
    if low(value) >= 0 or high(value) < 0:
        return low(value) >= 0
    answer = example(value) >= 0
    _assume(value if answer else -value - 1, "nonnegative")
    return answer


def _atom(op: str, args: Iterable[Expr], payload: Any, least: int, most: int) -> Int:
    return cast(Int, intern(op, "i32", args, payload, (least, most), Int))


def terms_of(value: Dim | Expr) -> _Terms:
    """The caller must not change them."""
    if type(value) is _Polynomial:
        return value.terms
    if isinstance(value, Int):
        return {(value,): 1}
    number = value.payload if isinstance(value, Expr) else int(value)
    return {(): number} if number else {}


@remembered
def _add(a: Int, b: Dim) -> Dim:
    return _recombined(_added(terms_of(a), terms_of(b)))


@remembered
def _multiply(a: Int, b: Dim) -> Dim:
    if isinstance(b, Int):
        return _build(_multiplied(terms_of(a), terms_of(b)))
    return _build({atoms: coefficient * int(b) for atoms, coefficient in terms_of(a).items()}) if b else 0


@remembered
def _never_negative(gap: Dim) -> bool:
    return low(gap) >= 0 or (high(gap) >= 0 and _has_symbols(gap) and high(_largest(-gap)) <= 0)


@remembered
def _has_symbols(value: Dim | Expr) -> bool:
    if type(value) is _Polynomial:
        return any(_has_symbols(atom) for atoms in value.terms for atom in atoms)
    return isinstance(value, Expr) and (value.op == "symbol" or any(map(_has_symbols, value.args)))


def _added(a: _Terms, b: _Terms) -> _Terms:
    total = dict(a)
    for atoms, coefficient in b.items():
        total[atoms] = total.get(atoms, 0) + coefficient
    return total if all(total.values()) else {atoms: n for atoms, n in total.items() if n}


def _multiplied(a: _Terms, b: _Terms) -> _Terms:
    total: _Terms = {}
    for left, p in a.items():
        for right, q in b.items():
            atoms = tuple(sorted(left + right, key=_age)) if left and right else left + right
            total[atoms] = total.get(atoms, 0) + p * q
    return {atoms: coefficient for atoms, coefficient in total.items() if coefficient}


def _exact(number: int) -> Expr:
    """A coefficient, which must not saturate as a literal would."""
    return intern("const", "i32", payload=number, bounds=(number, number))


def _build(terms: _Terms) -> Dim:
    if len(terms) < 2:
        atoms, coefficient = next(iter(terms.items()), ((), 0))
        if not atoms or (len(atoms) == 1 and coefficient == 1):
            return atoms[0] if atoms else coefficient
    key = frozenset(terms.items())
    if (known := existing(key)) is not None:
        return cast(Int, known)
    found = _Polynomial()
    found.op, found.kind, found.payload = "sum" if len(terms) > 1 else "product", "i32", None
    found.terms, found._args, found.low, found.high = terms, None, 0, 0
    for atoms, least in terms.items():
        most = least
        for atom in atoms:
            corners = least * atom.low, least * atom.high, most * atom.low, most * atom.high
            least, most = min(corners), max(corners)
        found.low += least
        found.high += most
    return unique(key, found)


def _recombined(terms: _Terms) -> Dim:
    """Build a sum, turning (x // d) * d + x % d back into x, which undoes a reshape."""
    if len(terms) > 1:
        for atoms, coefficient in terms.items():
            for place, atom in enumerate(atoms):
                if atom.op != "remainder":
                    continue
                scale = {atoms[:place] + atoms[place + 1 :]: coefficient}
                whole = _multiplied(scale, _even_part(atom))
                if whole and all(terms.get(key) == value for key, value in whole.items()):
                    rest = {key: value for key, value in terms.items() if key not in whole and key is not atoms}
                    return _recombined(_added(rest, _multiplied(scale, terms_of(atom.args[0]))))
    return _build(terms)


@remembered
def _even_part(remainder: Int) -> _Terms:
    """(x // d) * d, for x % d."""
    x, divisor = map(as_dim, remainder.args)
    return _multiplied(terms_of(x // divisor), terms_of(divisor))


def _split(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """(q, r) with value = q * divisor + r, where q takes the terms that divide evenly."""
    terms, under = terms_of(value), terms_of(divisor)
    if len(under) != 1:
        return _split_by_sum(terms, under)
    ((needed, factor),) = under.items()
    even: _Terms = {}
    rest: _Terms = {}
    for atoms, coefficient in terms.items():
        if not atoms and not needed:
            even[()], rest[()] = divmod(coefficient, factor)
        elif coefficient % factor == 0 and (left := _without(atoms, needed)) is not None:
            even[left] = coefficient // factor
        else:
            rest[atoms] = coefficient
    return _build(_added(even, {})), _build(_added(rest, {}))


def _split_by_sum(terms: _Terms, under: _Terms) -> tuple[Dim, Dim]:
    leading = max(under, key=len)
    even: _Terms = {}
    for atoms in list(terms):
        left = _without(atoms, leading)
        if left is not None and atoms in terms and terms[atoms] % under[leading] == 0:
            share = {left: terms[atoms] // under[leading]}
            taken = _multiplied(share, under)
            if all(terms.get(key) == value for key, value in taken.items()):
                even = _added(even, share)
                terms = {key: value for key, value in terms.items() if key not in taken}
    return _build(even), _build(terms)


def _without(atoms: tuple[Int, ...], removed: tuple[Int, ...]) -> tuple[Int, ...] | None:
    if not removed:
        return atoms
    counts = Counter(atoms)
    counts.subtract(removed)
    return tuple(counts.elements()) if min(counts.values()) >= 0 else None


def _divide(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """The quotient, rounded down, and the remainder."""
    if not isinstance(value, Int) and not isinstance(divisor, Int):
        return divmod(value, divisor)
    if high(divisor) < 0:
        quotient, remainder = _divide(-value, -divisor)
        return quotient, -remainder
    if same(divisor, 0):
        raise ZeroDivisionError("a size is divided by zero")
    if low(divisor) < 0 and divisor < 0:
        return _divide(value, int(divisor))
    return _divide_by_positive(value, divisor)


@remembered
def _divide_by_positive(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    even, rest = _split(value, divisor)
    if low(rest) >= 0 and at_most(rest + 1, divisor):
        return even, rest
    if low(rest) < 0 <= low(value):
        even, rest = 0, value
    common = math.gcd(*terms_of(divisor).values())
    for factor in sorted({math.gcd(common, number) for number in terms_of(rest).values()} - {1}, reverse=True):
        coarse, fine = _split(rest, factor)
        if low(fine) >= 0 and high(fine) < factor:
            quotient, remainder = _divide(coarse, divisor // factor)
            return even + quotient, remainder * factor + fine
    return even + _quotient(rest, divisor), _remainder(rest, divisor)


def _quotient(value: Dim, divisor: Dim) -> Dim:
    shift = terms_of(value).get((), 0)
    if isinstance(inner := value - shift, Int) and inner.op == "quotient":
        x, first = map(as_dim, inner.args)
        return (x + shift * first) // (first * divisor)
    corners = [a // b for a in (low(value), high(value)) for b in (max(low(divisor), 1), max(high(divisor), 1))]
    if min(corners) == max(corners):
        return corners[0]
    return _atom("quotient", map(as_expr, (value, divisor)), None, min(corners), max(corners))


def _remainder(value: Dim, divisor: Dim) -> Dim:
    if isinstance(value, Int) and value.op == "remainder" and same(_split(as_dim(value.args[1]), divisor)[1], 0):
        return as_dim(value.args[0]) % divisor
    return _atom("remainder", map(as_expr, (value, divisor)), None, 0, high(divisor) - 1)


@remembered
def _largest(value: Dim) -> Dim:
    """An upper bound in terms of symbols, so that an index can be compared with a symbolic size."""
    total: _Terms = {}
    for atoms, coefficient in terms_of(value).items():
        term: _Terms = {(): coefficient}
        raised = coefficient > 0 and all(atom.low >= 0 for atom in atoms)
        for atom in atoms:
            term = _multiplied(term, terms_of(_largest_atom(atom) if raised else atom))
        total = _added(total, term)
    return _build(total)


def _largest_atom(atom: Int) -> Dim:
    if atom.op == "symbol" or not atom.args:
        return atom
    if atom.op == "data":
        return as_dim(atom.args[0].args[1]) - 1 if atom.args[0].op == "checked" else atom
    if is_size(atom):
        return atom
    if atom.op in ("variable", "remainder"):
        return as_dim(atom.args[-1]) - 1
    if atom.op == "min":
        return _largest(as_dim(atom.args[1]))
    if atom.op == "quotient":
        count, rest = _split(_largest(as_dim(atom.args[0])) + 1, as_dim(atom.args[1]))
        if same(rest, 0):
            return count - 1
    return atom
