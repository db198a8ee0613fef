"""Sinks transposes towards the outputs, where most meet their inverse and cancel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from anygpu.compiler.passes.rewrite import Readers, matching, rewrite
from anygpu.graph import Graph, Node, inverse, ir, is_one, keeps_order, reshape_groups
from anygpu.graph.expr import Dim, same_shape
from anygpu.graph.shapes import permuted


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _through_reshape, _through_gather, _through_others) if graph.has(ir.Transpose) else graph


def _is_transposed(node: Node) -> bool:
    return isinstance(node.primitive, ir.Transpose) and not node.is_constant


def _through_others(node: Node, readers: Readers) -> Node | None:
    if not any(map(_is_transposed, node.inputs)) or (order := _vote(node)) is None:
        return None
    if (primitive := node.primitive.before_transpose(order)) is None:
        return None
    back = inverse(order)
    inputs = [_undone(operand, back) for operand in node.inputs]
    moved = ir.rebuild(node, inputs, permuted(node.shape, back), primitive)
    return ir.emit(ir.Transpose(order), [moved], permuted(moved.shape, order), moved.dtype)


def _undone(node: Node, back: tuple[int, ...]) -> Node:
    if isinstance(node.primitive, ir.Constant) and node.primitive.value.size == 1:
        return node
    turned = ir.emit(ir.Transpose(back), [node], permuted(node.shape, back), node.dtype)
    if turned.is_a(ir.Transpose) and keeps_order(turned.inputs[0].shape, ir.Transpose.of(turned).order):
        return ir.reshape(turned.inputs[0], turned.shape)
    return turned


def _vote(node: Node) -> tuple[int, ...] | None:
    """The transposition to move past a node: one that does not leave more of its large operands transposed."""
    live = [x for x in node.inputs if not x.is_constant]
    if len(live) == 1:
        return ir.Transpose.of(live[0]).order
    large = live if node.is_a(ir.Concat) else [x for x in live if same_shape(x.shape, node.shape)] or live
    orders: Counter[tuple[int, ...]] = Counter(ir.Transpose.of(x).order for x in large if _is_transposed(x))
    if not orders:
        return None
    ((order, votes),) = orders.most_common(1)
    # An input's layout is an accident of the format, so it does not count.
    against = sum(not x.is_a(ir.Input) for x in large) - votes
    return order if votes > against else None


@matching(ir.Reshape)
def _through_reshape(node: Node, readers: Readers) -> Node | None:
    """Possible where each run of axes that the reshape joins is in order before the transposition too."""
    if not node.is_a(ir.Reshape) or not _is_transposed(turned := node.inputs[0]):
        return None
    source, order = turned.inputs[0], ir.Transpose.of(turned).order
    rank = {axis: place for place, axis in enumerate(a for a in range(source.ndim) if not is_one(source.shape[a]))}
    places: dict[int, int] = {}
    for old, new in reshape_groups(turned.shape, node.shape):
        run = [rank[order[axis]] for axis in old]
        if not run or run != list(range(run[0], run[0] + len(run))):
            return None
        places |= dict.fromkeys(new, run[0])
    # An axis of size 1 stays behind its left neighbour.
    keys: list[int] = []
    for axis in range(node.ndim):
        keys.append(places.get(axis, keys[-1] if keys else -1))
    stored = sorted(range(node.ndim), key=keys.__getitem__)
    shape: Sequence[Dim] = permuted(node.shape, stored)
    return ir.transpose(ir.emit(ir.Reshape(), [source], shape, node.dtype), inverse(stored))


@matching(ir.Gather)
def _through_gather(node: Node, readers: Readers) -> Node | None:
    if not node.is_a(ir.Gather) or not _is_transposed(turned := node.inputs[0]) or turned.ndim != node.ndim:
        return None
    gather, order = ir.Gather.of(node), ir.Transpose.of(turned).order
    back = inverse(order)
    indices = dict(zip(gather.indexed_axes, node.inputs[1:]))
    inputs = [turned.inputs[0], *(_undone(indices[axis], back) for axis in back if axis in indices)]
    moved = tuple(None if axis is None else order[axis] for axis in permuted(gather.follows, back))
    return ir.transpose(ir.rebuild(node, inputs, permuted(node.shape, back), replace(gather, follows=moved)), order)
