"""Restates the 64-bit nodes that have no kernel of their own: sorts, scatters, long sums and composites."""

from anygpu.compiler.passes.doubles import spelled_out
from anygpu.compiler.passes.restate import LONGEST_LOOP, first_best, in_blocks, in_stages, sort_keys
from anygpu.compiler.passes.rewrite import Readers, rewrite
from anygpu.graph import JOINS, Graph, Node, Primitive, ir
from anygpu.graph.dtypes import FLOAT32, FLOAT64, INT32, INT32_MIN, is_wide
from anygpu.graph.expr import typical

_DEEPEST = 4 * LONGEST_LOOP


def restate_wide(graph: Graph) -> Graph:
    """Gives the same graph if there is nothing to do."""
    while (restated := rewrite(graph, _restated)).outputs != graph.outputs:
        graph = restated
    return graph


def _restated(node: Node, readers: Readers) -> Node | None:
    if not node.inputs or not is_wide(node.inputs[-1 if node.is_a(ir.Elementwise) else 0].dtype):
        return None
    match node.primitive:
        case ir.Elementwise():
            return spelled_out(node)
        case ir.Argsort():
            return _sorted_by_words(node)
        case ir.Matmul():
            return _deep_product(node)
        case ir.Scatter():
            return _scattered(node)
        case composite if composite.core is not None:
            return node.primitive.decompose(node, *node.inputs)
        case Primitive(computes_in_float32=True) | ir.Sample(method="bilinear") if node.dtype == FLOAT64:
            inputs = [ir.cast(x, FLOAT32) if x.dtype == FLOAT64 else x for x in node.inputs]
            return ir.cast(ir.emit(node.primitive, inputs, node.shape, FLOAT32), FLOAT64)
    return in_stages(node, readers) or first_best(node, readers)


def _sorted_by_words(node: Node) -> Node:
    """Sorts are stable, so one by the low word and then one by the high word make one by both."""
    keys = sort_keys(node.inputs[0])
    high, low = ir.cast(ir.elementwise("right_shift", keys, 32), INT32), ir.cast(keys, INT32) ^ INT32_MIN
    by_low = ir.rebuild(node, [low], keys.shape)
    by_high = ir.rebuild(node, [ir.take_along_axis(high, by_low, -1, trusted=True)])
    return ir.take_along_axis(by_low, by_high, -1, trusted=True)


def _deep_product(node: Node) -> Node | None:
    """As a batch of shallow ones, so that more threads share the work."""
    a, b = node.inputs
    if typical(a.shape[-1]) <= _DEEPEST:
        return None
    rows, columns = in_blocks(a, a.ndim - 1, _DEEPEST, 0), in_blocks(b, b.ndim - 2, _DEEPEST, 0)
    return ir.reduce("sum", ir.matmul(ir.moveaxis(rows, -2, -3), columns), -3)


def _scattered(node: Node) -> Node:
    """Two words cannot be written as one. So each place learns which update is its last, and then fetches that."""
    (data, updates, *indices), kind = node.inputs, ir.Scatter.of(node).kind
    numbers = ir.reshape(ir.iota(data.size, INT32), data.shape)
    places = ir.reshape(ir.gather(numbers, indices, ir.Scatter.of(node).follows, updates.shape), [updates.size])
    updates = ir.reshape(updates, [updates.size])
    if kind != "set":
        places, order = ir.topk(places, updates.size, largest=False)
        updates = _running_by_place(JOINS[kind], ir.take(updates, order, trusted=True), places)
    operands = ir.full([data.size], -1, INT32), ir.iota(updates.size, INT32), places
    last = ir.emit(ir.Scatter(follows=(None,), trusted=True, kind="max"), operands, [data.size], INT32)
    last = ir.reshape(last, data.shape)
    found = ir.take(updates, ir.maximum(last, 0), trusted=True)
    return ir.where(last < 0, data, found if kind == "set" else ir.elementwise(JOINS[kind], data, found))


def _running_by_place(function: str, values: Node, places: Node) -> Node:
    """Joins each value to those before it that have its place. Each round doubles how far back that reaches."""
    reach, places = 1, ir.stored(places)
    while reach < values.size:
        is_alike = ir.equal(ir.pad(places, [(reach, -reach)], fill=-1), places)
        joined = ir.elementwise(function, ir.pad(values, [(reach, -reach)]), values)
        values, reach = ir.stored(ir.where(is_alike, joined, values)), 2 * reach
    return values
