"""Cuts tensors that are larger than a binding into shards.

Each node's result is halved until a shard, and all that its primitive says it reads, fits. Where no box is small
enough, the primitive may restate the node as partial results, which are cut in their turn.

A reader takes the box that it needs from its operand's shards. Weights, inputs and views have no shards of their own:
each box of them is made on demand. A node that cannot be cut stays whole, which does no harm if it is never stored.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from anygpu.graph import Node, ancestors, inherit, ir, tracing
from anygpu.graph.dtypes import packed, widened
from anygpu.graph.expr import Int
from anygpu.graph.expr.index import is_declared
from anygpu.graph.names import ShardName
from anygpu.graph.node import Box
from anygpu.graph.primitives.boxes import covers, middle, shape_of, whole
from anygpu.graph.primitives.indexing import forget_positions
from anygpu.graph.shapes import replaced

# A box as NumPy's index, which leaves whole axes open.
Region: TypeAlias = tuple[slice, ...]

# More shards of one node than this would take too long to compile.
_MOST_SHARDS = 1024
# A shallower product is not halved in depth just to keep a declared size symbolic.
_LEAST_DEPTH = 8


class _Cut(NamedTuple):
    axis: int
    at: int
    low: "_Cut | None"
    high: "_Cut | None"


# How a box is divided. None leaves it in one piece.
_Tiling: TypeAlias = _Cut | None


class _UncuttableError(Exception):
    pass


class Cutter:
    """Shards take up to `limit` / `headroom` bytes. An input above `limit` gives way to `input_shards`."""

    def __init__(self, outputs: list[Node], limit: int, headroom: int) -> None:
        self._limit, self._binding = limit // headroom, limit
        self.input_shards: dict[Node, tuple[str, Region]] = {}
        self._parts: dict[tuple[Node, Box], Node] = {}
        self._tilings: dict[Node, _Tiling] = {}
        self._restated: dict[Node, Node] = {}
        self._seen: set[Node] = set()
        self._visit(outputs)

    def joined(self, node: Node) -> Node:
        return self._part(node, whole(node))

    def shards(self, node: Node) -> list[tuple[Region, Node]]:
        """An output, in as many shards as it needs."""
        itemsize = _written(node)
        if _volume(box := whole(node)) * itemsize <= self._binding:
            return [(_region_of(node, box), self.joined(node))]
        pending, found = [(box, self._tilings.get(node))], []
        while pending:
            box, tiling = pending.pop()
            if tiling is None and _volume(box) * itemsize > self._limit:
                axis = min(range(node.ndim), key=lambda axis: (len(box[axis]) == 1, isinstance(node.shape[axis], Int)))
                tiling = _Cut(axis, middle(box[axis]), None, None)
            if tiling is not None:
                pending += reversed(list(zip(_halves(box, tiling.axis, tiling.at), (tiling.low, tiling.high))))
                continue
            part = self._part(node, box)
            inherit([part := ir.stored(part) if part.is_constant > node.is_constant else part], node)
            found.append((_region_of(node, box), part))
        return found

    def _visit(self, roots: list[Node]) -> None:
        """Inputs first, so that no recursion is as deep as the graph."""
        for node in ancestors(roots, stop=lambda node: node.is_constant or node in self._seen):
            if node not in self._seen and not node.is_constant and node.inputs:
                with tracing(node.principal):
                    self._settle(node)
            self._seen.add(node)
        forget_positions()

    def _settle(self, node: Node) -> None:
        box = whole(node)
        is_plain = not node.is_a(ir.Linear)
        sizes = (
            [self._bytes(x, whole(x)) for x in (node, *node.inputs)] if is_plain else self._loads(node, box).values()
        )
        if max(sizes) <= self._limit:
            return self._keep_whole(node)
        try:
            tiling = self._tiling(node, box)
            if _pins_needlessly(node, box, tiling):
                raise _UncuttableError
        except _UncuttableError:
            room = self._limit // max(map(_written, (node, *node.inputs)))
            if (other := node.primitive.in_partial_results(node, room)) is None:
                return self._keep_whole(node)
            inherit([other], node)
            self._restated[node] = other
            return self._visit([other])
        if not node.primitive.is_view:
            self._tilings[node] = tiling
            for shard in _leaves(box, tiling):
                self._parts[node, shard] = self._computed(node, shard)
        return None

    def _keep_whole(self, node: Node) -> None:
        inputs = [self.joined(x) for x in node.inputs]
        is_same = all(new is old for new, old in zip(inputs, node.inputs))
        result = node if is_same else _as_constant_as(node, ir.rebuild(node, inputs))
        inherit([result], node)
        self._tilings[node], self._parts[node, whole(node)] = None, result

    def _bytes(self, node: Node, box: Box) -> int:
        if node.is_a(ir.Unpack) and (packing := node.primitive.shard(node, box)).computed == box:
            return max(self._bytes(*need) for need in packing.needs)
        if node.is_constant:
            return _volume(box) * packed(node.dtype).itemsize
        if node.is_a(ir.Input) and (box == whole(node) or self._is_cut_on_host(node)):
            return _volume(box) * _input_itemsize(node)
        is_formula = not node.inputs and not node.primitive.is_given
        return 0 if is_formula and box == whole(node) else _volume(box) * _written(node)

    def _is_cut_on_host(self, node: Node) -> bool:
        return node.is_a(ir.Input) and _volume(whole(node)) * _input_itemsize(node) > self._binding

    def _loads(self, node: Node, box: Box) -> dict[tuple[Node, int], int]:
        """The bytes of what computing a box writes and reads."""
        computed, needs, *_ = node.primitive.shard(node, box)
        # A concatenation leaves out the operands that a box does not touch.
        places = [0] * len(needs) if node.is_a(ir.Concat) else range(len(needs))
        reads = {(x, place): self._bytes(x, part) for place, (x, part) in zip(places, needs)}
        if node.is_a(ir.Linear) and (weights := node.inputs[1]).is_constant and (odd := len(computed[-1]) % 4):
            # Kernels pad each row of weights to whole vectors, so narrower shards gain nothing.
            reads[weights, 1] = reads[weights, 1] // len(computed[-1]) * (len(computed[-1]) + 4 - odd)
        return {(node, 0): _volume(computed) * _written(node), **reads}

    def _tiling(self, node: Node, box: Box) -> _Tiling:
        if not node.primitive.has_shards:
            raise _UncuttableError
        budget = iter(range(_MOST_SHARDS))

        def divided(box: Box) -> _Tiling:
            excess = {key: size for key, size in self._loads(node, box).items() if size > self._limit}
            if not excess:
                return None
            if next(budget, None) is None:
                raise _UncuttableError
            axis, at = self._best_cut(node, box, excess)
            return _Cut(axis, at, *map(divided, _halves(box, axis, at)))

        return divided(box)

    def _best_cut(self, node: Node, box: Box, excess: dict[tuple[Node, int], int]) -> tuple[int, int]:
        """The one that repeats least of what is too large. Then one that specialises nothing, then the outermost.

        A declared size is cut only if nothing else helps.
        """
        ranked: list[tuple[bool, int, bool, int, int, int]] = []
        for axis, at in [*node.primitive.shard(node, box).seams, *enumerate(map(middle, box))]:
            if box[axis].start < at < box[axis].stop:
                sides = [self._loads(node, side) for side in _halves(box, axis, at)]
                sizes = [(side.get(key, 0), before) for side in sides for key, before in excess.items()]
                if any(size < before for size, before in sizes):
                    is_symbolic = isinstance(node.shape[axis], Int)
                    total = sum(size for size, _ in sizes)
                    ranked.append((is_declared(node.shape[axis]), total, is_symbolic, axis, len(ranked), at))
        if not ranked:
            raise _UncuttableError
        *_, axis, _, at = min(ranked)
        return axis, at

    def _part(self, node: Node, box: Box) -> Node:
        if (node, box) not in self._parts:
            self._parts[node, box] = part = self._new_part(node, box)
            inherit([part], node)
        return self._parts[node, box]

    def _new_part(self, node: Node, box: Box) -> Node:
        if node in self._restated:
            return self._part(self._restated[node], box)
        if node.is_a(ir.Rotation) and not node.is_constant and self._bytes(node, whole(node)) > self._limit:
            # It cannot start elsewhere than at 0. A copy that has one reader is computed there, and never stored.
            own = _as_constant_as(node, ir.rebuild(node, list(map(self.joined, node.inputs))))
            return ir.stored(_cropped(own, whole(node), box))
        if node in self._tilings:
            return _assembled(node, box, whole(node), self._tilings[node], lambda shard: self._parts[node, shard])
        if node.inputs and not node.is_constant:
            try:
                tiling = self._tiling(node, box)
            except _UncuttableError:
                tiling = None
            return _assembled(node, box, box, tiling, lambda shard: self._computed(node, shard))
        if box == whole(node):
            return node
        if self._is_cut_on_host(node):
            given = ir.Input.of(node)
            name = ShardName(f"input shard {len(self.input_shards)} of {given.port}")
            shard = Node(replace(given, port=name), (), shape_of(node, box), node.dtype)
            self.input_shards[shard] = given.port, _region_of(node, box)
            return shard
        # So a shard of a weight is folded without the rest of it.
        if node.primitive.folds_by_shard:
            return self._computed(node, box)
        return _cropped(node, whole(node), box)

    def _computed(self, node: Node, box: Box) -> Node:
        computed, needs, build, _ = node.primitive.shard(node, box)
        result = _cropped(_as_constant_as(node, build([self._part(*need) for need in needs])), computed, box)
        inherit([result], node)
        return result


def _pins_needlessly(node: Node, box: Box, tiling: _Tiling) -> bool:
    """Whether a product is cut along a declared size, though it could be the sum of two of half the depth."""
    if not node.is_a(ir.Linear) or getattr(node.primitive, "groups", 1) > 1:
        return False
    depth, first = node.inputs[0].shape[-1], next(_leaves(box, tiling))
    pins = any(is_declared(size) and not covers(span, size) for span, size in zip(first, node.shape))
    return pins and isinstance(depth, int) and depth >= _LEAST_DEPTH


def _volume(box: Box) -> int:
    return math.prod(map(len, box))


def _halves(box: Box, axis: int, at: int) -> tuple[Box, Box]:
    return replaced(box, axis, range(box[axis].start, at)), replaced(box, axis, range(at, box[axis].stop))


def _region_of(x: Node, box: Box) -> Region:
    return tuple(
        slice(None) if covers(span, size) else slice(span.start, span.stop) for span, size in zip(box, x.shape)
    )


def _cropped(x: Node, held: Box, wanted: Box) -> Node:
    """The `wanted` box of a tensor, of which x is the `held` one."""
    inner = tuple(range(span.start - own.start, span.stop - own.start) for span, own in zip(wanted, held))
    starts = tuple(span.start for span in inner)
    return ir.emit(ir.Slice(starts=starts, steps=(1,) * x.ndim), [x], shape_of(x, inner), x.dtype)


def _written(node: Node) -> int:
    """The bytes of an element that a shader has written."""
    return widened(node.dtype).itemsize


def _input_itemsize(node: Node) -> int:
    stored = ir.Input.of(node).stored
    return (packed(node.dtype) if stored is None else stored).itemsize


def _as_constant_as(node: Node, part: Node) -> Node:
    """Whether to fold an operation on constants was decided for the whole, as when weights are to stay packed."""
    if (
        part.sources is None
        and type(part.primitive) is type(node.primitive)
        and all(x.is_constant for x in node.inputs)
    ):
        part.is_constant = node.is_constant
    return part


def _leaves(box: Box, tiling: _Tiling) -> Iterator[Box]:
    if tiling is None:
        yield box
    else:
        for side, inner in zip(_halves(box, tiling.axis, tiling.at), (tiling.low, tiling.high)):
            yield from _leaves(side, inner)


def _assembled(node: Node, wanted: Box, box: Box, tiling: _Tiling, shard: Callable[[Box], Node]) -> Node:
    """The `wanted` part of a box, from the shards that it touches."""
    if tiling is None:
        return _cropped(shard(box), box, wanted)
    axis, parts = tiling.axis, []
    for side, inner in zip(_halves(box, axis, tiling.at), (tiling.low, tiling.high)):
        if span := range(max(wanted[axis].start, side[axis].start), min(wanted[axis].stop, side[axis].stop)):
            parts.append(_assembled(node, replaced(wanted, axis, span), side, inner, shard))
    if len(parts) == 1:
        return parts[0]
    # Kernels can write straight into a flat concatenation.
    is_open = [x.is_a(ir.Concat) and x.sources is None and ir.Concat.of(x).axis == axis for x in parts]
    flat = [y for x, opened in zip(parts, is_open) for y in (x.inputs if opened else [x])]
    return ir.emit(ir.Concat(axis=axis), flat, shape_of(node, wanted), node.dtype)
