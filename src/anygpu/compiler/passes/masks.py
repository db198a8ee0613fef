"""Exporters expand attention's mask to a row for each query before they compute on it, even if it hides nothing."""

from anygpu.graph import Node, inherit, ir, is_one
from anygpu.graph.dtypes import BOOL

_LONGEST_FORMULA = 6
# A larger constant would take too long to look through.
_LARGEST_CONSTANT = 1 << 20


def narrowed(x: Node, depth: int = _LONGEST_FORMULA) -> Node:
    """A tensor that broadcasts to x, computed before its operands are expanded."""
    if x.is_a(ir.Broadcast) and depth:
        return narrowed(x.inputs[0], depth - 1)
    if not depth or x.is_constant or not x.is_a(ir.Elementwise, ir.Cast):
        return x
    inputs = [narrowed(operand, depth - 1) for operand in x.inputs]
    shape = tuple(1 if all(is_one(y.shape[axis]) for y in inputs) else x.shape[axis] for axis in range(x.ndim))
    if sum(map(is_one, shape)) == sum(map(is_one, x.shape)):
        return x
    inherit([result := ir.rebuild(x, inputs, shape)], x)
    return result


def changes_nothing(mask: Node) -> bool:
    if not mask.is_constant or mask.size > _LARGEST_CONSTANT:
        return False
    return bool(ir.value_of(mask).all() if mask.dtype == BOOL else not ir.value_of(mask).any())
