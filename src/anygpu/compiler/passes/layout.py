"""Sinks transposes towards the outputs, where most meet their inverse and cancel."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from anygpu.compiler.passes.rewrite import Readers, rewrite
from anygpu.graph import Graph, Node, inverse, ir, is_one, keeps_order, reshape_groups
from anygpu.graph.expr import Dim, same_shape

T = TypeVar("T")

_ON_AXES = ("reduce", "arg_reduce", "softmax", "normalize")


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _through_reshape, _through_gather, _through_others)


def _permuted(values: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def _is_transposed(node: Node) -> bool:
    return node.op == "transpose" and not node.is_constant


def _through_others(node: Node, readers: Readers) -> Node | None:
    if node.op not in ("elementwise", "cast", "broadcast", "concat", "slice", "pad", *_ON_AXES):
        return None
    if (order := _vote(node)) is None:
        return None
    back = inverse(order)
    changed: dict[str, object] = {
        name: _permuted(node.attrs[name], back) for name in ("starts", "steps", "before") if name in node.attrs
    }
    if "axis" in node.attrs:
        changed["axis"] = order[node.attrs["axis"]]
    if "axes" in node.attrs:
        changed["axes"] = tuple(sorted(order[axis] for axis in node.attrs["axes"]))
    inputs = [_undone(operand, back) for operand in node.inputs]
    return ir.transpose(ir.rebuild(node, inputs, _permuted(node.shape, back), **changed), order)


def _undone(node: Node, back: Sequence[int]) -> Node:
    turned = ir.transpose(node, back)
    if turned.op == "transpose" and keeps_order(turned.inputs[0].shape, turned.attrs["order"]):
        return ir.reshape(turned.inputs[0], turned.shape)
    return turned


def _vote(node: Node) -> tuple[int, ...] | None:
    """The transposition to move past a node: one that does not leave more of its large operands transposed."""
    live = [x for x in node.inputs if not x.is_constant]
    large = live if node.op == "concat" else [x for x in live if same_shape(x.shape, node.shape)] or live
    orders: Counter[tuple[int, ...]] = Counter(x.attrs["order"] for x in large if _is_transposed(x))
    if not orders:
        return None
    ((order, votes),) = orders.most_common(1)
    # An input's layout is an accident of the format, so it does not count.
    against = sum(x.op != "input" for x in large) - votes
    return order if votes > against else None


def _through_reshape(node: Node, readers: Readers) -> Node | None:
    """Possible where each run of axes that the reshape joins is in order before the transposition too."""
    if node.op != "reshape" or not _is_transposed(turned := node.inputs[0]):
        return None
    source, order = turned.inputs[0], turned.attrs["order"]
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
    shape: Sequence[Dim] = _permuted(node.shape, stored)
    return ir.transpose(ir.emit("reshape", [source], shape, node.dtype), inverse(stored))


def _through_gather(node: Node, readers: Readers) -> Node | None:
    if node.op != "gather" or not _is_transposed(turned := node.inputs[0]) or turned.ndim != node.ndim:
        return None
    order, follows = turned.attrs["order"], node.attrs["follows"]
    back = inverse(order)
    indices = dict(zip((axis for axis, other in enumerate(follows) if other is None), node.inputs[1:]))
    inputs = [turned.inputs[0], *(_undone(indices[axis], back) for axis in back if axis in indices)]
    moved = tuple(None if follows[axis] is None else order[follows[axis]] for axis in back)
    return ir.transpose(ir.rebuild(node, inputs, _permuted(node.shape, back), follows=moved), order)
