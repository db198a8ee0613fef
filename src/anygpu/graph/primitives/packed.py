"""Weights that stay in their file's blocks.

A matrix is stored with one row of bytes for each output. Kernels decode it in groups of 32 values.
"""

import importlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32, Array, DType
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, whole
from anygpu.graph.primitives.constants import Stored, external, scalar_of
from anygpu.graph.primitives.elementwise import cast
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.gguf import GGUF_LAYOUTS, decoded
from anygpu.graph.primitives.joins import Concat, concat
from anygpu.graph.primitives.quantised import Dequantise
from anygpu.graph.primitives.views import Reshape, Slice, Transpose, full, moveaxis, reshape, transpose
from anygpu.graph.reference import evaluate_node
from anygpu.graph.shapes import is_one, reshape_groups

__all__ = ["Blocks", "dequantise_gguf", "packed_weights"]

GROUP = 32
# The rows whose fields lie side by side on the GPU.
TILE_ROWS = 8

_FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
# The bytes of each field of a block, for the layouts that kernels decode.
FIELDS = {name: (GROUP * (4 if name == "f32" else 2),) for name in _FLOATS} | {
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
# Other 4-bit weights become blocks like q4_0's: the scale, a float16 zero point unless that is 8, and the codes.
FIELDS |= {"int4_f16_zero": (2, 2, 16), "int4_f32": (4, 16), "int4_f32_zero": (4, 2, 16)}


def values_in_block(layout: str) -> int:
    return GGUF_LAYOUTS[layout].values if layout in GGUF_LAYOUTS else GROUP


class Blocks(Primitive):
    """The float32 values of rows of bytes."""

    layout: str

    folds_by_shard, needs_kernel = True, False

    def evaluate(self, node: Node, shape: tuple[int, ...], data: Array) -> Array:
        if self.layout in _FLOATS:
            return np.asarray(np.ascontiguousarray(data).view(_float(self.layout)))
        if self.layout not in GGUF_LAYOUTS:
            return _four_bit_values(data, FIELDS[self.layout]).reshape(shape)
        return evaluate_node(Node(_Decoded(self.layout), (), shape, FLOAT32), [data])

    def shard(self, node: Node, box: Box) -> Slicing:
        return alike(node, (*box[:-1], whole(node)[-1]), [(*box[:-1], whole(node.inputs[0])[-1])])

    def spelled_out(self, node: Node) -> Node | None:
        """The same as codes and scales, which any product can unpack as it loads."""
        return _Decoded(self.layout).decompose(node, node.inputs[0]) if self.layout in GGUF_LAYOUTS else None


class _Decoded(Primitive):
    layout: str

    def decompose(self, node: Node, data: Node) -> Node:
        return decoded(data, self.layout, tuple(map(int, node.shape)))


def _four_bit_values(data: Array, fields: Sequence[int]) -> Array:
    blocks = data.reshape(-1, sum(fields))
    scale = blocks[:, : fields[0]].view(f"f{fields[0]}").astype(FLOAT32)
    zero = blocks[:, fields[0] : -16].view(FLOAT16) if len(fields) > 2 else 8
    return np.asarray((np.hstack([blocks[:, -16:] & 15, blocks[:, -16:] >> 4]).astype(FLOAT32) - zero) * scale)


class Rows(NamedTuple):
    """A constant's bytes. They have its other axes in order, and then the one along which the blocks lie."""

    data: Node
    layout: str


class _Encoded(Primitive):
    """Rows of bytes, from floats or else from 4-bit codes with a scale and a zero point for each group."""

    layout: str

    needs_kernel = False

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array, *factors: Array) -> Array:
        if not factors:
            return np.ascontiguousarray(x).view(UINT8)
        shift, codes = 8 * (x.dtype.kind == "i"), x.reshape(*shape[:-1], -1, 2, GROUP // 2)
        low, high = ((codes[..., half, :] + shift).view(UINT8) for half in range(2))
        numbers = [factors[0], (factors[1] + shift).astype(FLOAT16)][: len(FIELDS[self.layout]) - 1]
        fields = [np.broadcast_to(y, low.shape[:-1]).copy()[..., None].view(UINT8) for y in numbers]
        return np.concatenate([*fields, low | high << 4], -1).reshape(shape)


def _encoded(layout: str, *inputs: Node) -> Rows:
    shape = (*inputs[0].shape[:-1], inputs[0].shape[-1] // GROUP * sum(FIELDS[layout]))
    return Rows(emit(_Encoded(layout), inputs, shape, UINT8), layout)


def _four_bit_rows(x: Node, axis: int) -> Rows | None:
    codes, scale, zero = (moveaxis(part, axis, -1) for part in x.inputs)
    blocks, is_narrow = Dequantise.of(x).blocks, zero.dtype in (UINT8, INT8) or scalar_of(zero) in range(-8, 16)
    if math.prod(blocks) != GROUP or blocks[axis] != GROUP or x.shape[axis] % GROUP:
        return None
    if codes.dtype not in (UINT8, INT8) or scale.dtype not in (FLOAT16, FLOAT32) or not is_narrow:
        return None
    is_centred = scalar_of(zero) == 8 * (codes.dtype == UINT8)
    layout = f"int4_f{8 * scale.dtype.itemsize}{'_zero' * (not is_centred)}"
    return _encoded("q4_0" if layout == "int4_f16" else layout, codes, scale, cast(zero, INT32))


def float_rows(x: Node) -> Rows | None:
    """Any other constant, as it is."""
    layout = next((name for name, dtype in _FLOATS.items() if dtype == x.dtype.name), None)
    return _encoded(layout, x) if layout and x.is_constant and x.shape[-1] % GROUP == 0 else None


def in_blocks(data: Node, layout: str) -> Node:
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
        return cast(in_blocks(reshape(data, (*shape[:-1], -1)), layout), dtype)
    return cast(decoded(data, layout, shape), dtype)


def _float(layout: str) -> DType:
    # It teaches NumPy the name "bfloat16". It is slow to import, and a model with a stored plan does without it.
    importlib.import_module("ml_dtypes")
    return np.dtype(_FLOATS[layout])


def packed_weights(stored: Stored, layout: str, shape: Sequence[int]) -> Node:
    """A float32 constant that stays as its file has it. `layout` is "f32", "f16", "bf16" or one of GGUF's."""
    if layout not in _FLOATS:
        values, length, _ = GGUF_LAYOUTS[layout]
        return dequantise_gguf(external(stored, (math.prod(shape) // values * length,), UINT8), layout, shape)
    if len(shape) < 2 or shape[-1] % GROUP or not math.prod(shape):
        return cast(external(stored, tuple(shape), _float(layout)), FLOAT32)
    return in_blocks(external(stored, (*shape[:-1], shape[-1] * _float(layout).itemsize), UINT8), layout)


def rows_of(x: Node, axis: int) -> Rows | None:
    """Finds blocks along an axis of a constant, behind the views and joins that leave those whole."""
    others = [other for other in range(x.ndim) if other != axis]
    if not x.is_constant:
        return None
    match x.primitive:
        case Blocks(layout=layout) if axis == x.ndim - 1:
            return Rows(x.inputs[0], layout)
        case Dequantise(bits=4) if x.dtype.kind == "f":
            return _four_bit_rows(x, axis)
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

    needs_kernel = False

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
