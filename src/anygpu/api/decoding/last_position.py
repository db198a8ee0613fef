"""Computes only the last position of the logits, by moving that slice up through all that works row by row."""

import functools
from collections.abc import Container

from anygpu.graph import Node, inherit, ir, is_one
from anygpu.graph.expr import product, same
from anygpu.graph.shapes import replaced

# Far more than lie between the last attention and the logits, and far less than Python's limit on recursion.
_DEEPEST = 100


def last_position(logits: Node, needed: Container[Node]) -> Node:
    """logits[:, -1:]. The `needed` nodes are computed whole anyway."""

    @functools.cache
    def last(node: Node, axis: int) -> Node:
        if is_one(node.shape[axis]):
            return node
        if node in needed or node.is_constant or len(path) > _DEEPEST or (axes := _operand_axes(node, axis)) is None:
            result = ir.slice_axis(node, axis, -1, None)
        else:
            path.append(node)
            inputs = [x if own is None else last(x, own) for x, own in zip(node.inputs, axes)]
            result = ir.rebuild(path.pop(), inputs, replaced(node.shape, axis, 1))
        inherit([result], node)
        return result

    path: list[Node] = []
    return last(logits, 1)


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """Where each operand has the positions, or None if the node mixes them."""
    if node.is_a(ir.Elementwise, ir.Cast):
        return [axis] * len(node.inputs)
    if node.is_a(ir.Matmul):
        return [axis, None] if axis == node.ndim - 2 else None
    if isinstance(node.primitive, ir.OnRows):
        return None if axis in node.primitive.along(node) else [axis]
    if node.is_a(ir.Reshape):
        shape, before = node.inputs[0].shape, product(node.shape[:axis])
        for own, size in enumerate(shape):
            if same(size, node.shape[axis]) and same(product(shape[:own]), before):
                return [own]
    return None
