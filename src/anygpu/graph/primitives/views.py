"""Views, which only move data. Most cost nothing: they become index arithmetic in another kernel."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import Array, DType
from anygpu.graph.expr import Dim, Int, Shape, ceil_div, example, product, same, same_shape
from anygpu.graph.node import OPERATORS, Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, covers, element_by_element, rows_line_up, shape_of, specialise, whole
from anygpu.graph.primitives.constants import External, constant
from anygpu.graph.primitives.emit import emit, rebuild
from anygpu.graph.reference import evaluate_node
from anygpu.graph.shapes import inverse, is_one, normal_axes, normal_axis, permuted, replaced, reshape_groups

__all__ = [
    "Broadcast", "Reshape", "Slice", "Transpose", "View", "broadcast_shapes", "broadcast_to", "corner", "expand_dims",
    "flip", "full", "moveaxis", "reshape", "slice_axis", "squeeze", "transpose", "with_rank",
]  # fmt: skip


class View(Primitive):
    is_view = is_light = is_pinnable = works_in_any_width = folds_by_shard = keeps_values = True
    numpy_cost = 0

    def simplified(self, inputs: Sequence[Node], shape: Shape) -> Node | None:
        return inputs[0] if same_shape(inputs[0].shape, shape) else None

    def on_sizes(self, node: Node, values: Sequence[Array]) -> Array | None:
        return evaluate_node(node, [values[0].astype(object)], is_symbolic=True)


class Reshape(View):
    is_layout = True

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        return x.reshape(shape)

    def simplified(self, inputs: Sequence[Node], shape: Shape) -> Node | None:
        if same_shape((x := inputs[0]).shape, shape):
            return x
        return rebuild(x, x.inputs, shape) if x.is_a(Reshape) else None

    def keeps_rows(self, node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
        before = [product(node.inputs[0].shape[:axis]) for axis in operand_axes[0]]
        return len(before) == len(axes) == 1 and same(before[0], product(node.shape[: axes[0]]))

    def shard(self, node: Node, box: Box) -> Slicing:
        (x,) = node.inputs
        groups = reshape_groups(x.shape, node.shape)
        computed, need, seams = list(box), list(whole(x)), []
        crops: dict[int, tuple[int, int]] = {}
        for place, (old, new) in enumerate(groups):
            if all(covers(box[axis], node.shape[axis]) for axis in new):
                continue
            before, after = [example(x.shape[axis]) for axis in old], [example(node.shape[axis]) for axis in new]
            hull = _around(_run_of([box[axis] for axis in new], after), after)
            source = _around(run := _run_of(hull, after), before)
            for axis, span in zip(new, hull):
                computed[axis] = span
            for axis, span in zip(old, source):
                need[axis] = span
            held = _run_of(source, before)
            crops[place] = run.start - held.start, run.stop - held.start
            # A short run across the end of a long row needs both rows, unless it is cut just there.
            rows = next((len(span) for span in source if len(span) > 1), 1)
            seam = _around(held[len(held) // rows * (rows // 2) :][:1], after)
            seams += [(axis, span.start) for axis, span in zip(new, seam)]

        def build(parts: list[Node]) -> Node:
            lengths = [product(parts[0].shape[axis] for axis in old) for old, _ in groups]
            flat = emit(Reshape(), parts, lengths, x.dtype)
            for place, (start, stop) in crops.items():
                old, new = groups[place]
                specialise(*(x.shape[axis] for axis in old), *(node.shape[axis] for axis in new))
                flat = slice_axis(flat, place, start, stop)
            return emit(Reshape(), [flat], shape_of(node, tuple(computed)), x.dtype)

        return Slicing(tuple(computed), [(x, tuple(need))], build, seams)


def _run_of(box: Sequence[range], sizes: Sequence[int]) -> range:
    """From the first row-major offset of a box to its last."""
    first = last = 0
    for span, size in zip(box, sizes):
        first, last = first * size + span[0], last * size + span[-1]
    return range(first, last + 1)


def _around(run: range, sizes: Sequence[int]) -> list[range]:
    """The smallest box that is contiguous and holds these offsets."""
    box: list[range] = []
    for axis, size in enumerate(sizes):
        stride = math.prod(sizes[axis + 1 :])
        is_open = any(len(span) > 1 for span in box)
        box.append(range(size) if is_open else range(run[0] // stride % size, run[-1] // stride % size + 1))
    return box


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    """One size may be -1."""
    sizes = list(shape)
    free = [axis for axis, size in enumerate(sizes) if same(size, -1)]
    known = product(size for size in sizes if not same(size, -1))
    if len(free) == 1 and known != 0:
        sizes[free[0]] = x.size // known
    if any(size < 0 for size in sizes) or product(sizes) != x.size:
        raise InputError(f"reshape: shape {x.shape} cannot become {tuple(shape)}.")
    return emit(Reshape(), (x,), sizes, x.dtype)


def expand_dims(x: Node, axes: int | Sequence[int]) -> Node:
    rank = x.ndim + (len(axes) if isinstance(axes, Sequence) else 1)
    added, sizes = normal_axes(axes, rank), iter(x.shape)
    if len(added) + x.ndim != rank:
        raise InputError(f"expand_dims: axes {axes} repeat.")
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Node, axes: int | Sequence[int] | None = None) -> Node:
    dropped = [axis for axis in normal_axes(axes, x.ndim) if axes is not None or x.shape[axis] == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise InputError(f"squeeze: axes {tuple(dropped)} of shape {x.shape} are not all of size 1.")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def with_rank(x: Node, rank: int) -> Node:
    """Add leading axes of size 1."""
    return x if x.ndim >= rank else emit(Reshape(), (x,), (1,) * (rank - x.ndim) + x.shape, x.dtype)


class Transpose(View):
    order: tuple[int, ...]

    is_layout = keeps_all_rows = True
    prominence, light_cost = 5, 1

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        return x.transpose(self.order)

    def simplified(self, inputs: Sequence[Node], shape: Shape) -> Node | None:
        if self.order == tuple(range((x := inputs[0]).ndim)):
            return x
        if isinstance(x.primitive, Transpose):
            return emit(Transpose(permuted(x.primitive.order, self.order)), x.inputs, shape, x.dtype)
        return None

    def shard(self, node: Node, box: Box) -> Slicing:
        return alike(node, box, [permuted(box, inverse(self.order))])


def transpose(x: Node, order: Sequence[int] | None = None) -> Node:
    axes = tuple(reversed(range(x.ndim))) if order is None else tuple(normal_axis(axis, x.ndim) for axis in order)
    if sorted(axes) != list(range(x.ndim)):
        raise InputError(f"transpose: {axes} is not an order of the axes of shape {x.shape}.")
    return emit(Transpose(order=axes), (x,), (x.shape[axis] for axis in axes), x.dtype)


def moveaxis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.ndim))
    order.insert(normal_axis(destination, x.ndim), order.pop(normal_axis(source, x.ndim)))
    return transpose(x, order)


class Broadcast(View):
    may_expand = keeps_all_rows = True

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        return np.broadcast_to(x, shape)

    def before_transpose(self, order: Sequence[int]) -> Primitive:
        return self

    def shard(self, node: Node, box: Box) -> Slicing:
        return element_by_element(node, box)


def broadcast_to(x: Node, shape: Sequence[Dim]) -> Node:
    if any(size < 0 for size in shape) or broadcast_shapes(x.shape, shape) != tuple(shape):
        raise InputError(f"shape {x.shape} does not broadcast to {tuple(shape)}.")
    return emit(Broadcast(), (aligned(x, shape),), shape, x.dtype)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    if all(len(shape) == 0 or shape is shapes[0] for shape in shapes[1:]):
        return tuple(shapes[0])
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if is_one(size):
                continue
            if is_one(result[axis]):
                result[axis] = size
            elif result[axis] == size:
                result[axis] = size if isinstance(size, int) else result[axis]
            elif result[axis] == 1:
                result[axis] = size
            elif size != 1:
                raise InputError(f"shapes {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast.")
    return tuple(result)


def aligned(x: Node, shape: Sequence[Dim]) -> Node:
    """Give x the rank of `shape`, with each size either the same expression as there or a literal 1."""
    if x.shape is shape or same_shape(x.shape, shape):
        return x
    x = with_rank(x, len(shape))
    sizes = [1 if is_one(own) or own != size else size for own, size in zip(x.shape, shape)]
    return x if same_shape(x.shape, sizes) else emit(Reshape(), (x,), sizes, x.dtype)


def full(shape: Sequence[Dim], value: float, dtype: DType) -> Node:
    return broadcast_to(constant(value, dtype), shape)


class Slice(View):
    starts: Shape
    steps: tuple[int, ...]

    is_sparse = True
    prominence = 2

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        spans = zip(map(int, self.starts), self.steps)
        return x[tuple(slice(start, None, step) for start, step in spans)][tuple(map(slice, shape))]

    def simplified(self, inputs: Sequence[Node], shape: Shape) -> Node | None:
        """Of a weight in a file, only the rows that are wanted are read."""
        (x,), starts, steps = inputs, self.starts, self.steps
        if same_shape(x.shape, shape) and min(steps, default=1) > 0:
            return x
        if not _is_in_file(x) or any(isinstance(size, Int) for size in (*shape, *starts)):
            return None
        match x.primitive:
            case Slice(starts=firsts, steps=strides):
                starts = tuple(first + start * stride for first, start, stride in zip(firsts, starts, strides))
                return emit(Slice(starts, tuple(map(operator.mul, steps, strides))), x.inputs, shape, x.dtype)
            case Transpose(order=order):
                back = inverse(order)
                turned = Slice(permuted(starts, back), permuted(steps, back))
                return rebuild(x, [emit(turned, x.inputs, permuted(shape, back), x.dtype)], shape)
            case External(stored=file, start=start) if steps[0] == 1 and shape[0] < x.shape[0]:
                skipped = int(starts[0] * product(x.shape[1:])) * x.dtype.itemsize
                rows = emit(External(file, start + skipped), (), (shape[0], *x.shape[1:]), x.dtype)
                return emit(Slice((0, *starts[1:]), steps), [rows], shape, x.dtype)
        return None

    def before_transpose(self, order: Sequence[int]) -> Primitive:
        return Slice(permuted(self.starts, inverse(order)), permuted(self.steps, inverse(order)))

    def keeps_rows(self, node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
        return rows_line_up(node, axes, operand_axes) and all(self.steps[axis] == 1 for axis in axes)

    def shard(self, node: Node, box: Box) -> Slicing:
        need, starts, fixed = list(box), [0] * node.ndim, []
        for axis, (span, start, step) in enumerate(zip(box, self.starts, self.steps)):
            sizes = node.inputs[0].shape[axis], node.shape[axis]
            if not (same(*sizes) and step == 1):
                ends = example(start) + span[0] * step, example(start) + span[-1] * step
                need[axis], starts[axis] = range(min(ends), max(ends) + 1), ends[0] - min(ends)
                fixed += [start, *sizes]
        return alike(node, box, [tuple(need)], fixed, primitive=replace(self, starts=tuple(starts)))


def _is_in_file(x: Node) -> bool:
    while x.is_constant and x.is_a(Slice, Transpose):
        x = x.inputs[0]
    return x.is_a(External)


def slice_axis(x: Node, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Node:
    """Python's slice, on one axis."""
    axis = normal_axis(axis, x.ndim)
    if step == 0:
        raise InputError("slice: the step is 0.")
    size = x.shape[axis]
    least, most = (0, size) if step > 0 else (-1, size - 1)

    def bounded(position: Dim | None, default: Dim) -> Dim:
        if position is None:
            return default
        position = position + size if position < 0 else position
        return least if position < least else position if position <= most else most

    first, end = bounded(start, least if step > 0 else most), bounded(stop, most if step > 0 else least)
    count = ceil_div(end - first if step > 0 else first - end, abs(step))
    return emit(
        Slice(
            starts=replaced((0,) * x.ndim, axis, first),
            steps=replaced((1,) * x.ndim, axis, 1 if is_one(count) else step),
        ),
        (x,),
        replaced(x.shape, axis, count if count > 0 else 0),
        x.dtype,
    )


