"""Prepares the attention of a graph that appends to caches.

A causal mask or a sliding window becomes a range of keys for each query, so that kernels can skip the others. Attention
for one new position then appends that position's key and value itself.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace as with_fields

from anygpu.codegen import inline
from anygpu.compiler.passes.rewrite import Readers, applies, replace, rewrite
from anygpu.graph import Graph, Node, inherit, ir, is_one, readers_of
from anygpu.graph.dtypes import INT32
from anygpu.graph.expr import Dim, Expr, Shape, as_expr, product, ravel, same, unravel, variable

# The first key that a query sees, and the one after its last.
_Range = tuple[Node | None, Node | None]
# Bindings for the result, the splits of the keys and the status.
_OTHER_BUFFERS = 3


def attend_to_caches(graph: Graph, has_kernel: Callable[[Node], bool], most_buffers: int) -> Graph:
    if not any(node.is_a(ir.Append) for node in graph.outputs.values()):
        return graph

    def fits(node: Node) -> bool:
        return sum(not inline.is_literal(x) for x in node.inputs) + _OTHER_BUFFERS <= most_buffers and has_kernel(node)

    return _with_appending(_with_ranges(graph, fits), fits)


def _with_ranges(graph: Graph, fits: Callable[[Node], bool]) -> Graph:
    # Layers share their masks, and so their ranges.
    @functools.cache
    def range_of(mask: Node) -> _Range | None:
        if applies(mask, "less_equal") and (found := _compared(*mask.inputs)):
            return found
        if applies(mask, "and") and (a := range_of(mask.inputs[0])) and (b := range_of(mask.inputs[1])):
            return _either(ir.maximum, a[0], b[0]), _either(ir.minimum, a[1], b[1])
        if _keeps_columns(mask) and (inner := range_of(mask.inputs[0])):
            first, end = (x and _viewed(x, mask) for x in inner)
            return first, end
        return None

    def rule(node: Node, readers: Readers) -> Node | None:
        if not isinstance(attention := node.primitive, ir.Attention) or set(attention.fills) != {-math.inf}:
            return None
        if (found := range_of(node.inputs[3])) is None:
            return None
        ends = found[0] or ir.constant(0, INT32), found[1] or ir.sizes(node.inputs[1].shape[-2], INT32)
        inputs = [*node.inputs[:3], *node.inputs[4:], *(ir.with_rank(x, node.ndim) for x in ends)]
        ranged = ir.rebuild(node, inputs, primitive=with_fields(attention, fills=attention.fills[1:], has_ranges=True))
        return ranged if fits(ranged) else None

    return rewrite(graph, rule)


def _compared(low: Node, high: Node) -> _Range | None:
    if _counts_columns(low) and is_one(high.shape[-1]):
        return None, high + 1
    return (low, None) if _counts_columns(high) and is_one(low.shape[-1]) else None


def _counts_columns(x: Node) -> bool:
    return _counts_columns(x.inputs[0]) if _keeps_columns(x) else x.is_a(ir.Iota) and x.dtype == INT32


def _keeps_columns(x: Node) -> bool:
    return x.is_a(ir.Reshape, ir.Broadcast) and x.inputs[0].ndim > 0 and same(x.inputs[0].shape[-1], x.shape[-1])


def _either(join: Callable[[Node, Node], Node], a: Node | None, b: Node | None) -> Node | None:
    return join(a, b) if a and b else a or b


def _viewed(end: Node, view: Node) -> Node:
    """One end of a range, seen as the mask is."""
    if is_one(end.size):
        return ir.reshape(end, (1,) * view.ndim)
    return ir.rebuild(view, [ir.broadcast_to(end, (*view.inputs[0].shape[:-1], 1))], (*view.shape[:-1], 1))


def _with_appending(graph: Graph, fits: Callable[[Node], bool]) -> Graph:
    readers, outputs = readers_of(nodes := graph.nodes()), set(graph.outputs.values())

    def cache_under(x: Node) -> Node | None:
        """One that grows by a position, and that nothing else reads."""
        while len(readers[x]) == 1 and x not in outputs and x.is_a(ir.Reshape, ir.Transpose, ir.Broadcast):
            x = x.inputs[0]
        is_step = x.is_a(ir.Append) and is_one(x.inputs[1].shape[1]) and not same(x.inputs[0].size, 0)
        return x if is_step and len(readers[x]) == 1 else None

    fused: dict[Node, tuple[Node, Node]] = {}
    for node in nodes:
        if (
            node.is_a(ir.Attention)
            and (keys := cache_under(node.inputs[1]))
            and (values := cache_under(node.inputs[2]))
        ):
            is_plain = all(
                _is_by_head(node, place, cache, _heads(node, keys)) for place, cache in ((1, keys), (2, values))
            )
            if is_plain and fits(_cached(node, keys, values, lambda x: x)):
                fused[node] = keys, values
    appended = {cache for pair in fused.values() for cache in pair}

    def substitute(node: Node, replaced: Mapping[Node, Node]) -> Node | None:
        if node in fused:
            result = ir.reshape(_cached(node, *fused[node], replaced.__getitem__), node.shape)
        elif node in appended:
            result = ir.emit(ir.Appended(), node.inputs[:1], node.shape, node.dtype)
        else:
            return None
        inherit([result], node)
        return result

    return replace(graph, substitute) if fused else graph


def _heads(attention: Node, keys: Node) -> Dim:
    """Those of the cache, in all sequences."""
    return product(keys.shape[2:]) // attention.inputs[1].shape[-1]


def _is_by_head(attention: Node, place: int, cache: Node, heads: Dim) -> bool:
    """Whether the operand is the cache as (positions, heads, features), with each head serving a run of the batch."""
    operand, batch = attention.inputs[place], attention.shape[:-2]
    if same(heads, 0) or not isinstance(sharing := product(batch) // heads, int) or not sharing:
        return False
    shape = (cache.shape[1], heads, operand.shape[-1])
    key, head, feature = map(variable, ("key", "head", "feature"), shape)

    def offset(x: Node, index: Shape) -> Expr:
        return as_expr(ravel(index, x.shape)) if x is cache else inline.element(x, index, offset, lambda *_: 0)

    index = (*unravel(head * sharing + variable("member", sharing), batch), key, feature)
    is_whole = same(heads * sharing, product(batch)) and same(product(shape), cache.size)
    is_whole = is_whole and same(operand.shape[-2], shape[0])
    return is_whole and offset(operand, inline.broadcast_index(index, operand)) is as_expr(
        ravel((key, head, feature), shape)
    )


def _cached(node: Node, keys: Node, values: Node, current: Callable[[Node], Node]) -> Node:
    heads = _heads(node, keys)
    rows = product(node.shape[:-1]) // heads

    def stacked(x: Node) -> Node:
        if all(map(is_one, x.shape[:-1])) and x is not node.inputs[0]:
            return ir.reshape(current(x), (1, 1, x.shape[-1]))
        return ir.reshape(ir.broadcast_to(current(x), (*node.shape[:-1], x.shape[-1])), (heads, rows, x.shape[-1]))

    new = [
        ir.reshape(current(x.inputs[1]), (heads, 1, old.shape[-1])) for x, old in zip((keys, values), node.inputs[1:])
    ]
    inputs = [stacked(node.inputs[0]), *new, *map(stacked, node.inputs[3:]), keys.inputs[0], values.inputs[0]]
    return ir.emit(ir.CachedAttention(**vars(node.primitive)), inputs, (heads, rows, node.shape[-1]), node.dtype)
