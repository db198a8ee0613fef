"""TensorFlow's ways to cut tensors up: masked slices, and blocks of a picture as a batch."""

from collections.abc import Sequence
from typing import Any

from anygpu.errors import InputError
from anygpu.graph.expr import Dim, product
from anygpu.graph.ir.spans import Span, slice_spans, spans_of
from anygpu.graph.node import Node
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.inputs import sizes_of
from anygpu.graph.primitives.joins import pad
from anygpu.graph.primitives.views import reshape, transpose

__all__ = ["batch_to_space", "space_to_batch", "strided_slice"]

Margins = Sequence[Sequence[Dim]]


def strided_slice(
    x: Node,
    begin: Node,
    end: Node,
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Node:
    """NumPy's basic indexing, spelled with a bit of each mask for each entry of the subscript."""
    if not begin.size == end.size == len(strides):
        given = f"begin {sizes_of(begin)}, end {sizes_of(end)} and strides {strides}"
        raise InputError(f"strided_slice: {given} differ in length.")
    if ellipsis_mask & (ellipsis_mask - 1):
        raise InputError(f"strided_slice: ellipsis_mask {ellipsis_mask} marks more than one ellipsis.")
    skipped = x.ndim - sum(not (ellipsis_mask | new_axis_mask) & 1 << place for place in range(len(strides)))
    if skipped < 0:
        raise InputError(f"{x.ndim - skipped} indices are too many for shape {x.shape}.")
    key: list[Any] = []
    spans: dict[int, tuple[Span, int]] = {}
    axis = 0
    for place, (span, step) in enumerate(zip(spans_of(begin, end), strides)):
        bit = 1 << place
        if ellipsis_mask & bit:
            key.append(Ellipsis)
            axis += skipped
            continue
        if new_axis_mask & bit:
            key.append(None)
            continue
        if not shrink_axis_mask & bit:
            key.append(slice(None))
            if (begin_mask | end_mask) & bit:
                span = Span(None if begin_mask & bit else span.start, None if end_mask & bit else span.stop)
            spans[axis] = span, step
        elif span.moves:
            key.append(0)
            x = take(x, span.start_node()[None], axis)
        else:
            key.append(Span(span.start, None).settled()[0])
        axis += 1
    return slice_spans(x, spans)[tuple(key)]


def space_to_batch(x: Node, block: Sequence[Dim], pads: Margins) -> Node:
    """Pad the axes after the batch, and make a picture of each position in the block."""
    rank = _block_rank("space_to_batch", x, block, pads)
    x = pad(x, [(0, 0), *((before, after) for before, after in pads), *[(0, 0)] * (x.ndim - rank - 1)])
    batch, space, rest = x.shape[0], x.shape[1 : rank + 1], x.shape[rank + 1 :]
    if any(size % step != 0 for size, step in zip(space, block)):
        raise InputError(f"space_to_batch: the padded sizes {space} are not multiples of block {tuple(block)}.")
    coarse = [size // step for size, step in zip(space, block)]
    x = reshape(x, [batch, *(size for pair in zip(coarse, block) for size in pair), *rest])
    order = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, x.ndim)]
    return reshape(transpose(x, order), [batch * product(block), *coarse, *rest])


def batch_to_space(x: Node, block: Sequence[Dim], crops: Margins) -> Node:
    """The inverse of `space_to_batch`."""
    rank = _block_rank("batch_to_space", x, block, crops)
    if x.shape[0] % product(block) != 0:
        raise InputError(f"batch_to_space: a batch of {x.shape[0]} does not fill blocks of {tuple(block)}.")
    batch, coarse, rest = x.shape[0] // product(block), x.shape[1 : rank + 1], x.shape[rank + 1 :]
    x = reshape(x, [*block, batch, *coarse, *rest])
    pairs = [place for axis in range(rank) for place in (rank + 1 + axis, axis)]
    x = transpose(x, [rank, *pairs, *range(2 * rank + 1, x.ndim)])
    x = reshape(x, [batch, *(size * step for size, step in zip(coarse, block)), *rest])
    return pad(x, [(0, 0), *((-before, -after) for before, after in crops), *[(0, 0)] * len(rest)])


def _block_rank(name: str, x: Node, block: Sequence[Dim], margins: Margins) -> int:
    if len(block) >= x.ndim or any(step < 1 for step in block):
        raise InputError(f"{name}: block {tuple(block)} must be positive sizes for axes 1 onwards of shape {x.shape}.")
    if len(margins) != len(block) or any(len(pair) != 2 or min(pair) < 0 for pair in margins):
        raise InputError(f"{name}: margins {margins} must be {len(block)} pairs, with no negative number.")
    return len(block)
