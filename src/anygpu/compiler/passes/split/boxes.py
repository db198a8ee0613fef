"""Rectangular parts of a tensor.

A box is measured in the sizes of the run being traced. An axis that it covers whole stays symbolic, and any other is
specialised once a tensor is made for the box.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, Shape, example

Box: TypeAlias = tuple[range, ...]
# A box as NumPy's index, which leaves whole axes open.
Region: TypeAlias = tuple[slice, ...]

T = TypeVar("T")


def whole(x: Node) -> Box:
    return tuple(range(example(size)) for size in x.shape)


def covers(span: range, size: Dim) -> bool:
    return len(span) == example(size)


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def replaced(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def halves(box: Box, axis: int, at: int) -> tuple[Box, Box]:
    return replaced(box, axis, range(box[axis].start, at)), replaced(box, axis, range(at, box[axis].stop))


def middle(span: range) -> int:
    """Rounded, so that the shards keep whole vectors, tiles and blocks of quantised weights."""
    unit = 256 if len(span) >= 2048 else 32 if len(span) >= 256 else 4 if len(span) >= 8 else 1
    return (span.start + len(span) // 2 + unit // 2) // unit * unit


def clipped(start: int, stop: int, size: Dim) -> range:
    """The part that lies within an axis, or else the axis's nearest entry."""
    first = min(max(start, 0), example(size) - 1)
    return range(first, max(min(stop, example(size)), first + 1))


def specialise(*sizes: Dim) -> None:
    """Record guards that hold the sizes at their present values."""
    for size in sizes:
        int(size)


def shape_of(x: Node, box: Box) -> Shape:
    specialise(*(size for span, size in zip(box, x.shape) if not covers(span, size)))
    return tuple(size if covers(span, size) else len(span) for span, size in zip(box, x.shape))


def region_of(x: Node, box: Box) -> Region:
    return tuple(
        slice(None) if covers(span, size) else slice(span.start, span.stop) for span, size in zip(box, x.shape)
    )


def cropped(x: Node, held: Box, wanted: Box) -> Node:
    """The `wanted` box of a tensor, of which x is the `held` one."""
    inner = tuple(range(span.start - own.start, span.stop - own.start) for span, own in zip(wanted, held))
    starts = tuple(span.start for span in inner)
    return ir.emit("slice", [x], shape_of(x, inner), x.dtype, starts=starts, steps=(1,) * x.ndim)
