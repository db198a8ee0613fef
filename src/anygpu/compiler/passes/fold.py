"""Folds padding, and scales such as batch norm's, into convolutions and matrix products."""

from dataclasses import replace

import numpy as np

from anygpu.compiler.passes.rewrite import Readers, either_way, matching, rewrite
from anygpu.graph import Graph, Node, ir, is_one
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import same
from anygpu.graph.primitives.packed import rows_of


def fold_into_weights(graph: Graph) -> Graph:
    return rewrite(graph, _padding, _scale) if graph.has(ir.Linear) else graph


@matching(ir.Conv)
def _padding(node: Node, readers: Readers) -> Node | None:
    if not isinstance(conv := node.primitive, ir.Conv):
        return None
    x, w = node.inputs
    if not isinstance(pad := x.primitive, ir.Pad) or pad.mode != "constant" or pad.fill != 0:
        return None
    if not all(same(x.shape[axis], x.inputs[0].shape[axis]) for axis in (0, -1)):
        return None
    before = tuple(own + more for own, more in zip(conv.before, pad.before[1:]))
    return ir.rebuild(node, [x.inputs[0], w], primitive=replace(conv, before=before))


def _by_channel(node: Node) -> bool:
    return node.is_a(ir.Constant) and all(map(is_one, node.shape[:-1])) and bool(np.isfinite(ir.value_of(node)).all())


def _linear(node: Node, readers: Readers) -> tuple[Node, Node | None] | None:
    """The product and the bias of a node that is their sum, where nothing else reads them."""
    if readers(node) != 1:
        return None
    for product, bias in [(node, None), *either_way(node, "add")]:
        linear = product.is_a(ir.Linear) and product.inputs[1].is_constant
        if linear and readers(product) == 1 and same(product.size, node.size) and (bias is None or _by_channel(bias)):
            return product, bias
    return None


@matching("multiply")
def _scale(node: Node, readers: Readers) -> Node | None:
    """Two biases stay apart: their sum would lose a small one, and cancel a large one that is there to round."""
    # Rounding scaled weights to float16 would cost accuracy.
    if node.dtype != FLOAT32:
        return None
    for x, amount in either_way(node, "multiply"):
        if not _by_channel(amount) or not same(x.size, node.size) or (found := _linear(x, readers)) is None:
            continue
        product, bias = found
        if rows_of(product.inputs[1], product.ndim - 2):
            continue
        scaled = ir.rebuild(product, [product.inputs[0], product.inputs[1] * amount])
        return scaled if bias is None else scaled + bias * amount
    return None
