"""Matrix products, and attention, which is two of them."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import BOOL, INT32, Array
from anygpu.graph.expr import Dim, example, product
from anygpu.graph.node import Accepts, Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, broadcast_box, whole
from anygpu.graph.primitives.elementwise import cast, elementwise, floating, for_sums, in_float32, iota, promote, where
from anygpu.graph.primitives.emit import emit, rebuild
from anygpu.graph.primitives.joins import halved
from anygpu.graph.primitives.reductions import reduce, softmax
from anygpu.graph.primitives.views import aligned, broadcast_shapes, expand_dims, full, moveaxis, squeeze, with_rank
from anygpu.graph.ranges import Range, corners, sum_range
from anygpu.graph.reference import computable, evaluate_node

__all__ = [
    "Attention",
    "CachedAttention",
    "Linear",
    "Mask",
    "Matmul",
    "attention",
    "attention_parts",
    "matmul",
    "with_ranges",
]


class Linear(Primitive):
    """Data (..., inputs) times weights (..., inputs, outputs), so a scale for each output can move into the weights."""

    is_arithmetic = is_product = may_overflow = stores_once = True
    factors = 2

    def as_matmul(self, node: Node) -> Node | None:
        """The same from one plain matrix product, where that spares a fragment shader fetches."""
        return None

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        x, w = node.inputs
        if example(w.shape[-2]) < 2:
            return None
        pairs = zip(halved(for_sums(x), -1), halved(for_sums(w), -2))
        first, second = (emit(self, pair, node.shape, pair[0].dtype) for pair in pairs)
        return cast(first + second, node.dtype)


class Matmul(Linear):
    title, works_in_any_width = "MatMul", True

    def evaluate(self, node: Node, shape: tuple[int, ...], a: Array, b: Array) -> Any:
        return computable(a) @ computable(b)

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range:
        return sum_range(corners(operator.mul, *operands), node.inputs[0].shape[-1])

    def keeps_rows(self, node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
        return axes == operand_axes[0] and node.ndim - 1 not in axes and not operand_axes[1]

    def shard(self, node: Node, box: Box) -> Slicing:
        a, b = node.inputs
        left, right = (*box[:-1], whole(a)[-1]), (*box[:-2], whole(b)[-2], box[-1])
        return alike(node, box, [broadcast_box(a, left), broadcast_box(b, right)])

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.CHEAP if place == 0 else Accepts.VIEWS

    def flops(self, node: Node) -> Dim:
        return 2 * node.size * node.inputs[0].shape[-1]


def matmul(a: Node, b: Node) -> Node:
    """NumPy's matmul."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)] or a.dtype == BOOL:
        raise InputError(f"matmul: {a.dtype} tensors of shapes {a.shape} and {b.shape} cannot be multiplied.")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, -1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2], b.shape[-1]
    depth = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-2]
    if depth == 0:
        return full((*batch, rows, columns), 0, a.dtype)
    operands = (aligned(a, (*batch, rows, depth)), aligned(b, (*batch, depth, columns)))
    return emit(Matmul(), operands, (*batch, rows, columns), a.dtype)


class Mask(NamedTuple):
    """A change to attention's scores: floats are added; booleans keep a score where true, and else give `fill`."""

    values: Node
    fill: float = -np.inf


