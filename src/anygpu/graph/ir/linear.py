"""Matrix products and convolutions. Pictures are channels-last, and filters are (*taps, inputs, outputs)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu import limits
from anygpu.errors import InputError
from anygpu.graph.dtypes import BOOL
from anygpu.graph.expr import Dim, Shape, ceil_div, example, maximum
from anygpu.graph.ir.core import emit
from anygpu.graph.ir.maths import promote
from anygpu.graph.ir.views import aligned, broadcast_shapes, expand_dims, full, reshape, squeeze
from anygpu.graph.node import Node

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
            total = maximum((ceil_div(size, stride) - 1) * stride + span - size, 0)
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


def matmul(a: Node, b: Node) -> Node:
    """NumPy's matmul."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)] or a.dtype == BOOL:
        raise InputError(f"matmul: {a.dtype} tensors of shapes {a.shape} and {b.shape} cannot be multiplied.")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, -1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2], b.shape[-1]
    depth = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-2]
    if depth == 0:
        return full((*batch, rows, columns), 0, a.dtype)
    operands = (aligned(a, (*batch, rows, depth)), aligned(b, (*batch, depth, columns)))
    return emit("matmul", operands, (*batch, rows, columns), a.dtype)


def conv(x: Node, w: Node, strides: Sequence[int], pads: Pads, dilations: Sequence[int], groups: int = 1) -> Node:
    """w is (*taps, channels / groups, outputs), with each group's outputs side by side."""
    window = _window("conv", x, w, strides, dilations, groups)
    return _convolution("conv", x, w, window, pads, groups, window.positions(x.shape[1:-1], pads))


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
    return _convolution("conv_transpose", x, w, window, crops, groups, sizes)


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


def _convolution(op: str, x: Node, w: Node, window: Window, pads: Pads, groups: int, sizes: Shape) -> Node:
    x, w = promote(x, w)
    if x.dtype == BOOL:
        raise InputError(f"{op} is not defined for bool.")
    inputs, outputs = int(w.shape[-2]), int(w.shape[-1])
    shape = (x.shape[0], *sizes, outputs)
    if x.size == 0:
        return full(shape, 0, x.dtype)
    # A line is a picture of height 1.
    line = (1,) if x.ndim == 3 else ()
    x = reshape(x, (x.shape[0], *line, *x.shape[1:-1], inputs * groups))
    result = emit(
        op,
        (x, reshape(w, (*line, *window.taps, inputs, outputs))),
        (x.shape[0], *line, *sizes, outputs),
        x.dtype,
        strides=(*line, *window.strides),
        dilations=(*line, *window.dilations),
        before=(0,) * len(line) + tuple(before for before, _ in pads),
        groups=groups,
    )
    return reshape(result, shape)
