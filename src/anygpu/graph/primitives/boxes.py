"""Rectangular parts of a tensor, in which primitives say how they are cut into shards.

A box is measured in the sizes of the run being traced. An axis that it covers whole stays symbolic, and any other is
specialised once a tensor is made for the box.
"""

from collections.abc import Sequence

from anygpu.graph.expr import Dim, Shape, example, same
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.emit import rebuild
from anygpu.graph.shapes import is_one


def whole(x: Node) -> Box:
    return tuple(range(example(size)) for size in x.shape)


def covers(span: range, size: Dim) -> bool:
    return len(span) == example(size)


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


def broadcast_box(x: Node, box: Sequence[range]) -> Box:
    return tuple(range(1) if is_one(size) else span for span, size in zip(box, x.shape))


def alike(
    node: Node, box: Box, needs: Sequence[Box], fixed: Sequence[Dim] = (), primitive: Primitive | None = None
) -> Slicing:
    """The same operation on parts. `fixed` are the sizes whose present values the parts were worked out from."""

    def build(parts: list[Node]) -> Node:
        specialise(*fixed)
        return rebuild(node, parts, shape_of(node, box), primitive)

    return Slicing(box, list(zip(node.inputs, needs, strict=True)), build)


def element_by_element(node: Node, box: Box) -> Slicing:
    return alike(node, box, [broadcast_box(x, box) for x in node.inputs])


def rows_line_up(node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
    """Whether each operand has those axes in the same places, and as long."""
    return all(
        own == axes and all(same(x.shape[axis], node.shape[axis]) for axis in axes)
        for x, own in zip(node.inputs, operand_axes)
    )
