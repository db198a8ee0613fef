"""Reading and writing at positions that other tensors hold.

One primitive each serves every form. Negative indices count from the end, and one out of range is an error when the
model runs.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.graph.dtypes import INT32, Array
from anygpu.graph.expr import Dim, Shape, example, product, same
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, broadcast_box, shape_of, specialise, whole
from anygpu.graph.primitives.constants import Constant, constant
from anygpu.graph.primitives.elementwise import Iota, cast, clip, where
from anygpu.graph.primitives.emit import emit, rebuild
from anygpu.graph.primitives.inputs import value_of
from anygpu.graph.primitives.joins import concat, halved, pad
from anygpu.graph.primitives.views import aligned, broadcast_to, reshape, slice_axis
from anygpu.graph.ranges import Range, corners, hull, sum_range
from anygpu.graph.reductions import UFUNCS
from anygpu.graph.reference import evaluate_node
from anygpu.graph.shapes import is_one, normal_axis, replaced

__all__ = [
    "Gather", "Indexing", "Scatter", "gather", "gather_nd", "put_along_axis", "scatter", "scatter_nd", "take",
    "take_along_axis",
]  # fmt: skip

Follows = tuple[int | None, ...]


class Indexing(Primitive):
    """The first operand is indexed, and the last ones are the indices, which are not checked if they are `trusted`.

    For each axis of the indexed tensor, `follows` names the axis of the result (or of the updates) whose position it
    takes, or is None where the next index tensor supplies it.
    """

    follows: Follows
    trusted: bool

    works_in_any_width = keeps_all_rows = True

    @property
    def indexed_axes(self) -> list[int]:
        return [axis for axis, follows in enumerate(self.follows) if follows is None]

    @property
    def is_checked(self) -> bool:
        return not self.trusted

    def _positions(self, node: Node, shape: tuple[int, ...], x: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
        """For each axis of x, the position that each element of `shape` refers to."""
        given, grid = iter(indices), np.indices(shape, sparse=True)
        positions = []
        for size, follows in zip(x.shape, self.follows):
            index = next(given) if follows is None else grid[follows]
            outside = index[(index < -size) | (index >= size)]
            if outside.size:
                place = f"node {quoted(node.sources[0])}" if node.sources else self.name
                raise InputError(f"{place} got index {outside.flat[0]}, but its axis has {size} entries.")
            positions.append(np.broadcast_to(index, shape))
        return tuple(positions)

    def in_range(self, node: Node, indices: list[Node]) -> list[Node]:
        """Indices counted from the front. Looking them up in 0, 1, 2, ... reports one that is out of range."""
        if self.trusted:
            return [cast(index, INT32) for index in indices]
        # Not marked constant, so that it takes no memory.
        counts = [Node(Iota(), (), (node.inputs[0].shape[axis],), INT32) for axis in self.indexed_axes]
        return [emit(Gather((None,), trusted=False), pair, pair[1].shape, INT32) for pair in zip(counts, indices)]


class Gather(Indexing):
    is_light = is_pinnable = is_sparse = keeps_values = True
    first_index, numpy_cost, prominence, light_cost = 1, 2, 7, 16

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array, *indices: Array) -> Array:
        return x[self._positions(node, shape, x, indices)]

    def on_sizes(self, node: Node, values: Sequence[Array]) -> Array | None:
        is_known = all(index.is_a(Constant) for index in node.inputs[1:])
        return evaluate_node(node, values, is_symbolic=True) if is_known else None

    def shard(self, node: Node, box: Box) -> Slicing:
        """Constant indices, such as those of a resize, tell which rows are read."""
        table, *indices = node.inputs
        given, need, fixed = iter(indices), [], []
        operands: list[Array | tuple[Node, Box]] = []
        for size, follows in zip(table.shape, self.follows):
            if follows is not None:
                need.append(box[follows])
                fixed += [] if same(size, node.shape[follows]) else [size, node.shape[follows]]
            elif (index := next(given)).is_constant:
                spans = broadcast_box(index, box)
                rows = _rows(index, example(size))[tuple(slice(span.start, span.stop) for span in spans)]
                need.append(range(int(rows.min()), int(rows.max()) + 1))
                operands.append(rows - need[-1].start)
                fixed.append(size)
            else:
                need.append(range(example(size)))
                operands.append((index, broadcast_box(index, box)))

        def build(parts: list[Node]) -> Node:
            specialise(*fixed)
            rest = iter(parts[1:])
            inputs = [next(rest) if isinstance(x, tuple) else constant(x, INT32) for x in operands]
            return rebuild(node, [parts[0], *inputs], shape_of(node, box))

        return Slicing(box, [(table, tuple(need)), *(x for x in operands if isinstance(x, tuple))], build)

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        table, *indices = node.inputs
        if (axis := _longest(table, self.indexed_axes)) is None:
            return None
        indices, place = self.in_range(node, indices), self.indexed_axes.index(axis)
        first, second = halved(table, axis)

        def looked_up(part: Node, index: Node) -> Node:
            inside = clip(index, 0, part.shape[axis] - 1)
            return rebuild(node, [part, *replaced(indices, place, inside)], primitive=replace(self, trusted=True))

        index, seam = indices[place], first.shape[axis]
        return where(index < seam, looked_up(first, index), looked_up(second, index - seam))


@functools.lru_cache(4)
def _rows(index: Node, size: int) -> Array:
    return np.asarray(value_of(index).astype(np.int64) % size)


def forget_positions() -> None:
    _rows.cache_clear()


class Scatter(Indexing):
    kind: str

    first_index, writes_anywhere = 2, True

    @property
    def may_overflow(self) -> bool:
        return self.kind in ("sum", "prod")

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array, updates: Array, *indices: Array) -> Array:
        result, positions = x.copy(), self._positions(node, updates.shape, x, indices)
        if self.kind == "set":
            result[positions] = updates
        else:
            UFUNCS[self.kind].at(result, positions, updates)
        return result

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range | None:
        if self.kind == "sum":
            return corners(operator.add, operands[0], sum_range(operands[1], node.inputs[1].size))
        return None if self.kind == "prod" else hull((*operands[0], *operands[1]))

    def shard(self, node: Node, box: Box) -> Slicing:
        updates = node.inputs[1]
        computed, written = list(whole(node)), list(whole(updates))
        for axis, follows in enumerate(self.follows):
            if follows is not None and same(node.shape[axis], updates.shape[follows]):
                computed[axis] = written[follows] = box[axis]
        return alike(node, tuple(computed), [tuple(computed), *(broadcast_box(x, written) for x in node.inputs[1:])])

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        data, updates, *indices = node.inputs
        if example(updates.size) > example(data.size):
            return self._in_turns(node)
        if (axis := _longest(data, self.indexed_axes, least=4)) is None:
            return self._in_turns(node)
        indices, place = self.in_range(node, indices), self.indexed_axes.index(axis)
        results, start = [], 0
        for part in halved(data, axis):
            # Updates that belong to the other half go to a spare row, which is dropped.
            length, index = int(part.shape[axis]), indices[place] - start
            roomy = pad(part, replaced([(0, 0)] * data.ndim, axis, (0, 1)))
            own = replaced(indices, place, where((index >= 0) & (index < length), index, length))
            written = rebuild(node, [roomy, updates, *own], roomy.shape, primitive=replace(self, trusted=True))
            results.append(slice_axis(written, axis, 0, length))
            start += length
        return concat(results, axis)

    def _in_turns(self, node: Node) -> Node | None:
        data, *rest = node.inputs
        free = [axis for axis in range(rest[0].ndim) if axis not in self.follows]
        if (axis := _longest(rest[0], free)) is None:
            return None
        for operands in zip(*([x, x] if is_one(x.shape[axis]) else halved(x, axis) for x in rest)):
            data = rebuild(node, [data, *operands])
        return data


def _longest(x: Node, axes: list[int], least: int = 2) -> int | None:
    long = [axis for axis in axes if example(x.shape[axis]) >= least]
    return max(long, key=lambda axis: example(x.shape[axis]), default=None)


def gather(x: Node, indices: Sequence[Node], follows: Follows, shape: Sequence[Dim], trusted: bool = False) -> Node:
    """`trusted` indices are in range by construction."""
    inputs = [aligned(index, shape) for index in indices]
    # No index is in range of an empty axis, however it was made.
    is_hopeless = same(x.size, 0) and not same(product(shape), 0)
    trusted = (trusted and not is_hopeless) or _validated(x, inputs, follows)
    return emit(Gather(follows=follows, trusted=trusted), (x, *inputs), shape, x.dtype)


def scatter(x: Node, indices: Sequence[Node], follows: Follows, updates: Node, kind: str = "set") -> Node:
    """A copy of x with updates written (`set`) or merged (`sum`, `prod`, `max`, `min`) into it."""
    if updates.size == 0:
        return x
    inputs = [aligned(index, updates.shape) for index in indices]
    trusted = _validated(x, inputs, follows)
    operands = (x, cast(updates, x.dtype), *inputs)
    return emit(Scatter(follows=follows, trusted=trusted, kind=kind), operands, x.shape, x.dtype)


def _validated(x: Node, indices: Sequence[Node], follows: Follows) -> bool:
    """Check now what can be checked now. Returns whether that is everything, with no negative index."""
    settled = True
    for size, index in zip([size for size, axis in zip(x.shape, follows) if axis is None], indices):
        if index.dtype.kind not in "iu":
            raise InputError(f"indices must be integers, not {index.dtype}.")
        if index.size == 0:
            continue
        if size == 0:
            raise InputError(f"there is nothing to index in shape {x.shape}.")
        if not index.is_constant:
            settled = False
            continue
        values = value_of(index)
        for extreme in (int(values.min()), int(values.max())):
            if not -size <= extreme < size:
                raise InputError(f"index {extreme} is out of range for an axis of size {size}.")
            settled = settled and extreme >= 0
    return settled


def take(x: Node, indices: Node, axis: int = 0, trusted: bool = False) -> Node:
    axis = normal_axis(axis, x.ndim)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.is_a(Constant) and indices.size == 1 and indices.dtype.kind in "iu":
        return reshape(x[(slice(None),) * axis + (int(value_of(indices).item()),)], shape)
    follows = (*range(axis), None, *range(axis + indices.ndim, len(shape)))
    return gather(x, [reshape(indices, indices.shape + (1,) * (x.ndim - axis - 1))], follows, shape, trusted)


def take_along_axis(x: Node, indices: Node, axis: int, trusted: bool = False) -> Node:
    return gather(x, [indices], _along(x, indices, axis), indices.shape, trusted)


def put_along_axis(x: Node, indices: Node, updates: Node, axis: int, kind: str = "set") -> Node:
    return scatter(x, [indices], _along(x, indices, axis), broadcast_to(updates, indices.shape), kind)


def _along(x: Node, indices: Node, axis: int) -> Follows:
    axis = normal_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[i] > x.shape[i] for i in range(x.ndim) if i != axis):
        raise InputError(f"indices of shape {indices.shape} do not fit shape {x.shape} outside axis {axis}.")
    return tuple(None if other == axis else other for other in range(x.ndim))


def gather_nd(x: Node, indices: Node, batch_dims: int = 0) -> Node:
    """The last axis of `indices` holds positions in the axes of x that follow the batch axes."""
    return gather(x, *_by_rows(x, indices, batch_dims))


def scatter_nd(x: Node, indices: Node, updates: Node, kind: str = "set") -> Node:
    columns, follows, shape = _by_rows(x, indices, 0)
    return scatter(x, columns, follows, broadcast_to(updates, shape), kind)


def _by_rows(x: Node, indices: Node, batch_dims: int) -> tuple[list[Node], Follows, Shape]:
    if not 0 <= batch_dims < indices.ndim or batch_dims + indices.shape[-1] > x.ndim:
        raise InputError(f"indices of shape {indices.shape} are too deep for shape {x.shape}.")
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise InputError(f"shapes {x.shape} and {indices.shape} differ in their first {batch_dims} axes.")
    depth = int(indices.shape[-1])
    rows, rest = indices.shape[:-1], x.shape[batch_dims + depth :]
    columns = [reshape(indices[..., column], rows + (1,) * len(rest)) for column in range(depth)]
    return columns, (*range(batch_dims), *[None] * depth, *range(len(rows), len(rows) + len(rest))), rows + rest
