"""Lets products and look-ups read weights in their blocks, and fuses a product of a few rows with its neighbours."""

from dataclasses import replace

from anygpu.compiler.passes.rewrite import Readers, either_way, matching, rewrite
from anygpu.graph import Graph, Node, attribute, ir, is_one
from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT32
from anygpu.graph.expr import at_most, product, same_shape
from anygpu.graph.primitives.block_products import GATES
from anygpu.graph.primitives.packed import rows_of

_FEW_ROWS = 4
# The longest way from a gate's result back to its argument.
_GATE_DEPTH = 8


def keep_blocks(graph: Graph) -> Graph:
    return rewrite(graph, _product, _look_up) if graph.has(ir.Matmul, ir.Gather) else graph


def fuse_vectors(graph: Graph) -> Graph:
    if not graph.has(ir.BlockProduct, ir.BlockVectors):
        return graph
    return rewrite(graph, _few_rows, _gated)


@matching(ir.Matmul)
def _product(node: Node, readers: Readers) -> Node | None:
    if not node.is_a(ir.Matmul) or node.dtype not in (FLOAT16, FLOAT32):
        return None
    x, weights = node.inputs
    if not all(map(is_one, weights.shape[:-2])) or (found := rows_of(weights, weights.ndim - 2)) is None:
        return None
    attribute([data := ir.reshape(found.data, found.data.shape[-2:])], ())
    return ir.emit(ir.BlockProduct(found.layout), [x, data], node.shape, node.dtype)


@matching(ir.Gather)
def _look_up(node: Node, readers: Readers) -> Node | None:
    if not isinstance(gather := node.primitive, ir.Gather) or gather.follows != (None, node.ndim - 1):
        return None
    table, indices = node.inputs
    if not is_one(indices.shape[-1]) or table.shape[1] != node.shape[-1] or (found := rows_of(table, 1)) is None:
        return None
    attribute([found.data], ())
    rows = ir.broadcast_to(gather.in_range(node, [indices])[0], (*node.shape[:-1], 1))
    return ir.emit(ir.BlockRows(found.layout), [found.data, ir.cast(rows, INT32)], node.shape, node.dtype)


@matching(ir.BlockProduct)
def _few_rows(node: Node, readers: Readers) -> Node | None:
    if not node.is_a(ir.BlockProduct) or not isinstance(rows := product(node.shape[:-1]), int):
        return None
    if not at_most(rows, _FEW_ROWS):
        return None
    (x, data), vectors = node.inputs, ir.BlockVectors((ir.BlockProduct.of(node).layout,))
    for normed, gain in [*either_way(x, "multiply"), (x, ir.full((1,) * x.ndim, 1, FLOAT32))]:
        if not isinstance(norm := normed.primitive, ir.Normalize) or norm.centred or norm.is_exact:
            continue
        if norm.axes == (x.ndim - 1,) and gain.is_constant and same_shape(normed.shape, x.shape):
            return ir.rebuild(node, [normed.inputs[0], data, gain], primitive=replace(vectors, epsilon=norm.epsilon))
    return ir.rebuild(node, node.inputs, primitive=vectors)


@matching("multiply")
def _gated(node: Node, readers: Readers) -> Node | None:
    for activated, up in either_way(node, "multiply"):
        if not isinstance(vectors := up.primitive, ir.BlockVectors) or vectors.gate or readers(up) > 1:
            continue
        gate = _argument(activated)
        if not isinstance(other := gate.primitive, ir.BlockVectors) or other.gate or other.epsilon != vectors.epsilon:
            continue
        shared = [(x.inputs[0], *x.inputs[2:]) for x in (gate, up)]
        if len(shared[0]) != len(shared[1]) or not all(map(_are_alike, *shared)):
            continue
        kind = next((name for name, function in GATES.items() if _are_alike(activated, function(gate))), None)
        if kind and gate.inputs[1].shape[:-1] == up.inputs[1].shape[:-1]:
            both = replace(vectors, layouts=other.layouts + vectors.layouts, gate=kind)
            return ir.rebuild(up, [*gate.inputs[:2], *up.inputs[1:]], primitive=both)
    return None


def _argument(x: Node) -> Node:
    """The node that a short formula is likely to be a function of."""
    for _ in range(_GATE_DEPTH):
        if x.is_a(ir.Elementwise) and not x.is_constant:
            x = next(operand for operand in x.inputs if not operand.is_constant or operand is x.inputs[-1])
    return x


def _are_alike(a: Node, b: Node, depth: int = _GATE_DEPTH) -> bool:
    """Whether two short formulas are the same, but for the order of a product's factors."""
    if a is b or (ir.scalar_of(a) is not None and ir.scalar_of(a) == ir.scalar_of(b)):
        return True
    if not depth or not a.is_a(ir.Elementwise) or not b.is_a(ir.Elementwise) or a.primitive.label != b.primitive.label:
        return False
    orders = [b.inputs, b.inputs[::-1]] if a.primitive.label == "multiply" else [b.inputs]
    return any(all(_are_alike(x, y, depth - 1) for x, y in zip(a.inputs, order)) for order in orders)
