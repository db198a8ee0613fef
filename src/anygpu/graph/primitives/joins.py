"""Joining tensors, splitting them, and padding them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.budget import require_operations
from anygpu.graph.dtypes import Array
from anygpu.graph.expr import Dim, Shape, example, product, same
from anygpu.graph.expr.sizes import tidied
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, clipped, covers, middle, rows_line_up, shape_of, specialise, whole
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.views import (
    Reshape,
    View,
    broadcast_to,
    expand_dims,
    flip,
    full,
    reshape,
    slice_axis,
    squeeze,
)
from anygpu.graph.ranges import Range, hull
from anygpu.graph.reference import evaluate_node
from anygpu.graph.shapes import inverse, normal_axis, permuted, replaced

__all__ = ["Concat", "Pad", "concat", "pad", "split", "split_evenly", "stack", "tile", "unstack"]

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


class Concat(Primitive):
    axis: int

    is_light = is_pinnable = works_in_any_width = folds_by_shard = True
    prominence, light_cost = 4, 1

    def evaluate(self, node: Node, shape: tuple[int, ...], *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def on_sizes(self, node: Node, values: Sequence[Array]) -> Array:
        return evaluate_node(node, [value.astype(object) for value in values], is_symbolic=True)

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range:
        return hull(itertools.chain(*operands))

    def before_transpose(self, order: Sequence[int]) -> Primitive:
        return Concat(order[self.axis])

    def keeps_rows(self, node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
        return rows_line_up(node, axes, operand_axes)

    def shard(self, node: Node, box: Box) -> Slicing:
        axis = self.axis
        needs, seams, start = [], [], 0
        for x in node.inputs:
            span = range(max(box[axis].start - start, 0), min(box[axis].stop - start, example(x.shape[axis])))
            if span:
                needs.append((x, replaced(box, axis, span)))
                seams.append((axis, start))
            start += example(x.shape[axis])

        def build(parts: list[Node]) -> Node:
            if not covers(box[axis], node.shape[axis]):
                specialise(*(x.shape[axis] for x in node.inputs))
            return emit(self if len(parts) > 1 else Reshape(), parts, shape_of(node, box), node.dtype)

        return Slicing(box, needs, build, seams[len(seams) // 2 :][:1])


def concat(parts: Sequence[Node], axis: int = 0) -> Node:
    if not parts:
        raise InputError("concat: there is nothing to join.")
    # Exporters use an empty vector as "nothing yet", whatever the rank of what follows.
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]
    first = parts[0]
    axis = normal_axis(axis, first.ndim)
    for part in parts:
        if part.ndim != first.ndim or replaced(part.shape, axis, 0) != replaced(first.shape, axis, 0):
            raise InputError(f"concat: shapes {first.shape} and {part.shape} differ outside axis {axis}.")
        if part.dtype != first.dtype:
            raise InputError(f"concat: {first.dtype} and {part.dtype} cannot be joined.")
    filled = [reshape(part, replaced(first.shape, axis, part.shape[axis])) for part in parts if part.shape[axis] != 0]
    if len(filled) <= 1:
        return filled[0] if filled else first
    length = tidied(sum(part.shape[axis] for part in filled))
    return emit(Concat(axis=axis), filled, replaced(first.shape, axis, length), first.dtype)


def stack(parts: Sequence[Node], axis: int = 0) -> Node:
    return concat([expand_dims(part, axis) for part in parts], axis)


def tile(x: Node, repeats: Sequence[Dim]) -> Node:
    if len(repeats) != x.ndim:
        raise InputError(f"tile: {len(repeats)} repeats were given for shape {x.shape}.")
    spread = reshape(x, [part for size in x.shape for part in (1, size)])
    spread = broadcast_to(spread, [part for pair in zip(repeats, x.shape) for part in pair])
    return reshape(spread, [count * size for count, size in zip(repeats, x.shape)])


def split(x: Node, sizes: Sequence[Dim], axis: int = 0) -> list[Node]:
    length = x.shape[normal_axis(axis, x.ndim)]
    require_operations(len(sizes))
    if any(size < 0 for size in sizes) or sum(sizes) != length:
        raise InputError(f"split: sizes {tuple(sizes)} do not add up to {length}.")
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(slice_axis(x, axis, start, start + size))
        start += size
    return parts


def split_evenly(x: Node, count: int, axis: int = 0) -> list[Node]:
    length = x.shape[normal_axis(axis, x.ndim)]
    if count < 1 or length % count != 0:
        raise InputError(f"split: axis {axis} of shape {x.shape} does not divide into {count} equal parts.")
    require_operations(count)
    return split(x, [length // count] * count, axis)


def unstack(x: Node, axis: int = 0) -> list[Node]:
    count = int(x.shape[normal_axis(axis, x.ndim)])
    return [squeeze(part, axis) for part in split_evenly(x, count, axis)] if count else []


def halved(x: Node, axis: int) -> list[Node]:
    at = middle(range(length := int(x.shape[axis])))
    return split(x, [at, length - at], axis)


class Pad(View):
    before: Shape
    mode: str = "constant"
    fill: float = 0

    numpy_cost, prominence, light_cost = 1, 3, 1

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        widths = [(int(before), size - old - int(before)) for before, size, old in zip(self.before, shape, x.shape)]
        if self.mode == "constant":
            return np.pad(x, widths, constant_values=np.asarray(self.fill, x.dtype))
        return np.asarray(np.pad(x, widths, self.mode))  # type: ignore[call-overload]

    def on_sizes(self, node: Node, values: Sequence[Array]) -> None:
        return None

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range:
        return hull((*operands[0], int(self.fill)))

    def before_transpose(self, order: Sequence[int]) -> Primitive:
        return replace(self, before=permuted(self.before, inverse(order)))

    def keeps_rows(self, node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
        return rows_line_up(node, axes, operand_axes) and all(same(self.before[axis], 0) for axis in axes)

    def shard(self, node: Node, box: Box) -> Slicing:
        (x,), mode = node.inputs, self.mode
        computed, need, befores, fixed = list(box), list(whole(x)), list(self.before), []
        is_blank = False
        for axis, span in enumerate(box):
            if covers(span, node.shape[axis]):
                continue
            size, before = example(x.shape[axis]), example(befores[axis])
            start, stop = span.start - before, span.stop - before
            fixed += [x.shape[axis], befores[axis]]
            if mode in ("constant", "edge") or (start >= 0 and stop <= size):
                need[axis] = clipped(start, stop, size)
            elif mode != "wrap":
                need[axis] = clipped(min(start, 2 * size - stop - 1), max(stop, 1 - start), size)
            is_blank |= mode == "constant" and (stop <= 0 or start >= size)
            # Padding only adds, so the result includes all that is read.
            computed[axis] = range(min(start, need[axis].start) + before, max(stop, need[axis].stop) + before)
            befores[axis] = need[axis].start + before - computed[axis].start

        def blank(parts: list[Node]) -> Node:
            specialise(*fixed)
            return full(shape_of(node, box), self.fill, node.dtype)

        if is_blank:
            return Slicing(box, [], blank)
        return alike(node, tuple(computed), [tuple(need)], fixed, primitive=replace(self, before=tuple(befores)))

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        """Borders that repeat far parts of the tensor are joined to it as slices."""
        (x,), mode = node.inputs, self.mode
        if mode not in ("wrap", "reflect", "symmetric"):
            return None
        skipped = int(mode == "reflect")
        for axis, before in enumerate(self.before):
            if same(node.shape[axis], x.shape[axis]):
                continue
            size, before = int(x.shape[axis]), int(before)
            if max(before, after := int(node.shape[axis]) - size - before) > size - skipped:
                return None
            source = x if mode == "wrap" else flip(x, axis)
            head = slice_axis(source, axis, size - skipped - before, size - skipped)
            x = concat([head, x, slice_axis(source, axis, skipped, skipped + after)], axis)
        return x


def pad(x: Node, widths: Sequence[tuple[Dim, Dim]], mode: str = "constant", fill: float = 0) -> Node:
    """NumPy's pad. A negative width crops first."""
    if len(widths) != x.ndim or mode not in PAD_MODES:
        raise InputError(f"pad: needs {x.ndim} pairs of widths for shape {x.shape}, and a mode among {PAD_MODES}.")
    shape = [tidied(size + before + after) for size, (before, after) in zip(x.shape, widths)]
    if any(size < 0 for size in shape):
        raise InputError(f"pad: widths {tuple(widths)} crop more than shape {x.shape} has.")
    for axis, (before, after) in enumerate(widths):
        x = slice_axis(x, axis, -before if before < 0 else None, after if after < 0 else None)
    if x.size == 0:
        if mode != "constant" and product(shape) != 0:
            raise InputError(f"pad: an empty tensor has nothing to repeat in mode {mode}.")
        return full(shape, fill, x.dtype)
    if x.dtype.kind in "iu" and not np.iinfo(x.dtype).min <= fill <= np.iinfo(x.dtype).max:
        raise InputError(f"pad: {x.dtype} cannot hold the value {fill}.")
    starts = tuple(before if before >= 0 else 0 for before, _ in widths)
    return emit(Pad(before=starts, mode=mode, fill=np.asarray(fill, x.dtype).item()), (x,), shape, x.dtype)
