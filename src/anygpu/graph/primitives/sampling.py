"""Reading pictures between their pixels."""

from collections.abc import Sequence

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import INT32, Array
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, broadcast_box, whole
from anygpu.graph.primitives.constants import Operand, as_tensor
from anygpu.graph.primitives.elementwise import cast
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.views import aligned, full
from anygpu.graph.ranges import Range, hull

__all__ = ["Rotation", "Sample"]


class Sample(Primitive):
    method: str

    is_light = works_in_any_width = True
    numpy_cost, prominence, light_cost = 12, 9, 32

    def evaluate(self, node: Node, shape: tuple[int, ...], *operands: Array) -> Array:
        images, which, points, fill = operands
        batch, height, width, _ = images.shape
        pictures = np.clip(which, 0, batch - 1)[:, None, None]
        points = np.where(np.abs(points) < 2**24, points, -2)

        def pixel(y: Array, x: Array) -> Array:
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            values = images[pictures, np.clip(y, 0, height - 1).astype(int), np.clip(x, 0, width - 1).astype(int)]
            return np.where(inside[..., None], values, fill)

        def between(a: Array, b: Array, part: Array) -> Array:
            return np.where(part[..., None] > 0, a + (b - a) * part[..., None], a)

        if self.method == "nearest":
            return pixel(*np.moveaxis(_nearest(points), -1, 0))
        (y, x), (down, across) = (np.moveaxis(part, -1, 0) for part in (np.floor(points), points - np.floor(points)))
        upper, lower = (between(pixel(row, x), pixel(row, x + 1), across) for row in (y, y + 1))
        return between(upper, lower, down)

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range:
        return hull((*operands[0], *operands[-1]))

    def shard(self, node: Node, box: Box) -> Slicing:
        images, _, points, fill = node.inputs
        needs = [
            (*whole(images)[:3], box[3]),
            box[:1],
            (*broadcast_box(points, box[:3]), range(2)),
            broadcast_box(fill, box[3:]),
        ]
        return alike(node, box, needs)


def sample(images: Node, which: Node, points: Node, method: str, fill: Operand) -> Node:
    """Picture `which[n]` at `points[n]`, which are (height, width, 2). Pixels outside it are `fill`."""
    shape = (which.shape[0], *points.shape[1:3], images.shape[3])
    filling = cast(as_tensor(fill if isinstance(fill, Node) else np.asarray(fill)), images.dtype)
    if filling.ndim > 1 or filling.size not in (1, shape[3]):
        raise InputError(f"fill must be one number, or one for each of {shape[3]} channels, not shape {filling.shape}.")
    if images.size == 0:
        return full(shape, 0, images.dtype)
    inputs = (images, cast(which, INT32), aligned(points, (*shape[:3], 2)), aligned(filling, shape[3:]))
    return emit(Sample(method=method), inputs, shape, images.dtype)


class Rotation(Primitive):
    """The whole (y, x) that each pixel of a turned picture comes from."""

    pivot: tuple[float, float]

    is_light, prominence, light_cost = True, 8, 16

    def evaluate(self, node: Node, shape: tuple[int, ...], terms: Array) -> Array:
        (cos, sin), (pivot_y, pivot_x) = terms.astype(np.float64).sum(1), self.pivot
        y, x = np.arange(shape[1])[:, None] - pivot_y, np.arange(shape[2]) - pivot_x
        return _nearest(np.stack([x * sin + y * cos + pivot_y, x * cos - y * sin + pivot_x], -1))[None]


def _nearest(points: Array) -> Array:
    """Halves round up. Adding 0.5 first would itself round."""
    below = np.floor(points)
    return np.asarray(below + (points - below >= 0.5))
