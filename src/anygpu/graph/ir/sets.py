"""Finding equal rows, by sorting."""

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.graph.dtypes import INT64
from anygpu.graph.ir.selection import segment_reduce
from anygpu.graph.node import Node
from anygpu.graph.primitives.elementwise import elementwise, equal, iota, where
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.joins import pad
from anygpu.graph.primitives.reductions import reduce, scan
from anygpu.graph.primitives.sorting import argsort
from anygpu.graph.primitives.views import full, reshape

__all__ = ["distinct_rows"]


class Distinct(NamedTuple):
    """`places` gives each row's number among the `total` distinct ones. `firsts` and `repeats` have spare entries."""

    total: Node
    firsts: Node
    places: Node
    repeats: Node


def distinct_rows(rows: Node, by_value: bool) -> Distinct:
    """Numbers the rows of a matrix that is not empty, in order of value or else of first appearance."""
    length = rows.shape[0]
    if rows.shape[1] == 0:
        rows = full((length, 1), 0, INT64)
    if rows.dtype.kind == "f":
        # Sorting may tell the two zeros apart.
        rows = where(equal(rows, 0), 0, rows)
    # Each round halves the width: a pair of entries becomes its rank among all pairs, which sorts as the pair does.
    while rows.shape[1] > 2:
        pairs = reshape(pad(rows, [(0, 0), (0, rows.shape[1] % 2)]), (-1, 2))
        rows = reshape(_ranks([pairs[:, 0], pairs[:, 1]]), (length, -1))
    places, positions = _ranks([rows[:, column] for column in range(rows.shape[1])]), iota(length)
    if not by_value:
        first = take(segment_reduce("min", positions, places, length), places, trusted=True)
        places = take(scan("sum", equal(first, positions), 0), first, trusted=True) - 1
    firsts = segment_reduce("min", positions, places, length)
    repeats = segment_reduce("sum", full((length,), 1, INT64), places, length)
    return Distinct(reduce("max", places) + 1, firsts, places, repeats)


def _ranks(keys: Sequence[Node]) -> Node:
    """How many distinct tuples of keys are below each one. NaN is largest, and equals itself."""
    length = keys[0].shape[0]
    order = argsort(keys[-1], length, largest=False)
    for key in reversed(keys[:-1]):
        order = take(order, argsort(take(key, order, trusted=True), length, largest=False), trusted=True)
    before = pad(order, [(1, 0)], "edge")[:length]
    alike: Node | None = None
    for key in keys:
        a, b = take(key, order, trusted=True), take(key, before, trusted=True)
        matches = equal(a, b) | (elementwise("isnan", a) & elementwise("isnan", b))
        alike = matches if alike is None else alike & matches
    assert alike is not None
    return segment_reduce("sum", scan("sum", ~alike, 0), order, length)
