"""Restates a graph for fragment shaders, which share nothing, and write only their own texel."""

import math
from dataclasses import replace

from anygpu.compiler.passes.restate import BLOCK, LONGEST_LOOP, first_best, in_blocks, in_stages, sort_keys
from anygpu.compiler.passes.rewrite import Readers, rewrite
from anygpu.errors import UnsupportedError, quoted
from anygpu.graph import Body, Graph, Node, inherit, ir, neutral
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32, INT32_MAX, INT32_MIN
from anygpu.graph.expr import Dim, product, typical
from anygpu.graph.ir.control import stand_in

_MOST_PARTS = 8
_MOST_COMPARISONS = 1 << 32


def restate_for_webgl(graph: Graph) -> tuple[Graph, list[Node]]:
    """Also gives a `check` for each index or float64 that may be out of range, since a draw cannot report one."""
    graph = rewrite(graph, _as_matmul, first_best, _scan, _argsort, _wide_concat, _stacking_loop)
    checks: list[Node] = []

    def check(node: Node, is_bad: Node, word: Node, size: Dim | None) -> None:
        worst = ir.reduce("max", ir.where(is_bad, word, INT32_MIN))
        checks.append(ir.emit(ir.Check(size=size), [ir.stored(worst)], (), BOOL))
        inherit(checks[-1:], node)

    def checked(node: Node, readers: Readers) -> Node | None:
        if node.is_a(ir.Bounded):
            (x,) = node.inputs
            is_beyond = ir.elementwise("isinf", ir.cast(x, FLOAT32)) & ~ir.elementwise("isinf", x)
            check(node, is_beyond, ir.constant(0, INT32), None)
            return x
        if not isinstance(indexing := node.primitive, ir.Indexing) or indexing.trusted:
            return None
        sizes = [node.inputs[0].shape[axis] for axis in indexing.indexed_axes]
        first = len(node.inputs) - len(sizes)
        indices = list(map(_saturated, node.inputs[first:]))
        for index, size in zip(indices, sizes):
            check(node, (index < -size) | (index >= size), index, size)
        valid = [ir.clip(ir.where(x < 0, x + size, x), 0, size - 1) for x, size in zip(indices, sizes)]
        return ir.rebuild(node, [*node.inputs[:first], *valid], primitive=replace(indexing, trusted=True))

    graph = rewrite(graph, checked)
    everything = Graph({str(place): node for place, node in enumerate([*graph.outputs.values(), *checks])})
    results = list(rewrite(everything, in_stages, _on_host).outputs.values())
    return Graph(dict(zip(graph.outputs, results))), results[len(graph.outputs) :]


def _saturated(index: Node) -> Node:
    """As an int32 other than the lowest. One that does not fit is out of range of any axis, and stays so."""
    if index.dtype.itemsize >= 4:
        index = ir.clip(index, -INT32_MAX if index.dtype.kind == "i" else None, INT32_MAX)
    return ir.cast(index, INT32)


def _on_host(node: Node, readers: Readers) -> Node | None:
    """JavaScript needs each operand in a texture of its own."""
    return ir.rebuild(node, [ir.stored(x) for x in node.inputs]) if node.primitive.writes_anywhere else None


def _as_matmul(node: Node, readers: Readers) -> Node | None:
    return node.primitive.as_matmul(node) if isinstance(node.primitive, ir.Linear) else None


def _stacking_loop(node: Node, readers: Readers) -> Node | None:
    """A draw writes a whole texture. So each stack joins the state, and each trip writes it again with one more row."""
    if not isinstance(loop := node.primitive, ir.Loop) or loop.trips is None or not loop.stacks:
        return None
    (body,), carried = loop.bodies, loop.carried
    rows = body.results[carried:]
    empty = [ir.stored(ir.full((loop.trips, *row.shape), 0, row.dtype)) for row in rows]
    before, is_due = list(map(stand_in, empty)), ir.equal(ir.iota(loop.trips), body.parameters[0])
    after = [
        ir.stored(ir.where(ir.reshape(is_due, (loop.trips, *[1] * row.ndim)), row.inputs[0], stack))
        for row, stack in zip(rows, before)
    ]
    inherit(after, node)
    body = Body((*body.parameters[:carried], *before, *body.parameters[carried:]), (*body.results[:carried], *after))
    operands = [*node.inputs[:carried], *empty, *node.inputs[carried:]]
    return ir.rebuild(node, operands, primitive=replace(loop, bodies=(body,), stacks=0))


