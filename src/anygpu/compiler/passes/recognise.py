"""Finds norms, GELU, softmax and attention where an exporter has spelled them out."""

import math
from dataclasses import replace

from anygpu.compiler.passes.masks import changes_nothing, narrowed
from anygpu.compiler.passes.rewrite import LOOK_BACK, Readers, applies, either_way, rewrite, without_scale
from anygpu.graph import Graph, Node, ir, is_one
from anygpu.graph.expr import divisible, same, same_shape
from anygpu.graph.ir import Mask, scalar_of


def recognise(graph: Graph) -> Graph:
    # Each pattern has a node that is rare elsewhere, and most graphs need no search.
    signs = {_norm: "reduce", _group_norm: "normalize", _gelu: "erf", _softmax: "exp"}
    if rules := [rule for rule, sign in signs.items() if sign in graph.labels]:
        graph = rewrite(graph, *rules)
    return rewrite(graph, _attention) if graph.has(ir.Softmax) else graph


def _reduction(node: Node, kind: str) -> tuple[Node, tuple[int, ...]] | None:
    if isinstance(node.primitive, ir.Reduce) and node.primitive.kind == kind:
        return node.inputs[0], node.primitive.axes
    return None


def _over_root(node: Node) -> tuple[Node, Node] | None:
    """(x, y) where the node is x / sqrt(y), however that is written."""
    if applies(node, "divide") and applies(node.inputs[1], "sqrt"):
        return node.inputs[0], node.inputs[1].inputs[0]
    for x, factor in either_way(node, "multiply"):
        if applies(factor, "rsqrt") or (applies(factor, "power") and scalar_of(factor.inputs[1]) == -0.5):
            return x, factor.inputs[0]
        if applies(factor, "divide") and scalar_of(factor.inputs[0]) == 1 and applies(factor.inputs[1], "sqrt"):
            return x, factor.inputs[1].inputs[0]
    return None


def _norm(node: Node, readers: Readers) -> Node | None:
    if (quotient := _over_root(node)) is None:
        return None
    x, under_root = quotient
    for variance, epsilon in either_way(under_root, "add"):
        mean, amount = _reduction(variance, "mean"), scalar_of(epsilon)
        if mean is None or amount is None or not applies(mean[0], "multiply") or mean[0].inputs != (x, x):
            continue
        if applies(x, "subtract") and _reduction(x.inputs[1], "mean") == (x.inputs[0], mean[1]):
            return ir.normalize(x.inputs[0], mean[1], amount)
        return ir.normalize(x, mean[1], amount, centred=False)
    return None