class Attention(Primitive):
    """The operands are the query, the key, the value, and a mask for each of `fills`.

    If it `has_ranges`, two int32 columns follow: the first key that each query sees, and the one after its last.
    """

    scale: float
    fills: tuple[float, ...]
    cap: float
    zero_empty: bool
    zero_nan: bool
    has_ranges: bool = False

    is_arithmetic = is_product = stores_once = True
    factors = 3
    core = Matmul

    @in_float32
    def decompose(self, node: Node, query: Node, key: Node, value: Node, *masks: Node) -> Node:
        scores = matmul(query, moveaxis(key, -1, -2)) * self.scale
        if cap := self.cap:
            scores = cap * elementwise("tanh", scores / cap)
        for mask, fill in zip(masks, self.fills):
            scores = where(mask, scores, fill) if mask.dtype == BOOL else scores + mask
        if self.has_ranges:
            keys = iota(key.shape[-2], INT32)
            scores = where((keys >= masks[-2]) & (keys < masks[-1]), scores, -np.inf)
        weights = softmax(scores)
        if self.zero_nan:
            weights = where(elementwise("isnan", weights), 0, weights)
        elif self.zero_empty:
            weights = where(elementwise("equal", reduce("max", scores, -1, True), -np.inf), 0, weights)
        return matmul(weights, value)

    def shard(self, node: Node, box: Box) -> Slicing:
        query, key, value, *masks = node.inputs
        needs = [broadcast_box(x, (*box[:-2], *whole(x)[-2:])) for x in (key, value)]
        rows = [broadcast_box(x, (*box[:-1], whole(x)[-1])) for x in (query, *masks)]
        return alike(node, (*box[:-1], whole(node)[-1]), [rows[0], *needs, *rows[1:]])

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.CHEAP if place >= 3 else Accepts.VIEWS

    def flops(self, node: Node) -> Dim:
        key, value = node.inputs[1:3]
        return 2 * product(node.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


class CachedAttention(Attention):
    """One step of attention on (heads, rows, features). The key and the value are those of one new position.

    The last two operands are the caches that come before those, as (1, positions, ...). Its kernel appends to them.
    Only the compiler makes it, where there is such a kernel.
    """

    title, factors = "Attention", 0
    # Other kernels would not append.
    decompose, shard = Primitive.decompose, Primitive.shard

    def evaluate(self, node: Node, shape: tuple[int, ...], query: Array, *rest: Array) -> Array:
        def joined(cache: Array, new: Array) -> Array:
            return np.concatenate([cache.reshape(-1, len(new), new.shape[-1]).swapaxes(0, 1), new], 1)

        operands = [query, *map(joined, rest[-2:], rest[:2]), *rest[2:-2]]
        return evaluate_node(Node(Attention(**vars(self)), (), shape, node.dtype), operands)

    @property
    def is_checked(self) -> bool:
        return True

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.ANYTHING if place < 3 else Accepts.CHEAP

    def flops(self, node: Node) -> Dim:
        return super().flops(node) * (node.inputs[-1].shape[1] + 1)


def attention_parts(node: Node) -> tuple[Node, Node, list[Mask]] | None:
    """The keys, the values and the masks, if the node is attention."""
    if not isinstance(node.primitive, Attention):
        return None
    return node.inputs[1], node.inputs[2], list(map(Mask, node.inputs[3:], node.primitive.fills))


def with_ranges(node: Node, first: Node, end: Node) -> Node:
    """The same attention, with a range of keys for each query in place of its first mask."""
    old = Attention.of(node)
    inputs = [*node.inputs[:3], *node.inputs[4:], with_rank(first, node.ndim), with_rank(end, node.ndim)]
    return rebuild(node, inputs, primitive=replace(old, fills=old.fills[1:], has_ranges=True))


def attention(
    query: Node,
    key: Node,
    value: Node,
    scale: float,
    masks: Sequence[Mask] = (),
    zero_empty: bool = False,
    cap: float = 0.0,
    zero_nan: bool = False,
) -> Node:
    """softmax(query @ key^T * scale, masked in order) @ value, on (..., positions, features).

    A row with every score at minus infinity gives NaN, or zeros with `zero_empty`. With `zero_nan`, so does any
    row whose weights are NaN. A `cap` bounds the scores before they are masked, as cap * tanh(scores / cap).
    """
    query, key, value = promote(floating("attention", query), key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2 or (key.shape[-1], key.shape[-2]) != (
        query.shape[-1],
        value.shape[-2],
    ):
        raise InputError(f"attention: shapes {query.shape}, {key.shape} and {value.shape} do not fit together.")
    rows, columns, depth, width = query.shape[-2], key.shape[-2], int(query.shape[-1]), int(value.shape[-1])
    if columns == 0 or depth == 0:
        return matmul(softmax(matmul(query, moveaxis(key, -1, -2))), value)
    batch = broadcast_shapes(*(x.shape[:-2] for x in (query, key, value, *(mask.values for mask in masks))))
    scores = (*batch, rows, columns)
    if any(broadcast_shapes(mask.values.shape, scores) != scores for mask in masks):
        raise InputError(f"attention: a mask does not broadcast to the scores' shape {scores}.")
    inputs = [
        aligned(query, (*batch, rows, depth)),
        aligned(key, (*batch, columns, depth)),
        aligned(value, (*batch, columns, width)),
        *(aligned(mask.values, scores) for mask in masks),
    ]
    fills = tuple(float(mask.fill) for mask in masks)
    primitive = Attention(float(scale), fills, float(cap), zero_empty or zero_nan, zero_nan)
    return emit(primitive, inputs, (*batch, rows, width), query.dtype)