def _wide_concat(node: Node, readers: Readers) -> Node | None:
    """A fragment fetches from every part, and has few samplers."""
    if not isinstance(concat := node.primitive, ir.Concat) or len(parts := list(node.inputs)) <= _MOST_PARTS:
        return None
    while len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [ir.stored(ir.concat(parts[start : start + _MOST_PARTS], concat.axis)) for start in starts]
    return ir.concat(parts, concat.axis)


def _scan(node: Node, readers: Readers) -> Node | None:
    return _running(ir.Scan.of(node).kind, node.inputs[0], exclusive=False) if node.is_a(ir.Scan) else None


def _running(kind: str, x: Node, exclusive: bool) -> Node:
    length, fill = x.shape[-1], neutral(kind, x.dtype)
    if typical(length) <= LONGEST_LOOP:
        places = ir.iota(length, INT32)
        counts = places < _column(places) if exclusive else places <= _column(places)
        return ir.reduce(kind, ir.where(counts, ir.expand_dims(x, -2), fill), -1)
    blocks = in_blocks(x, x.ndim - 1, BLOCK, fill)
    before, within = _column(_running(kind, ir.reduce(kind, blocks, -1), True)), _running(kind, blocks, exclusive)
    whole = ir.reshape(
        before + within if kind == "sum" else before * within, (*x.shape[:-1], product(blocks.shape[-2:]))
    )
    return ir.corner(whole, x.shape)


def _argsort(node: Node, readers: Readers) -> Node | None:
    if not node.is_a(ir.Argsort):
        return None
    keys = sort_keys(node.inputs[0])
    try:
        return ir.cast(_largest(keys if ir.Argsort.of(node).largest else ~keys, int(node.shape[-1])), node.dtype)
    except UnsupportedError as error:
        raise UnsupportedError(f"node {quoted((node.sources or ('top-k',))[-1])} {error}") from None


def _largest(keys: Node, k: int) -> Node:
    """The places of the k largest keys. They lie in the k blocks whose largest keys are largest."""
    length = int(keys.shape[-1])
    block = min(BLOCK, 1 << (math.isqrt(length // k).bit_length() - 1))
    if k == 1:
        places = ir.where(ir.equal(keys, ir.reduce("max", keys, -1, True)), ir.iota(length, INT32), INT32_MAX)
        return ir.reduce("min", places, -1, True)
    if block < 2 or length <= BLOCK:
        return _by_rank(keys, k)
    blocks = in_blocks(keys, keys.ndim - 1, block, INT32_MIN)
    chosen = _largest(ir.reduce("max", blocks, -1), k)
    # In their first order, so that ties still go to the lower place.
    chosen = ir.stored(ir.take_along_axis(chosen, _by_rank(-chosen, k), -1, trusted=True))
    places = ir.reshape(_column(chosen) * block + ir.iota(block, INT32), (*keys.shape[:-1], k * block))
    padded = ir.reshape(blocks, (*keys.shape[:-1], product(blocks.shape[-2:])))
    best = _largest(ir.stored(ir.take_along_axis(padded, places, -1, trusted=True)), k)
    return ir.take_along_axis(chosen, best / block, -1, trusted=True) * block + best % block


def _by_rank(keys: Node, k: int) -> Node:
    """Each key counts those that come before it."""
    if typical(keys.size * keys.shape[-1]) > _MOST_COMPARISONS:
        raise UnsupportedError(f"sorts {k:,} of {keys.shape[-1]:,} or more values, which is too many for WebGL.")
    places, keys = ir.iota(keys.shape[-1], INT32), ir.stored(keys)
    own, other = _column(keys), ir.expand_dims(keys, -2)
    ranks = ir.reduce("sum", ir.cast(ir.where(places < _column(places), other >= own, other > own), INT32), -1)
    has_rank = ir.equal(ir.expand_dims(ranks, -2), _column(ir.iota(k, INT32)))
    return ir.reduce("sum", ir.where(has_rank, places, 0), -1)


def _column(x: Node) -> Node:
    return ir.expand_dims(x, -1)
