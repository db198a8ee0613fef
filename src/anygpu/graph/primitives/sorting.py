"""Finding where the largest or the smallest values are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import INT32_MAX, INT64, Array
from anygpu.graph.expr import Dim
from anygpu.graph.node import Node
from anygpu.graph.primitives.emit import emit, rebuild
from anygpu.graph.primitives.indexing import take_along_axis
from anygpu.graph.primitives.joins import concat
from anygpu.graph.primitives.reductions import OnAxes, OnRows, ordered
from anygpu.graph.primitives.views import moveaxis, slice_axis, squeeze
from anygpu.graph.ranges import Range, size_range
from anygpu.graph.shapes import normal_axis, replaced

__all__ = ["ArgReduce", "Argsort", "Ranking", "arg_reduce", "argsort", "topk"]


class Ranking(OnRows):
    """It gives positions along one axis."""

    works_in_any_width = may_jump = True

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range:
        return Range(0, min(size_range(self.length(node)).high, INT32_MAX) - 1)

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        """The best of each stretch meet in a final. They keep their order, so ties still go to the lower index."""
        (x,), (axis,) = node.inputs, self.along(node)
        length, kept = int(x.shape[axis]), int(node.shape[axis])
        if length <= room or 2 * kept > room:
            return None
        places, values = [], []
        for start in range(0, length, room):
            part = slice_axis(x, axis, start, start + room)
            best = rebuild(node, [part], replaced(node.shape, axis, min(kept, int(part.shape[axis]))))
            places.append(best + start)
            values.append(take_along_axis(part, best, axis, trusted=True))
        final = rebuild(node, [concat(values, axis)])
        return take_along_axis(concat(places, axis), final, axis, trusted=True)


class ArgReduce(OnAxes, Ranking):
    kind: str

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Any:
        find = np.argmax if self.kind == "max" else np.argmin
        return find(x, self.axes[0], keepdims=True)

    def flops(self, node: Node) -> Dim:
        return node.inputs[0].size


def arg_reduce(kind: str, x: Node, axis: int, keepdims: bool = False) -> Node:
    """Where the first largest (`max`) or smallest (`min`) value is."""
    axis = normal_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise InputError(f"arg{kind}: axis {axis} of shape {x.shape} is empty.")
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    result = emit(ArgReduce(kind=kind, axes=(axis,)), (ordered(x),), shape, INT64)
    return result if keepdims else squeeze(result, axis)


class Argsort(Ranking):
    largest: bool

    title, numpy_cost = "TopK", 12

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        if self.largest:
            # Sorting the reversed row and reversing the result keeps the lower index first on ties.
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, -1, kind="stable")
        return np.asarray(order[..., : shape[-1]])


def argsort(x: Node, k: Dim, axis: int = -1, largest: bool = True) -> Node:
    """Where the k largest or smallest values are, best first. Ties go to the lower index; NaN is largest."""
    rows = moveaxis(ordered(x), axis, -1)
    if not 0 <= k <= rows.shape[-1]:
        raise InputError(f"topk: k is {k}, but axis {axis} of shape {x.shape} has {rows.shape[-1]} entries.")
    return moveaxis(emit(Argsort(largest=largest), (rows,), (*rows.shape[:-1], k), INT64), -1, axis)


def topk(x: Node, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Node, Node]:
    indices = argsort(x, k, axis, largest)
    return take_along_axis(x, indices, axis, trusted=True), indices
