"""Products and look-ups that read weights in their blocks."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.graph.expr import Dim, example
from anygpu.graph.node import Accepts, Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, broadcast_box, whole
from anygpu.graph.primitives.elementwise import cast, clip, elementwise, in_float32, where
from anygpu.graph.primitives.emit import rebuild
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.joins import halved
from anygpu.graph.primitives.packed import in_blocks
from anygpu.graph.primitives.products import matmul
from anygpu.graph.primitives.reductions import normalize
from anygpu.graph.primitives.views import moveaxis, transpose

__all__ = ["BlockProduct", "BlockRows", "BlockVectors"]

# What a gated layer may apply to its gate.
GATES: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: x * elementwise("sigmoid", x),
    "gelu": lambda x: elementwise("gelu", x),
    "tanh gelu": lambda x: x * elementwise("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


class BlockRows(Primitive):
    """The operands are a matrix's bytes, and indices of its rows that are in range. They end in an axis of 1."""

    layout: str

    title, is_sparse = "Gather", True

    def decompose(self, node: Node, data: Node, indices: Node) -> Node:
        return cast(take(in_blocks(data, self.layout), indices[..., 0], trusted=True), node.dtype)

    def shard(self, node: Node, box: Box) -> Slicing:
        data, indices = node.inputs
        return alike(node, (*box[:-1], whole(node)[-1]), [whole(data), broadcast_box(indices, box)])

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        return _from_either_half(node, [0], 1)


def _from_either_half(node: Node, matrices: Sequence[int], place: int) -> Node | None:
    """The same from the halves of the `matrices` along the axis that operand `place` indexes."""
    if example(node.inputs[matrices[0]].shape[0]) < 2:
        return None
    halves, index = {at: halved(node.inputs[at], 0) for at in matrices}, node.inputs[place]
    sizes, results = [half.shape[0] for half in halves[matrices[0]]], []
    for side, size in enumerate(sizes):
        changed = {at: pair[side] for at, pair in halves.items()} | {place: clip(index - side * sizes[0], 0, size - 1)}
        results.append(rebuild(node, [changed.get(at, x) for at, x in enumerate(node.inputs)]))
    return where(index < sizes[0], *results)


class BlockProduct(Primitive):
    """Data (..., inputs) times a matrix whose bytes have a row for each output."""

    layout: str

    title, factors = "MatMul", 1
    is_arithmetic = is_product = may_overflow = stores_once = True

    @in_float32
    def decompose(self, node: Node, x: Node, data: Node) -> Node:
        return matmul(x, transpose(in_blocks(data, self.layout)))

    def shard(self, node: Node, box: Box) -> Slicing:
        x, data = node.inputs
        return alike(node, box, [(*box[:-1], whole(x)[-1]), (box[-1], whole(data)[-1])])

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        return None

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.CHEAP

    def flops(self, node: Node) -> Dim:
        return 2 * node.size * node.inputs[0].shape[-1]


class Operands(NamedTuple):
    x: Node
    matrices: Sequence[Node]
    gain: Node | None
    chosen: Node | None


class BlockVectors(Primitive):
    """A `BlockProduct` of a few rows, with its neighbours. The operands lie in the order of `Operands`.

    With an `epsilon`, the rows first go through an RMS norm and its gain. With a `gate`, there are two matrices, and
    the result is the second product times that function of the first. Matrices with a leading axis are experts, of
    which each row takes the one that is `chosen`.
    """

    layouts: tuple[str, ...]
    epsilon: float | None = None
    gate: str = ""

    title = "MatMul"
    is_arithmetic = is_product = may_overflow = stores_once = True

    def operands(self, inputs: Sequence[Node]) -> Operands:
        matrices, rest = inputs[1 : 1 + len(self.layouts)], iter(inputs[1 + len(self.layouts) :])
        return Operands(inputs[0], matrices, None if self.epsilon is None else next(rest), next(rest, None))

    @in_float32
    def decompose(self, node: Node, *inputs: Node) -> Node:
        x, matrices, gain, chosen = self.operands(inputs)
        if self.epsilon is not None and gain is not None:
            x = normalize(x, -1, self.epsilon, centred=False) * gain
        weights = map(in_blocks, matrices, self.layouts)
        products = [matmul(x, transpose(w)) if chosen is None else by_expert(x, w, chosen[..., 0]) for w in weights]
        return GATES[self.gate](products[0]) * products[1] if self.gate else products[0]

    def shard(self, node: Node, box: Box) -> Slicing:
        needs = [(*broadcast_box(x, box[:-1]), whole(x)[-1]) for x in node.inputs]
        for place, data in enumerate(self.operands(node.inputs).matrices, 1):
            needs[place] = (*whole(data)[:-2], box[-1], whole(data)[-1])
        return alike(node, box, needs)

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        has_experts = self.operands(node.inputs).chosen is not None
        return _from_either_half(node, range(1, 1 + len(self.layouts)), len(node.inputs) - 1) if has_experts else None

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.CHEAP

    def flops(self, node: Node) -> Dim:
        return 2 * len(self.layouts) * node.size * node.inputs[0].shape[-1]


def by_expert(x: Node, weights: Node, chosen: Node) -> Node:
    return matmul(x[..., None, :], moveaxis(take(weights, chosen, trusted=True), -1, -2))[..., 0, :]
