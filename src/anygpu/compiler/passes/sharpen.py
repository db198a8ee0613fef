"""Rounds correctly what feeds a rounding, a comparison or an integer, where the last bit can change a whole step.

Division and square roots always are, so this is about the rest: floor(log2(8)) must be 3, and a softmax of five equal
scores must not fall short of 0.2.
"""

import dataclasses
from collections.abc import Mapping

from anygpu.compiler.passes.rewrite import applies, replace, updated
from anygpu.graph import Graph, Node, inherit, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32, FLOAT64, is_float
from anygpu.graph.expr import typical

_STEPS = ("floor", "ceil", "round", "sign", "mod", "fmod", "equal", "less", "less_equal")
_ROUNDING = (ir.Cast, ir.DynamicCodes)
# Those whose exact results lie elsewhere than at 0.
_ANGLES = ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2")
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "log2", "log10", "power", *_ANGLES)
# A product's last bits depend on the order of its sum. So after one, only this many elements are worth float64.
_FEW = 1 << 16


def sharpen(graph: Graph) -> Graph:
    nodes = graph.live
    # A copy that leaves a block is read back, or goes to a step that this graph does not show.
    sensitive = {node for node in graph.outputs.values() if node.is_a(ir.Copy)}
    for node in reversed(nodes):
        if _is_step(node) or (node in sensitive and is_float(node.dtype) and not node.primitive.is_product):
            sensitive.update(node.inputs)
    if not any(_may_change(node) for node in sensitive):
        return graph
    blurred: set[Node] = set()
    for node in nodes:
        if node.primitive.is_product or (is_float(node.dtype) and not blurred.isdisjoint(node.inputs)):
            blurred.add(node)

    def substitute(node: Node, replaced: Mapping[Node, Node]) -> Node | None:
        if node not in sensitive or node.dtype not in (FLOAT32, FLOAT16):
            return None
        if isinstance(node.primitive, ir.Rescaling):
            exact = dataclasses.replace(node.primitive, is_exact=True)
            result = ir.rebuild(node, [replaced[x] for x in node.inputs], primitive=exact)
        elif applies(node, "rsqrt") and node in blurred:
            result = 1 / ir.elementwise("sqrt", replaced[node.inputs[0]])
        elif applies(node, "rsqrt", *_FUNCTIONS) and (node not in blurred or typical(node.size) <= _FEW):
            doubles = [ir.cast(replaced[x], FLOAT64) for x in node.inputs]
            result = ir.cast(ir.elementwise(ir.Elementwise.of(node).function, *doubles), node.dtype)
        else:
            result = updated(node, replaced)
        if node.dtype == FLOAT16 and result.primitive.is_arithmetic:
            # Elsewhere float16 keeps float32's digits from step to step.
            result = ir.emit(ir.Cast(), [result], node.shape, FLOAT16)
        inherit([result], node)
        return result

    return replace(graph, substitute)


def _may_change(node: Node) -> bool:
    return node.dtype == FLOAT16 or node.is_a(ir.Rescaling) or applies(node, "rsqrt", *_FUNCTIONS)


def _is_step(node: Node) -> bool:
    if isinstance(primitive := node.primitive, ir.Elementwise):
        return primitive.function in _STEPS
    return isinstance(primitive, ir.Control) or (isinstance(primitive, _ROUNDING) and not is_float(node.dtype))
