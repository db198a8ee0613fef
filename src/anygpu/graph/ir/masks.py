"""Removes the read-back from `y[mask] = f(x[mask])`.

The count of a mask's elements is first a symbol that nothing binds. When the rows are scattered back, all that was
computed on them is made again with as many rows as the mask has elements, and the spare rows take no part. If the
count is of any other use, the trace is repeated with a read-back for it.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from anygpu.errors import Error
from anygpu.graph.expr import Dim, Guards, Int, example, same, walk
from anygpu.graph.expr.index import unbound_count
from anygpu.graph.graph import ancestors, attribute, current_source
from anygpu.graph.ir.selection import nonzero
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import Sizes
from anygpu.graph.primitives.elementwise import iota, where
from anygpu.graph.primitives.emit import rebuild
from anygpu.graph.primitives.indexing import Gather, Indexing, Scatter
from anygpu.graph.primitives.inputs import Input, Reads, sizes_of
from anygpu.graph.primitives.joins import pad
from anygpu.graph.primitives.views import corner, reshape, slice_axis

_Results = TypeVar("_Results", bound=Iterable[Node])


@dataclass(frozen=True, eq=False)
class _Selection:
    symbol: Int
    capacity: Dim
    count: Node
    # The positions, with `symbol` rows.
    rows: Node
    sources: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Attempt:
    # The model's nodes whose count is read back.
    read: set[str]
    guards: Guards = field(default_factory=Guards)
    selections: dict[Node, _Selection] = field(default_factory=dict)
    widened: dict[Node, Node] = field(default_factory=dict)

    def used_in(self, values: Iterable[Any]) -> list[_Selection]:
        parts = set(walk(value for value in values if isinstance(value, Int)))
        return [selection for selection in self.selections.values() if selection.symbol in parts]


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def sparing_reads(trace: Callable[[], _Results], inputs: Iterable[Node], read: set[str]) -> _Results:
    """The result of `trace`. `read` collects the nodes that need a read-back, so that later traces know."""
    pins = [Input.of(node).pin for node in ancestors(inputs, lambda node: node.is_constant) if node.is_a(Input)]
    reads = next((pin.reads for pin in pins if pin.reads), None) or Reads(Guards())
    while True:
        attempt, before = _Attempt(read), (dict(reads.taken), dict(reads.guards.assumed))
        token = _attempt.set(attempt)
        try:
            results = trace()
        except Error:
            if not (leaked := list(attempt.selections.values())):
                raise
        else:
            nodes = ancestors([*results, *reads.taken], lambda node: node.is_constant)
            guarded = [size for size, _ in (*attempt.guards.assumed, *reads.guards.assumed)]
            if not (leaked := attempt.used_in([*guarded, *(size for node in nodes for size in _sizes_in(node))])):
                return results
        finally:
            _attempt.reset(token)
        read.update(source for selection in leaked for source in selection.sources)
        reads.taken, reads.guards.assumed = before


def positions_of(mask: Node) -> Node:
    """A row for each element that is not 0."""
    attempt, source = _attempt.get(), current_source.get()
    if attempt is not None and mask in attempt.selections and source not in attempt.read:
        attempt.selections[mask].sources.add(source)
        return attempt.selections[mask].rows
    positions, count = nonzero(mask)
    if attempt is None or source in attempt.read or count.is_constant or positions.size == 0:
        return positions[: sizes_of(count)[0]]
    symbol = unbound_count(f"count{len(attempt.selections)}", example(mask.size) + 1, attempt.guards)
    rows = corner(positions, (symbol, mask.ndim))
    attribute([rows, count], [source])
    attempt.selections[mask] = _Selection(symbol, mask.size, count, rows, {source})
    attempt.widened[rows] = positions
    return rows


def settled(x: Node) -> Node:
    """A scatter's result, computed without the counts of masks if its own shape has none and the rows allow it."""
    attempt = _attempt.get()
    if attempt is None or not x.is_a(Scatter) or attempt.used_in(x.shape) or not attempt.used_in(x.inputs[1].shape):
        return x

    def is_plain(node: Node) -> bool:
        return node in attempt.widened or (node is not x and not attempt.used_in(_sizes_in(node)))

    attribute([x], [current_source.get()])
    for node in ancestors([x], is_plain):
        if not is_plain(node):
            if (wide := _widened(node, attempt)) is None:
                return x
            attribute([wide], node.sources or ())
            attempt.widened[node] = wide
    return attempt.widened.get(x, x)


def _sizes_in(node: Node) -> list[Any]:
    attrs = [value if isinstance(value, tuple) else (value,) for value in vars(node.primitive).values()]
    values = np.ravel(node.primitive.value) if isinstance(node.primitive, Sizes) else ()
    return [*node.shape, *values, *(size for value in attrs for size in value)]


def _widened(node: Node, attempt: _Attempt) -> Node | None:
    """The node on all rows, or None if spare rows might reach the others."""
    by_symbol = {selection.symbol: selection for selection in attempt.selections.values()}

    def counted(x: Node) -> dict[int, _Selection]:
        return {
            axis: by_symbol[size] for axis, size in enumerate(x.shape) if isinstance(size, Int) and size in by_symbol
        }

    axes = counted(node)
    others = [size for place, size in enumerate(_sizes_in(node)) if place not in axes]
    operand_axes = [list(counted(x)) for x in node.inputs]
    if attempt.used_in(others) or not node.primitive.keeps_rows(node, list(axes), operand_axes):
        return None
    inputs = [attempt.widened.get(x, x) for x in node.inputs]
    shape = tuple(axes[axis].capacity if axis in axes else size for axis, size in enumerate(node.shape))
    if not isinstance(indexing := node.primitive, Indexing):
        return rebuild(node, inputs, shape)

    first = 1 + node.is_a(Scatter)
    rows = node if node.is_a(Gather) else node.inputs[1]
    indexed = indexing.indexed_axes
    followed = [(size, rows.shape[at]) for size, at in zip(node.inputs[0].shape, indexing.follows) if at is not None]
    if not indexed or any(attempt.used_in(pair) and not same(*pair) for pair in followed):
        return None
    indices, data = inputs[first:], inputs[0]
    spare = data.shape[indexed[0]]
    for place, axis in enumerate(indexed):
        # A scatter's first index gets a spare row too, so -1 and the checked range must be settled here.
        selection = counted(node.inputs[0]).get(axis)
        if selection or (node.is_a(Scatter) and place == 0):
            size = selection.count if selection else spare
            index = where(indices[place] < 0, indices[place] + size, indices[place])
            indices[place] = where((index < 0) | (index >= size), data.shape[axis] + 1, index)
    for axis, selection in counted(rows).items():
        sizes = [selection.capacity if other == axis else 1 for other in range(rows.ndim)]
        is_used = reshape(iota(selection.capacity), sizes) < selection.count
        indices = [where(is_used, index, 0 if place or first == 1 else spare) for place, index in enumerate(indices)]
    if node.is_a(Gather):
        return rebuild(node, [data, *indices], shape)
    roomy = pad(data, [(0, int(axis == indexed[0])) for axis in range(data.ndim)])
    return slice_axis(rebuild(node, [roomy, inputs[1], *indices], roomy.shape), indexed[0], 0, spare)
