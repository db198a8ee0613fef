"""Windows that move over channels-last pictures, and pooling."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygpu import limits
from anygpu.errors import InputError
from anygpu.graph import expr
from anygpu.graph.budget import require_size
from anygpu.graph.dtypes import INT32, lowest
from anygpu.graph.expr import Dim, Shape, ceil_div, example, product
from anygpu.graph.node import Accepts, Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, clipped, covers, whole
from anygpu.graph.primitives.elementwise import floating, floor_divide, in_float32, iota, maximum, minimum
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.joins import pad
from anygpu.graph.primitives.views import reshape, slice_axis

__all__ = ["Pool", "Window", "Windowed", "average_pool", "pool"]

Pads = Sequence[tuple[Dim, Dim]]


@dataclass(frozen=True)
class Window:
    """How a filter moves over a picture. Each field has one entry a spatial axis."""

    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    def __post_init__(self) -> None:
        fields = (self.taps, self.strides, self.dilations)
        if any(len(values) != len(self.taps) or min(values, default=0) < 1 for values in fields):
            raise InputError(
                f"filter size {tuple(self.taps)}, strides {tuple(self.strides)} and dilations "
                f"{tuple(self.dilations)} must be positive, with one entry for each spatial axis."
            )

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations)]

    def same_pads(self, sizes: Sequence[Dim], extra_first: bool = False) -> list[tuple[Dim, Dim]]:
        """Padding that gives ceil(size / stride) positions. An odd cell goes last, unless `extra_first`."""
        pads = []
        for size, span, stride in zip(sizes, self.spans, self.strides):
            total = expr.maximum((ceil_div(size, stride) - 1) * stride + span - size, 0)
            half = total // 2
            pads.append((total - half, half) if extra_first else (half, total - half))
        return pads

    def positions(self, sizes: Sequence[Dim], pads: Pads, round_up: bool = False) -> Shape:
        """How many places the filter takes. `round_up` keeps a last one that overhangs, if it starts inside."""
        if not len(sizes) == len(pads) == len(self.taps):
            raise InputError(f"a filter of size {tuple(self.taps)} does not suit a picture of size {tuple(sizes)}.")
        counts = []
        for size, (before, after), span, stride in zip(sizes, pads, self.spans, self.strides):
            limits.require_axes([max(example(size + before + after), span, stride)], "a padded picture or its stride")
            room = size + before + after - span
            count = (ceil_div(room, stride) if round_up else room // stride) + 1
            if round_up and (count - 1) * stride >= size + before:
                count -= 1
            if count < 1:
                raise InputError(f"a filter spanning {span} is larger than the padded size {size + before + after}.")
            counts.append(count)
        return tuple(counts)


class Windowed(Primitive):
    """Each field has one entry a spatial axis. `before` is the padding; the result's shape tells what comes after."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape

    numpy_cost = 4

    def position(self, pixel: Sequence[Dim], tap: Sequence[Dim]) -> list[Dim]:
        """The pixel under a tap of the window at `pixel`. It may lie in the padding."""
        geometry = zip(pixel, tap, self.strides, self.dilations, self.before)
        return [at * stride + offset * dilation - before for at, offset, stride, dilation, before in geometry]

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.VIEWS

    def _halo(self, node: Node, box: Box, taps: Sequence[Dim]) -> tuple[list[range], Shape, list[Dim]]:
        """The pixels that a box reads, the padding before them, and the sizes that those depend on."""
        x = node.inputs[0]
        need, befores, fixed = list(whole(x)[1:-1]), list(self.before), []
        for axis, (span, stride, dilation) in enumerate(zip(box[1:-1], self.strides, self.dilations)):
            if not covers(span, node.shape[axis + 1]):
                size, before, reach = x.shape[axis + 1], example(befores[axis]), (example(taps[axis]) - 1) * dilation
                fixed += [size, befores[axis]]
                need[axis], befores[axis] = self._reads(span, size, stride, before, reach)
        return need, tuple(befores), fixed

    def _reads(self, span: range, size: Dim, stride: int, before: int, reach: int) -> tuple[range, int]:
        """Along one axis, the pixels that a span of the result reads, and the padding before them."""
        need = clipped(span[0] * stride - before, span[-1] * stride - before + reach + 1, size)
        return need, before - span[0] * stride + need.start


class Pool(Windowed):
    kind: str
    taps: tuple[int, ...]

    stores_once = True

    @property
    def may_overflow(self) -> bool:
        return self.kind == "sum"

    @in_float32
    def decompose(self, node: Node, x: Node) -> Node:
        is_max, geometry = self.kind == "max", zip(self.taps, self.strides, self.dilations, self.before)
        for axis, (taps, stride, dilation, before) in enumerate(geometry, 1):
            reach = (node.shape[axis] - 1) * stride + 1
            widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
            widths[axis] = (before, reach + (taps - 1) * dilation - before - x.shape[axis])
            x = pad(x, widths, fill=lowest(x.dtype) if is_max else 0)
            parts = [slice_axis(x, axis, tap * dilation, tap * dilation + reach, stride) for tap in range(taps)]
            x = functools.reduce(maximum if is_max else Node.__add__, parts)
        return x

    def shard(self, node: Node, box: Box) -> Slicing:
        pixels, before, fixed = self._halo(node, box, self.taps)
        return alike(node, box, [(box[0], *pixels, box[-1])], fixed, primitive=replace(self, before=before))

    def flops(self, node: Node) -> Dim:
        return node.size * product(self.taps)


def pool(kind: str, x: Node, window: Window, pads: Pads, round_up: bool = False) -> Node:
    """The `max` or `sum` of each window of a channels-last picture. Padding takes no part."""
    sizes = window.positions(x.shape[1:-1], pads, round_up)
    if any(taps > max(limits.WINDOW, example(n)) for taps, n in zip(window.taps, x.shape[1:])):
        limits.refuse(f"a window of size {tuple(window.taps)} is larger than its picture", limits.WINDOW, "WINDOW")
    reach = [(size - 1) * stride + span for size, stride, span in zip(sizes, window.strides, window.spans)]
    require_size((x.shape[0], *reach, x.shape[-1]), "the padded picture")
    require_size((x.shape[0], *sizes, *window.taps, x.shape[-1]), "the stack of windows")
    before = tuple(before for before, _ in pads)
    primitive = Pool(tuple(window.strides), tuple(window.dilations), before, kind, tuple(window.taps))
    return emit(primitive, (x,), (x.shape[0], *sizes, x.shape[-1]), x.dtype)


def average_pool(x: Node, window: Window, pads: Pads, round_up: bool = False, count_pads: bool = False) -> Node:
    """Divides by the cells inside the picture, and with `count_pads` by those in the padding too."""
    total = pool("sum", floating("average pooling", x), window, pads, round_up)
    divisor: Node | Dim = 1
    for axis, (taps, stride, dilation, (before, after)) in enumerate(
        zip(window.taps, window.strides, window.dilations, pads), 1
    ):
        first, end = (-before, x.shape[axis] + after) if count_pads else (0, x.shape[axis])
        if -before >= first and (total.shape[axis] - 1) * stride - before + (taps - 1) * dilation < end:
            divisor = divisor * taps
            continue
        start = iota(total.shape[axis], INT32) * stride - before
        count = minimum(-floor_divide(start - end, dilation), taps) - maximum(-floor_divide(start - first, dilation), 0)
        divisor = reshape(count, (-1,) + (1,) * (x.ndim - axis - 1)) * divisor
    return total / divisor if product(total.shape) != 0 else total
