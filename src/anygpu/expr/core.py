"""The expression type: immutable, interned, and with a range where it is an integer."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from anygpu.dtypes import INT32_MAX, INT32_MIN, Kind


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

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return repr(self.payload) if self.op == "const" else f"{self.op}({', '.join(map(repr, self.args))})"


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_serials = itertools.count()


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
    key = (op, kind, tuple(arg.serial for arg in args), repr(payload) if isinstance(payload, float) else payload)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = cls()
            found.op, found.kind, found.args, found.payload = op, kind, args, payload
            found.low, found.high = bounds
            found.serial = next(_serials)
    return found


def const(value: float, kind: Kind) -> Expr:
    """A literal. Integers that do not fit saturate."""
    if kind == "f32":
        return intern("const", kind, payload=float(value))
    if kind == "bool":
        return intern("const", kind, payload=bool(value))
    low, high = (INT32_MIN, INT32_MAX) if kind == "i32" else (0, 2**32 - 1)
    whole = 0 if math.isnan(value) else int(min(max(value, low), high))
    return intern("const", kind, payload=whole, bounds=(whole, whole))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under the roots once, arguments first."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, finished = stack.pop()
        if finished:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))
    return order
