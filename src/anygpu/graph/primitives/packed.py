"""Weights that stay in their file's blocks, and the products and look-ups that read them so.

A matrix is stored with one row of bytes for each output. Kernels decode it in groups of 32 values.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT16, FLOAT32, UINT8, UINT32, Array, DType
from anygpu.graph.expr import Dim, example
from anygpu.graph.node import Accepts, Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, broadcast_box, whole
from anygpu.graph.primitives.constants import Stored, external
from anygpu.graph.primitives.elementwise import cast, clip, elementwise, where
from anygpu.graph.primitives.emit import emit, rebuild
from anygpu.graph.primitives.gguf import GGUF_LAYOUTS, decoded
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.joins import Concat, concat, halved
from anygpu.graph.primitives.products import matmul
from anygpu.graph.primitives.reductions import normalize
from anygpu.graph.primitives.views import Reshape, Slice, Transpose, full, moveaxis, reshape, transpose
from anygpu.graph.reference import evaluate_node
from anygpu.graph.shapes import is_one, reshape_groups

__all__ = ["BlockProduct", "BlockRows", "BlockVectors", "Blocks", "dequantise_gguf", "packed_weights"]

GROUP = 32
# The rows whose fields lie side by side on the GPU.
TILE_ROWS = 8

_FLOATS = {"f32": FLOAT32, "f16": FLOAT16, "bf16": np.dtype(ml_dtypes.bfloat16)}
# The bytes of each field of a block, for the layouts that kernels decode.
FIELDS = {name: (GROUP * dtype.itemsize,) for name, dtype in _FLOATS.items()} | {
    "q4_0": (2, 16),
    "q4_1": (4, 16),
    "q5_0": (2, 4, 16),
    "q5_1": (4, 4, 16),
    "q8_0": (2, 32),
    "q2_k": (16, 64, 4),
    "q3_k": (32, 64, 8, 4, 2),
    "q4_k": (16, 128),
    "q5_k": (16, 32, 128),
    "q6_k": (128, 64, 16, 2),
    "iq4_nl": (2, 16),
    "iq4_xs": (2, 2, 4, 128),
}

# What a gated layer may apply to its gate.
GATES: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: x * elementwise("sigmoid", x),
    "gelu": lambda x: elementwise("gelu", x),
    "tanh gelu": lambda x: x * elementwise("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def values_in_block(layout: str) -> int:
    return GROUP if layout in _FLOATS else GGUF_LAYOUTS[layout].values


class Blocks(Primitive):
    """The float32 values of rows of bytes."""

    layout: str

    folds_by_shard = True

    def evaluate(self, node: Node, shape: tuple[int, ...], data: Array) -> Array:
        if self.layout in _FLOATS:
            return np.ascontiguousarray(data).view(_FLOATS[self.layout])
        return evaluate_node(Node(_Decoded(self.layout), (), shape, FLOAT32), [data])

    def shard(self, node: Node, box: Box) -> Slicing:
        return alike(node, (*box[:-1], whole(node)[-1]), [(*box[:-1], whole(node.inputs[0])[-1])])

    def spelled_out(self, node: Node) -> Node | None:
        """The same as codes and scales, which any product can unpack as it loads."""
        return None if self.layout in _FLOATS else _Decoded(self.layout).decompose(node, node.inputs[0])


class _Decoded(Primitive):
    layout: str

    def decompose(self, node: Node, data: Node) -> Node:
        return decoded(data, self.layout, tuple(map(int, node.shape)))


def _blocks(data: Node, layout: str) -> Node:
    width = data.shape[-1] // sum(FIELDS[layout]) * values_in_block(layout)
    return emit(Blocks(layout), [data], (*data.shape[:-1], width), FLOAT32)


def dequantise_gguf(data: Node, layout: str, shape: Sequence[int], dtype: DType = FLOAT32) -> Node:
    """The tensor that a vector of bytes holds. Blocks lie along its last axis."""
    values, length, _ = GGUF_LAYOUTS[layout]
    if not shape or min(shape) < 0 or shape[-1] % values:
        raise InputError(f"shape {tuple(shape)} must end in a multiple of {values}, the size of a block.")
    count = math.prod(shape) // values
    if data.dtype != UINT8 or data.shape != (count * length,):
        found = f"{data.dtype} {data.shape}"
        raise InputError(f"shape {tuple(shape)} takes {count * length} bytes, but the input is {found}.")
    if not count:
        return full(shape, 0, dtype)
    if layout in FIELDS and data.is_constant:
        return cast(_blocks(reshape(data, (*shape[:-1], -1)), layout), dtype)
    return cast(decoded(data, layout, shape), dtype)


def packed_weights(stored: Stored, layout: str, shape: Sequence[int]) -> Node:
    """A float32 constant that stays as its file has it. `layout` is "f32", "f16", "bf16" or one of GGUF's."""
    if layout not in _FLOATS:
        values, length, _ = GGUF_LAYOUTS[layout]
        return dequantise_gguf(external(stored, (math.prod(shape) // values * length,), UINT8), layout, shape)
    if len(shape) < 2 or shape[-1] % GROUP or not math.prod(shape):
        return cast(external(stored, tuple(shape), _FLOATS[layout]), FLOAT32)
    return _blocks(external(stored, (*shape[:-1], shape[-1] * _FLOATS[layout].itemsize), UINT8), layout)


class Rows(NamedTuple):
    """A constant's bytes. They have its other axes in order, and then the one along which the blocks lie."""

    data: Node
    layout: str


def rows_of(x: Node, axis: int) -> Rows | None:
    """Finds blocks along an axis of a constant, behind the views and joins that leave those whole."""
    others = [other for other in range(x.ndim) if other != axis]
    if not x.is_constant:
        return None
    match x.primitive:
        case Blocks(layout=layout) if axis == x.ndim - 1:
            return Rows(x.inputs[0], layout)
        case Transpose(order=order) if found := rows_of(x.inputs[0], order[axis]):
            moved = [order[other] - (order[other] > order[axis]) for other in others]
            if all(is_one(found.data.shape[place]) for place in moved[1:]) or moved == sorted(moved):
                return found._replace(data=reshape(found.data, (*(x.shape[other] for other in others), -1)))
            return found._replace(data=transpose(found.data, (*moved, x.ndim - 1)))
        case Reshape():
            kept = [old[0] for old, new in reshape_groups(x.inputs[0].shape, x.shape) if new == [axis] and not old[1:]]
            found = rows_of(x.inputs[0], kept[0]) if kept else None
            return found and found._replace(data=reshape(found.data, (*(x.shape[other] for other in others), -1)))
        case Slice(starts=starts, steps=steps) if x.shape[axis] == x.inputs[0].shape[axis] and steps[axis] == 1:
            if found := rows_of(x.inputs[0], axis):
                part = Slice(starts=(*(starts[i] for i in others), 0), steps=(*(steps[i] for i in others), 1))
                shape = (*(x.shape[other] for other in others), found.data.shape[-1])
                return found._replace(data=emit(part, [found.data], shape, UINT8))
        case Concat(axis=joined) if joined != axis:
            parts = [found for part in x.inputs if (found := rows_of(part, axis))]
            if len(parts) == len(x.inputs) and len({part.layout for part in parts}) == 1:
                return parts[0]._replace(data=concat([part.data for part in parts], others.index(joined)))
    return None


class Plane(NamedTuple):
    """One field of all blocks, from byte `start` on: (tiles, blocks, `units`, TILE_ROWS, `unit` bytes).

    So threads that take neighbouring rows read neighbouring memory, in aligned vectors.
    """

    start: int
    units: int
    unit: int


def planes_of(layout: str, rows: int, row_bytes: int) -> list[Plane]:
    """The last one is empty, and marks the end."""
    count, planes, start = (rows + -rows % TILE_ROWS) * (row_bytes // sum(FIELDS[layout])), [], 0
    for size in FIELDS[layout]:
        planes.append(Plane(start, max(size // 16, 1), min(size, 16)))
        start += count * size
    return [*planes, Plane(start, 0, 0)]


class Planes(Primitive):
    layout: str

    def evaluate(self, node: Node, shape: tuple[int, ...], data: Array) -> Array:
        rows = data.reshape(-1, data.shape[-1])
        planes, result = planes_of(self.layout, *rows.shape), np.empty(4 * shape[0], UINT8)
        if spare := -len(rows) % TILE_ROWS:
            rows = np.pad(rows, [(0, spare), (0, 0)])
        blocks = np.ascontiguousarray(rows).reshape(len(rows) // TILE_ROWS, TILE_ROWS, -1, sum(FIELDS[self.layout]))
        first = 0
        for plane, following, size in zip(planes, planes[1:], FIELDS[self.layout]):
            # As opaque items, each unit is copied at once.
            units = np.moveaxis(blocks[..., first : first + size].view(f"V{plane.unit}"), 1, -1)
            result[plane.start : following.start].view(units.dtype).reshape(units.shape)[...] = units
            first += size
        return result.view(UINT32)


def in_planes(data: Node, layout: str) -> Node:
    """The words that kernels read."""
    rows = reshape(data, (-1, data.shape[-1]))
    end = planes_of(layout, int(rows.shape[0]), int(rows.shape[1]))[-1].start
    return Node(Planes(layout), [rows], (end // 4,), UINT32, is_constant=True)


class BlockRows(Primitive):
    """The operands are a matrix's bytes, and indices of its rows that are in range. They end in an axis of 1."""

    layout: str

    title, is_sparse = "Gather", True

    def decompose(self, node: Node, data: Node, indices: Node) -> Node:
        return take(_blocks(data, self.layout), indices[..., 0], trusted=True)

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

    def decompose(self, node: Node, x: Node, data: Node) -> Node:
        return matmul(x, transpose(_blocks(data, self.layout)))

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

    def decompose(self, node: Node, *inputs: Node) -> Node:
        x, matrices, gain, chosen = self.operands(inputs)
        if self.epsilon is not None and gain is not None:
            x = normalize(x, -1, self.epsilon, centred=False) * gain
        weights = map(_blocks, matrices, self.layouts)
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
