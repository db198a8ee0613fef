"""Convolution and its transpose. Pictures are channels-last, and filters are (*taps, inputs, outputs)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu import limits
from anygpu.errors import InputError
from anygpu.graph.dtypes import BOOL, Array
from anygpu.graph.expr import Dim, Shape, example, product, same_shape
from anygpu.graph.node import Accepts, Box, Node, Slicing
from anygpu.graph.primitives.boxes import alike, clipped, whole
from anygpu.graph.primitives.elementwise import promote
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.products import Linear, matmul
from anygpu.graph.primitives.quantised import Unpack
from anygpu.graph.primitives.views import Transpose, full, moveaxis, reshape
from anygpu.graph.primitives.windows import Pads, Window, Windowed
from anygpu.graph.reference import computable

__all__ = ["Conv", "ConvTranspose", "Convolution", "conv", "conv_transpose", "groups_of"]


class Convolution(Windowed, Linear):
    groups: int

    def shard(self, node: Node, box: Box) -> Slicing:
        filters = whole(node.inputs[1])
        pixels, before, fixed = self._halo(node, box, node.inputs[1].shape)
        inputs, outputs = len(filters[-2]), len(filters[-1]) // self.groups
        first, end = box[-1][0] // outputs, box[-1][-1] // outputs + 1
        channels = box[-1] if end == first + 1 else range(first * outputs, end * outputs)
        needs = [(box[0], *pixels, range(first * inputs, end * inputs)), (*filters[:-1], channels)]
        result = alike(
            node, (*box[:-1], channels), needs, fixed, primitive=replace(self, before=before, groups=end - first)
        )
        return result._replace(seams=[(node.ndim - 1, (first + end) // 2 * outputs)])

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        return super().in_partial_results(node, room) if self.groups == 1 else None

    def _windows(
        self, taps: tuple[int, ...], dense: tuple[int, ...], strided: tuple[int, ...]
    ) -> list[tuple[tuple[int, ...], Any, Any]]:
        """For each filter tap, the parts of two pictures that it joins: dense * stride + tap - before = strided."""
        windows = []
        for tap in np.ndindex(taps):
            near, far = [slice(None)], [slice(None)]
            for axis, (count, size) in enumerate(zip(dense, strided)):
                stride = self.strides[axis]
                shift = tap[axis] * self.dilations[axis] - int(self.before[axis])
                first, end = max(0, -(shift // stride)), min(count, -((shift - size) // stride))
                near.append(slice(first, end))
                far.append(slice(first * stride + shift, (end - 1) * stride + shift + 1, stride))
            if all(span.start < span.stop for span in near[1:]):
                windows.append((tap, tuple(near), tuple(far)))
        return windows


def _mixed(x: Array, w: Array, groups: int) -> Array:
    """One tap: x is (..., groups * inputs) and w is (inputs, groups * outputs)."""
    inputs, outputs = w.shape[0], w.shape[1] // groups
    if inputs == outputs == 1:
        return np.asarray(x * w[0])
    result = x.reshape(-1, groups, inputs).swapaxes(0, 1) @ w.reshape(inputs, groups, outputs).swapaxes(0, 1)
    return np.asarray(result.swapaxes(0, 1).reshape(*x.shape[:-1], -1))


class Conv(Convolution):
    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array, w: Array) -> Array:
        x, w = computable(x), computable(w)
        result = np.zeros(shape, x.dtype)
        for tap, dense, strided in self._windows(w.shape[:-2], shape[1:-1], x.shape[1:-1]):
            result[dense] += _mixed(x[strided], w[tap], self.groups)
        return result

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.CHEAP if math.prod(node.inputs[1].shape[:-2]) == 1 and place == 0 else Accepts.VIEWS

    def flops(self, node: Node) -> Dim:
        return 2 * node.size * product(node.inputs[1].shape[:-1])


def conv(x: Node, w: Node, strides: Sequence[int], pads: Pads, dilations: Sequence[int], groups: int = 1) -> Node:
    """w is (*taps, channels / groups, outputs), with each group's outputs side by side."""
    window = _window("conv", x, w, strides, dilations, groups)
    return _convolution(Conv, x, w, window, pads, groups, window.positions(x.shape[1:-1], pads))


