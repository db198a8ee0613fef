"""Slices whose bounds are tensors. A start that an input gives is data, so that moving a window needs no new plan.

Bounds are clamped to the axis, which shortens a window at the edges. So each run reads back the length, and only that.
"""

from collections.abc import Mapping
from typing import NamedTuple

from anygpu.graph.dtypes import INT32, INT64
from anygpu.graph.expr import Dim, example
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import Literal, as_tensor
from anygpu.graph.primitives.control import stored
from anygpu.graph.primitives.elementwise import cast, clip, iota, maximum, where
from anygpu.graph.primitives.formulas import formulas_of, is_known
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.inputs import must_read, sizes_of
from anygpu.graph.primitives.joins import stack
from anygpu.graph.primitives.views import reshape, slice_axis

__all__ = ["Span", "slice_spans", "spans_of"]


class _Entry(NamedTuple):
    """A bound that depends on data. Its whole tensor is kept, so that one read-back serves all its entries."""

    tensor: Node
    place: int

    def node(self) -> Node:
        return cast(reshape(self.tensor, (-1,))[self.place], INT64)


class Span(NamedTuple):
    """The bounds of Python's slice. `length` is the distance between two that move together."""

    start: Dim | _Entry | None
    stop: Dim | _Entry | None
    length: Dim | None = None

    @property
    def moves(self) -> bool:
        """A start that is read back anyway gains nothing as data, unless the length stays."""
        return isinstance(self.start, _Entry) and (self.length is not None or not must_read(self.start.tensor))

    def start_node(self) -> Node:
        assert isinstance(self.start, _Entry)
        return self.start.node()

    def settled(self) -> tuple[Dim | None, Dim | None]:
        """Data is pinned or read back."""
        start, stop = (sizes_of(x.tensor)[x.place] if isinstance(x, _Entry) else x for x in (self.start, self.stop))
        return start, stop


def spans_of(starts: Node, stops: Node) -> list[Span]:
    """One for each element of two tensors of the same size."""
    spans = []
    for place, (start, stop) in enumerate(zip(_formulas(starts), _formulas(stops), strict=True)):
        first = start if is_known(start) else _Entry(starts, place)
        last = stop if is_known(stop) else _Entry(stops, place)
        spans.append(Span(first, last, stop - start if is_known(stop - start) else None))
    return spans


def _formulas(x: Node) -> list[Dim]:
    found = formulas_of(x) if x.dtype.kind == "i" and not x.is_a(Literal) else None
    return sizes_of(x) if found is None else found


def slice_spans(x: Node, spans: Mapping[int, tuple[Span, int]]) -> Node:
    """Python's slices, with a span and a step for each axis that is cut."""
    moving = {axis: (span, step) for axis, (span, step) in spans.items() if span.moves and step > 0 and x.size != 0}
    for axis, (span, step) in spans.items():
        x = x if axis in moving else slice_axis(x, axis, *span.settled(), step)
    if not moving:
        return x
    firsts = [_clamped(span.start, x.shape[axis]) for axis, (span, _) in moving.items()]
    lasts = [_clamped(span.stop, x.shape[axis]) for axis, (span, _) in moving.items()]
    lengths = sizes_of(stored(stack([maximum(last - first, 0) for first, last in zip(firsts, lasts)])))
    for (axis, (span, step)), first, length in zip(moving.items(), firsts, lengths):
        if span.length is not None and example(length) == example(span.length) and length == span.length:
            length = span.length
        count = (length + step - 1) // step
        positions = iota(count, INT32) * min(step, 2**31 - 1) + first
        x = take(x, positions, axis, trusted=True)
    return x


def _clamped(bound: Dim | _Entry | None, size: Dim) -> Node:
    position = bound.node() if isinstance(bound, _Entry) else cast(as_tensor(size if bound is None else bound), INT64)
    return cast(clip(where(position < 0, position + size, position), 0, size), INT32)