def _group_norm(node: Node, readers: Readers) -> Node | None:
    """PyTorch flattens each group into a row, which no change of layout can pass. Here the axes stay apart."""
    if not node.is_a(ir.Reshape) or node.ndim < 3:
        return None
    rows, steps = node.inputs[0], list[Node]()
    while len(steps) < 2 and applies(rows, "add", "multiply") and readers(rows) == 1 and _is_by_row(rows.inputs[1]):
        steps.insert(0, rows)
        rows = rows.inputs[0]
    if (
        not isinstance(norm := rows.primitive, ir.Rescaling)
        or rows.ndim != 3
        or norm.axes != (2,)
        or rows.is_a(ir.Softmax)
    ):
        return None
    (batch, groups, _), channels = rows.shape, node.shape[1]
    if readers(rows) != 1 or not rows.inputs[0].is_a(ir.Reshape) or not same_shape(rows.shape, node.inputs[0].shape):
        return None
    if not same(batch, node.shape[0]) or not isinstance(groups, int) or not divisible(channels, groups):
        return None
    apart = ir.rebuild(node, rows.inputs, (batch, groups, channels // groups, *node.shape[2:]))
    result = ir.rebuild(rows, [apart], apart.shape, replace(norm, axes=tuple(range(2, apart.ndim))))
    for step in steps:
        by_row = step.inputs[1]
        result = ir.rebuild(step, [result, ir.reshape(by_row, by_row.shape + (1,) * (apart.ndim - 3))], apart.shape)
    return ir.rebuild(node, [result])


def _is_by_row(x: Node) -> bool:
    return x.is_constant and x.ndim == 3 and is_one(x.shape[2])


def _gelu(node: Node, readers: Readers) -> Node | None:
    """x * (1 + erf(x / sqrt(2))) / 2, with the half anywhere."""
    product, scale = without_scale(node)
    for left, right in either_way(product, "multiply"):
        (x, x_scale), (gate, gate_scale) = without_scale(left), without_scale(right)
        for erf, one in either_way(gate, "add"):
            if scalar_of(one) != 1 or not applies(erf, "erf"):
                continue
            inner, inner_scale = without_scale(erf.inputs[0])
            halved = math.isclose(scale * x_scale * gate_scale, 0.5, rel_tol=1e-6)
            if inner is x and halved and math.isclose(inner_scale, math.sqrt(0.5), rel_tol=1e-6):
                return ir.elementwise("gelu", x)
    return None


def _softmax(node: Node, readers: Readers) -> Node | None:
    """exp(shifted) / total, or shifted - log(total)."""
    log = applies(node, "subtract") and applies(node.inputs[1], "log")
    if not log and not applies(node, "divide"):
        return None
    total = _reduction(node.inputs[1].inputs[0] if log else node.inputs[1], "sum")
    if total is None or not applies(powers := total[0], "exp") or not applies(shifted := powers.inputs[0], "subtract"):
        return None
    if node.inputs[0] is not (shifted if log else powers):
        return None
    x, peak = shifted.inputs
    return ir.softmax(x, total[1], log) if _reduction(peak, "max") == (x, total[1]) else None


def _attention(node: Node, readers: Readers) -> Node | None:
    """matmul(softmax(masks(scale * matmul(q, k))), v), where nothing else reads the scores or the weights."""
    if not node.is_a(ir.Matmul) or node.dtype.kind != "f":
        return None
    weights, value = node.inputs
    matrix, batch = weights.shape[-2:], weights.shape[:-2]

    def regrouped(x: Node) -> Node:
        """Skip reshapes that only split or merge batch axes."""
        while x.is_a(ir.Reshape) and readers(x) == 1 and same_shape(x.inputs[0].shape[-2:], matrix):
            x = x.inputs[0]
        return x

    def in_batches(x: Node, like: Node) -> Node:
        """An operand of `like`, with the batch axes of the final product."""
        if same_shape(like.shape[:-2], batch):
            return x
        if all(map(is_one, x.shape[:-2])):
            return ir.reshape(x, x.shape[-2:])
        return ir.reshape(ir.broadcast_to(x, (*like.shape[:-2], *x.shape[-2:])), (*batch, *x.shape[-2:]))

    weights = regrouped(weights)
    clears_nan = _clears_nan(weights) and readers(weights) == 1
    if clears_nan:
        weights = weights.inputs[2]
    if not isinstance(softmax := weights.primitive, ir.Softmax) or softmax.log or softmax.axes != (weights.ndim - 1,):
        return None
    if readers(weights) != 1 + clears_nan:
        return None

    masks: list[Mask] = []
    scale = 1.0
    scores = regrouped(weights.inputs[0])
    while not scores.is_a(ir.Matmul):
        inner, factor = without_scale(scores)
        if inner is not scores:
            scale *= factor
        elif (found := _mask(scores)) is not None:
            inner, mask = found
            if not changes_nothing(values := narrowed(mask.values)):
                values = in_batches(values, scores)
                masks.insert(0, Mask(values * scale if values.dtype.kind == "f" else values, mask.fill * scale))
        else:
            return None
        if readers(scores) != 1 or not same_shape(inner.shape, scores.shape):
            return None
        scores = regrouped(inner)
    if readers(scores) != 1 or scores.is_constant or len(masks) > 3:
        return None
    (query, query_scale), (key, key_scale) = map(_unscaled, scores.inputs)
    query, key = in_batches(query, scores), ir.moveaxis(in_batches(key, scores), -1, -2)
    return ir.attention(query, key, value, scale * query_scale * key_scale, masks, zero_nan=clears_nan)


def _clears_nan(node: Node) -> bool:
    if not applies(node, "where"):
        return False
    test, replacement, x = node.inputs
    return applies(test, "isnan") and test.inputs[0] is x and scalar_of(replacement) == 0


def _mask(node: Node) -> tuple[Node, Mask] | None:
    """The scores that a node changes, and how."""
    for scores, other in either_way(node, "add"):
        if _leads_to_product(scores):
            return scores, Mask(other)
    if applies(node, "where"):
        condition, if_true, if_false = node.inputs
        if (fill := _uniform(if_false)) is not None:
            return if_true, Mask(condition, fill)
        if (fill := _uniform(if_true)) is not None:
            return if_false, Mask(~condition, fill)
    return None


def _uniform(node: Node) -> float | None:
    return scalar_of(node.inputs[0] if node.is_a(ir.Broadcast) else node)


def _leads_to_product(node: Node, depth: int = 6) -> bool:
    if node.is_a(ir.Reshape) or applies(node, "add", "multiply", "divide", "where"):
        return depth > 0 and any(_leads_to_product(operand, depth - 1) for operand in node.inputs)
    return node.is_a(ir.Matmul) and not node.is_constant


def _unscaled(node: Node, depth: int = LOOK_BACK) -> tuple[Node, float]:
    """Take a scale out from under reshapes and transposes, so that Q, K and V stay alike and can be merged."""
    node, scale = without_scale(node)
    if not node.primitive.is_layout or node.is_constant or not depth:
        return node, scale
    inner, inner_scale = _unscaled(node.inputs[0], depth - 1)
    return (node if inner is node.inputs[0] else ir.rebuild(node, [inner])), scale * inner_scale
