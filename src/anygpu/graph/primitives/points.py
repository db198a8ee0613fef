"""Where each output of a warp lies in its picture, as (y, x).

These are light composites. A kernel computes the whole decomposition in place, with its small constants as literals,
so that a formula takes no more bindings than it has inputs.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from anygpu.graph.dtypes import FLOAT32, INT32, Array, is_wide
from anygpu.graph.expr import Dim, Shape
from anygpu.graph.graph import ancestors
from anygpu.graph.node import Node, Primitive
from anygpu.graph.primitives.constants import Constant, constant, sizes
from anygpu.graph.primitives.elementwise import cast, clip, counter, elementwise, equal, iota, maximum, where
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.views import reshape

__all__ = ["AngleTerms", "CropPoints", "Inlined", "Points", "ResizePoints", "TransformPoints", "angle_terms", "inlined"]

# A coordinate with no neighbour in the picture.
_OUTSIDE = -2.0
# float32 cannot hold the angles that put pixels exactly halfway between two others, which are multiples of 15
# degrees. So one that is within rounding of those, up to this many either way, stands for the exact angle.
_ROUND_STEPS = 48
_MOST_LITERALS = 8


def angle_terms(radians: float) -> Array:
    """The cosine and the sine, each as four float32 that add up to it, from coarse to fine."""
    if not math.isfinite(radians):
        return np.full((2, 4), np.nan, FLOAT32)
    exact = np.array([[math.cos(radians)], [math.sin(radians)]])
    grids = 2.0 ** np.array([11, 35, 40])
    return np.asarray(np.diff(np.round(exact * grids) / grids, prepend=0, append=exact), FLOAT32)


@functools.cache
def round_angles() -> Array:
    """The terms of the multiples of 15 degrees."""
    steps = [Fraction(step, 12) for step in range(-_ROUND_STEPS, _ROUND_STEPS + 1)]
    return np.stack([angle_terms(math.pi * step.numerator / step.denominator) for step in steps])


class AngleTerms(Primitive):
    is_light = True

    def decompose(self, node: Node, angle: Node, table: Node) -> Node:
        step = clip(elementwise("round", angle * (12 / math.pi)), -_ROUND_STEPS, _ROUND_STEPS)
        is_round = elementwise("abs", angle - step * (math.pi / 12)) <= 2e-7 * elementwise("abs", angle)
        row = reshape(cast(where(is_round, step + _ROUND_STEPS, 0), INT32), ())
        values = where(constant([[True], [False]]), elementwise("cos", angle), elementwise("sin", angle))
        coarse, term = elementwise("round", values * 2048) / 2048, iota(4, INT32)
        computed = where(equal(term, 0), coarse, where(equal(term, 1), values - coarse, 0))
        return where(is_round, take(table, row, trusted=True), computed)


class Inlined(Primitive):
    """A `formula` on sizes and positions alone. Stored, each of its steps that is read twice would take a dispatch."""

    formula: Node

    is_light = is_pinnable = True

    def decompose(self, node: Node) -> Node:
        return self.formula


def inlined(x: Node) -> Node:
    """x, computed wherever it is read if that is cheap."""

    def is_cheap(node: Node) -> bool:
        if node.is_constant:
            return node.is_a(Constant) and node.size <= _MOST_LITERALS and not is_wide(node.dtype)
        return node.primitive.is_light and not node.primitive.is_checked and not is_wide(node.dtype)

    is_inlined = not x.is_constant and all(map(is_cheap, ancestors([x], stop=lambda node: node.is_constant)))
    return Node(Inlined(x), (), x.shape, x.dtype) if is_inlined else x


class Points(Primitive):
    """`extent` is the height and the width of the picture that they lie in."""

    extent: Shape

    is_light = True


class ResizePoints(Points):
    """Along each axis, so many `outputs` take the room of so many `inputs`."""

    inputs: Shape
    outputs: Shape
    shift: float

    def decompose(self, node: Node) -> Node:
        ratios, shift = _pair(*self.inputs) / _pair(*self.outputs), float(self.shift)
        return clip((_grid(*node.shape[1:3]) + shift) * ratios - shift, 0, _pair(*self.extent) - 1)


class CropPoints(Points):
    def decompose(self, node: Node, boxes: Node) -> Node:
        size = node.shape[1:3]
        corners = boxes[:, None, None]
        start, end = corners[..., :2], corners[..., 2:]
        last, steps = _pair(*self.extent) - 1, _pair(*size) - 1
        # A single output samples the middle, and the last of several lies exactly on the box's edge.
        place = where(equal(steps, 0), 0.5, _grid(*size))
        points = start * last + (end - start) * last * place / maximum(steps, 1)
        points = where(equal(place, steps), end * last, points)
        return where((points >= 0) & (points <= last), points, _OUTSIDE)


class TransformPoints(Points):
    fill_mode: str

    def decompose(self, node: Node, matrices: Node) -> Node:
        rows = matrices[:, None, None]
        y, x = _axes(*node.shape[1:3])
        # Going backwards in threes pairs each b with its a, in the order (y, x).
        by_x, by_y, shift = (rows[..., 3 + column :: -3] for column in range(3))
        divisor = rows[..., 6:7] * x + rows[..., 7:] * y + 1
        points = _folded((by_x * x + by_y * y + shift) / divisor, _pair(*self.extent), self.fill_mode)
        return where(equal(divisor, 0), _OUTSIDE, points)


def _folded(points: Node, size: Node, mode: str) -> Node:
    """Bring points from outside the picture into it."""
    if mode == "constant":
        return points
    if mode == "reflect":
        phase = elementwise("fmod", points, 2 * size)
        before = where(phase < -size, phase + 2 * size, -phase - 1)
        points = where(points < 0, before, where(phase >= size, 2 * size - phase - 1, phase))
    if mode == "wrap":
        # TensorFlow counts laps of size - 1, but moves by size for each.
        distance, lap = elementwise("abs", points), maximum(size - 1, 1)
        laps = elementwise("round", (distance - elementwise("fmod", distance, lap)) / lap)
        points = where(points < 0, points + size * (laps + 1), where(points > size - 1, points - size * laps, points))
    return clip(points, 0, size - 1)


def _pair(height: Dim, width: Dim) -> Node:
    return cast(sizes([[[[height, width]]]], INT32), FLOAT32)


def _axes(height: Dim, width: Dim) -> tuple[Node, Node]:
    y, x = (counter(size, FLOAT32) for size in (height, width))
    return reshape(y, (1, height, 1, 1)), reshape(x, (1, 1, width, 1))


def _grid(height: Dim, width: Dim) -> Node:
    """The (y, x) of each pixel."""
    return where(constant([True, False]), *_axes(height, width))