class ConvTranspose(Convolution):
    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array, w: Array) -> Array:
        x, w = computable(x), computable(w)
        result = np.zeros(shape, x.dtype)
        for tap, dense, strided in self._windows(w.shape[:-2], x.shape[1:-1], shape[1:-1]):
            result[strided] += _mixed(x[dense], w[tap], self.groups)
        return result

    def as_matmul(self, node: Node) -> Node | None:
        """Where the filter is as large as the stride, one product gives all phases, and its rows share each weight."""
        (x, w), strides = node.inputs, self.strides
        if node.ndim != 4 or self.groups != 1 or w.is_a(Unpack) or not same_shape(w.shape[:2], strides):
            return None
        batch, height, width, depth = x.shape
        tiles = same_shape(node.shape[1:3], (height * strides[0], width * strides[1]))
        if not tiles or set(self.dilations) != {1} or not same_shape(self.before, (0, 0)):
            return None
        turned = moveaxis(w, 2, 0)
        if w.shape[-1] % 4 == 0:
            # Left as a view, so that an export's backends share the stored filter. Its vectors stay whole.
            turned = Node(Transpose((2, 0, 1, 3)), [w], turned.shape, w.dtype)
        columns = reshape(turned, (depth, w.size // depth))
        shares = matmul(reshape(x, (batch * height * width, depth)), columns)
        return reshape(moveaxis(reshape(shares, (batch, height, width, *strides, -1)), 3, 2), node.shape)

    def flops(self, node: Node) -> Dim:
        return 2 * product(node.inputs[0].shape[:-1]) * node.inputs[1].size

    def _reads(self, span: range, size: Dim, stride: int, before: int, reach: int) -> tuple[range, int]:
        need = clipped(-((reach - before - span[0]) // stride), (span[-1] + before) // stride + 1, size)
        return need, before + span[0] - need.start * stride


def conv_transpose(
    x: Node, w: Node, strides: Sequence[int], crops: Pads, dilations: Sequence[int], groups: int = 1
) -> Node:
    """Each pixel adds the filter, laid out as for `conv`, to the result. A negative crop adds empty cells."""
    window = _window("conv_transpose", x, w, strides, dilations, groups)
    if math.prod(strides) > limits.WINDOW:
        limits.refuse(f"strides {tuple(strides)} spread each pixel over too many cells", limits.WINDOW, "WINDOW")
    spans = zip(x.shape[1:-1], strides, window.spans, crops)
    sizes = tuple((size - 1) * stride + span - before - after for size, stride, span, (before, after) in spans)
    if len(crops) != len(strides) or any(size < 1 for size in sizes):
        raise InputError(f"conv_transpose: padding {tuple(crops)} leaves nothing of shape {x.shape}.")
    reach = [example((size - 1) * stride + span) for size, stride, span in zip(x.shape[1:-1], strides, window.spans)]
    limits.require_axes([max(reach)], "the picture before it is cropped")
    return _convolution(ConvTranspose, x, w, window, crops, groups, sizes)


def groups_of(x: Node, w: Node) -> int:
    """TensorFlow leaves it to the shapes to say how many groups a convolution has."""
    if x.ndim < 3 or w.ndim < 3 or w.size == 0:
        raise InputError(f"conv: a filter of shape {w.shape} does not suit data of shape {x.shape}.")
    return max(int(x.shape[-1]) // int(w.shape[-2]), 1)


def _window(name: str, x: Node, w: Node, strides: Sequence[int], dilations: Sequence[int], groups: int) -> Window:
    if x.ndim < 3 or w.ndim != x.ndim:
        raise InputError(f"{name}: the data has rank {x.ndim} and the filter {w.ndim}; both need one rank above 2.")
    if groups < 1 or x.shape[-1] != w.shape[-2] * groups or w.shape[-1] % groups != 0:
        raise InputError(
            f"{name}: the data has {x.shape[-1]} channels, but the filter takes {w.shape[-2] * groups} "
            f"and gives {w.shape[-1]}, in {groups} group(s)."
        )
    return Window([int(size) for size in w.shape[:-2]], strides, dilations)


def _convolution(
    kind: type[Convolution], x: Node, w: Node, window: Window, pads: Pads, groups: int, sizes: Shape
) -> Node:
    x, w = promote(x, w)
    if x.dtype == BOOL:
        raise InputError(f"{kind.name} is not defined for bool.")
    inputs, outputs = int(w.shape[-2]), int(w.shape[-1])
    shape = (x.shape[0], *sizes, outputs)
    if x.size == 0:
        return full(shape, 0, x.dtype)
    # A line is a picture of height 1.
    line = (1,) if x.ndim == 3 else ()
    x = reshape(x, (x.shape[0], *line, *x.shape[1:-1], inputs * groups))
    before = (0,) * len(line) + tuple(before for before, _ in pads)
    primitive = kind((*line, *window.strides), (*line, *window.dilations), before, groups)
    filters = reshape(w, (*line, *window.taps, inputs, outputs))
    result = emit(primitive, (x, filters), (x.shape[0], *line, *sizes, outputs), x.dtype)
    return reshape(result, shape)
