"""Restates a node as a combination of partial results, where even one element of it reads too much.

The new nodes may still be too large. They are cut in their turn.
"""

from collections.abc import Callable

from anygpu.compiler.passes.restate import averaged
from anygpu.compiler.passes.split.boxes import middle, replaced
from anygpu.compiler.passes.split.slicing import is_understood
from anygpu.graph import JOINS, Node, ir, is_one
from anygpu.graph.dtypes import INT32, summed
from anygpu.graph.expr import example, same
from anygpu.graph.node import DECOMPOSITIONS


def in_partial_results(node: Node, room: int) -> Node | None:
    """`room` is how many elements a binding holds."""
    if node.op in DECOMPOSITIONS:
        return node.decomposition(list(node.inputs))
    return _RULES[node.op](node, room) if node.op in _RULES and is_understood(node) else None


def _halves(x: Node, axis: int) -> list[Node]:
    at = middle(range(length := int(x.shape[axis])))
    return ir.split(x, [at, length - at], axis)


def _longest(x: Node, axes: list[int], least: int = 2) -> int | None:
    long = [axis for axis in axes if example(x.shape[axis]) >= least]
    return max(long, key=lambda axis: example(x.shape[axis]), default=None)


def _widened(x: Node) -> Node:
    return ir.cast(x, summed(x.dtype)) if x.dtype.kind == "f" else x


def _product(node: Node, room: int) -> Node | None:
    x, w = node.inputs
    if example(w.shape[-2]) < 2 or node.attrs.get("groups", 1) != 1:
        return None
    pairs = zip(_halves(_widened(x), -1), _halves(_widened(w), -2))
    first, second = (ir.emit(node.op, pair, node.shape, pair[0].dtype, **node.attrs) for pair in pairs)
    return ir.cast(first + second, node.dtype)


def _reduce(node: Node, room: int) -> Node | None:
    x, kind = _widened(node.inputs[0]), node.attrs["kind"]
    # The outermost axis is the one that its producer was most likely cut along.
    if (axis := next((axis for axis in node.attrs["axes"] if example(x.shape[axis]) > 1), None)) is None:
        return None
    parts = (ir.reduce(kind.replace("mean", "sum"), part, node.attrs["axes"], True) for part in _halves(x, axis))
    return averaged(node, ir.elementwise(JOINS[kind], *parts))


def _scan(node: Node, room: int) -> Node | None:
    if example(node.shape[-1]) < 2:
        return None
    first, second = (ir.scan(node.attrs["kind"], part, -1) for part in _halves(_widened(node.inputs[0]), -1))
    carried = ir.elementwise(JOINS[node.attrs["kind"]], first[..., -1:], second)
    return ir.cast(ir.concat([first, carried], -1), node.dtype)


def _tournament(node: Node, room: int) -> Node | None:
    """The best of each stretch meet in a final. They keep their order, so ties still go to the lower index."""
    (x,), (axis,) = node.inputs, node.attrs.get("axes", (node.ndim - 1,))
    length, kept = int(x.shape[axis]), int(node.shape[axis])
    if length <= room or 2 * kept > room:
        return None
    places, values = [], []
    for start in range(0, length, room):
        part = ir.slice_axis(x, axis, start, start + room)
        best = ir.rebuild(node, [part], replaced(node.shape, axis, min(kept, int(part.shape[axis]))))
        places.append(best + start)
        values.append(ir.take_along_axis(part, best, axis, trusted=True))
    final = ir.rebuild(node, [ir.concat(values, axis)])
    return ir.take_along_axis(ir.concat(places, axis), final, axis, trusted=True)


def _pad(node: Node, room: int) -> Node | None:
    """Borders that repeat far parts of the tensor are joined to it as slices."""
    (x,), mode = node.inputs, node.attrs["mode"]
    if mode not in ("wrap", "reflect", "symmetric"):
        return None
    skipped = int(mode == "reflect")
    for axis, before in enumerate(node.attrs["before"]):
        if same(node.shape[axis], x.shape[axis]):
            continue
        size, before = int(x.shape[axis]), int(before)
        if max(before, after := int(node.shape[axis]) - size - before) > size - skipped:
            return None
        source = x if mode == "wrap" else ir.flip(x, axis)
        head = ir.slice_axis(source, axis, size - skipped - before, size - skipped)
        x = ir.concat([head, x, ir.slice_axis(source, axis, skipped, skipped + after)], axis)
    return x


def _indexed_axes(node: Node) -> list[int]:
    return [axis for axis, follows in enumerate(node.attrs["follows"]) if follows is None]


def _checked(node: Node, indices: list[Node]) -> list[Node]:
    """Indices counted from the front. Looking them up in 0, 1, 2, ... reports one that is out of range."""
    if node.attrs["trusted"]:
        return [ir.cast(index, INT32) for index in indices]
    # Not marked constant, so that it takes no memory.
    counts = [Node("iota", (), (node.inputs[0].shape[axis],), INT32, {}, False) for axis in _indexed_axes(node)]
    return [
        ir.emit("gather", pair, pair[1].shape, INT32, follows=(None,), trusted=False) for pair in zip(counts, indices)
    ]


def _gather(node: Node, room: int) -> Node | None:
    table, *indices = node.inputs
    if (axis := _longest(table, _indexed_axes(node))) is None:
        return None
    indices, place = _checked(node, indices), _indexed_axes(node).index(axis)
    first, second = _halves(table, axis)

    def looked_up(part: Node, index: Node) -> Node:
        inside = ir.clip(index, 0, part.shape[axis] - 1)
        return ir.rebuild(node, [part, *replaced(indices, place, inside)], trusted=True)

    index, seam = indices[place], first.shape[axis]
    return ir.where(index < seam, looked_up(first, index), looked_up(second, index - seam))


def _scatter(node: Node, room: int) -> Node | None:
    data, updates, *indices = node.inputs
    if example(updates.size) > example(data.size):
        return _scatter_in_turns(node)
    if (axis := _longest(data, _indexed_axes(node), least=4)) is None:
        return _scatter_in_turns(node)
    indices, place = _checked(node, indices), _indexed_axes(node).index(axis)
    results, start = [], 0
    for part in _halves(data, axis):
        # Updates that belong to the other half go to a spare row, which is dropped.
        length, index = int(part.shape[axis]), indices[place] - start
        roomy = ir.pad(part, replaced([(0, 0)] * data.ndim, axis, (0, 1)))
        own = replaced(indices, place, ir.where((index >= 0) & (index < length), index, length))
        written = ir.rebuild(node, [roomy, updates, *own], roomy.shape, trusted=True)
        results.append(ir.slice_axis(written, axis, 0, length))
        start += length
    return ir.concat(results, axis)


def _scatter_in_turns(node: Node) -> Node | None:
    data, *rest = node.inputs
    free = [axis for axis in range(rest[0].ndim) if axis not in node.attrs["follows"]]
    if (axis := _longest(rest[0], free)) is None:
        return None
    for operands in zip(*([x, x] if is_one(x.shape[axis]) else _halves(x, axis) for x in rest)):
        data = ir.rebuild(node, [data, *operands])
    return data


_RULES: dict[str, Callable[[Node, int], Node | None]] = {
    "matmul": _product,
    "conv": _product,
    "conv_transpose": _product,
    "reduce": _reduce,
    "scan": _scan,
    "arg_reduce": _tournament,
    "argsort": _tournament,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
}