def corner(x: Node, shape: Shape) -> Node:
    """The first elements along each axis. It records no guard."""
    return emit(Slice((0,) * x.ndim, (1,) * x.ndim), [x], shape, x.dtype)


def subscript(x: Node, key: Any) -> Node:
    """NumPy's basic indexing: integers, slices, None and one ellipsis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    used = sum(part is not None and part is not Ellipsis for part in keys)
    if used > x.ndim:
        raise InputError(f"{used} indices are too many for shape {x.shape}.")
    skipped = x.ndim - used
    shape: list[Dim] = []
    axis = 0
    for part in keys:
        if part is None:
            shape.append(1)
        elif part is Ellipsis:
            shape += x.shape[axis : axis + skipped]
            axis += skipped
        elif isinstance(part, slice):
            x = slice_axis(x, axis, part.start, part.stop, 1 if part.step is None else int(part.step))
            shape.append(x.shape[axis])
            axis += 1
        else:
            position = part + x.shape[axis] if part < 0 else part
            if not 0 <= position < x.shape[axis]:
                raise InputError(f"index {part} is out of range for an axis of size {x.shape[axis]}.")
            x = slice_axis(x, axis, position, position + 1)
            axis += 1
    return reshape(x, (*shape, *x.shape[axis:]))


def flip(x: Node, axes: int | Sequence[int] | None = None) -> Node:
    for axis in normal_axes(axes, x.ndim):
        x = slice_axis(x, axis, None, None, -1)
    return x


OPERATORS["subscript"] = subscript
