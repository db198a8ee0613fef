"""The expression type: immutable, interned, and with a range where it is an integer."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from anygpu.graph.dtypes import DTYPES, INT32_MAX, INT32_MIN, Kind, highest, lowest
from anygpu.support.threads import new_lock

__all__ = ["Expr", "const", "forget", "intern", "remembered", "walk"]


class Expr:
    """One scalar operation on other expressions. Equal structure means the same object.

    `op` is `const`, `load`, an index operation (see index.py) or a row of the scalar table.
    """

    __slots__ = ("__weakref__", "args", "high", "kind", "low", "op", "payload", "serial")

    op: str
    kind: Kind
    args: tuple[Expr, ...]
    payload: Any
    low: int
    high: int
    serial: int

    def __repr__(self) -> str:
        return repr(self.payload) if self.op == "const" else f"{self.op}({', '.join(map(repr, self.args))})"


E = TypeVar("E", bound=Expr)
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = new_lock()
_serials = itertools.count()
_caches: list[Any] = []
_RANGES = {kind: (lowest(dtype), highest(dtype)) for kind, dtype in DTYPES.items()}


def intern(
    op: str,
    kind: Kind,
    args: Iterable[Expr] = (),
    payload: Hashable = None,
    bounds: tuple[int, int] = (INT32_MIN, INT32_MAX),
    cls: type[Expr] = Expr,
) -> Expr:
    args = tuple(args)
    # A float's text tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, kind, repr(payload) if isinstance(payload, float) else payload, *[arg.serial for arg in args])
    if (found := existing(key)) is None:
        found = cls()
        found.op, found.kind, found.args, found.payload = op, kind, args, payload
        found.low, found.high = bounds
        found = unique(key, found)
    return found


def existing(key: Hashable) -> Expr | None:
    return _interned.get(key)


def unique(key: Hashable, new: E) -> E:
    """The one expression under a key, which is `new` unless another thread was first."""
    new.serial = next(_serials)
    with _interning:
        return cast(E, _interned.setdefault(key, new))


def remembered(function: F) -> F:
    """Kernels do the same algebra for each lane, and alike layers do it again. `forget` lets the results go."""
    _caches.append(cached := functools.lru_cache(1 << 16)(function))
    return cast(F, cached)


def forget() -> None:
    """Remembered expressions keep tensors alive, and their age orders the terms of a sum."""
    for cached in _caches:
        cached.cache_clear()


def const(value: float, kind: Kind) -> Expr:
    """A literal. Integers that do not fit saturate."""
    if kind in ("f32", "f64"):
        return intern("const", kind, payload=float(value))
    if kind == "bool":
        return intern("const", kind, payload=bool(value))
    low, high = _RANGES[kind]
    whole = 0 if math.isnan(value) else int(min(max(value, low), high))
    return intern("const", kind, payload=whole, bounds=(whole, whole))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under the roots once, arguments first."""
    return post_order(roots, operator.attrgetter("args"))


def post_order(roots: Iterable[T], children: Callable[[T], Sequence[T]]) -> list[T]:
    """With no recursion, since graphs and expressions can be very deep."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[Any, Iterator[T]]] = []
    rest = iter(roots)
    while True:
        for item in rest:
            if item not in seen:
                seen.add(item)
                if below := children(item):
                    stack.append((item, rest))
                    rest = iter(below)
                    break
                order.append(item)
        else:
            if not stack:
                return order
            item, rest = stack.pop()
            order.append(item)
