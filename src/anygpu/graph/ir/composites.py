"""Operations that have kernels of their own, and carry their meaning as a decomposition."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu import limits
from anygpu.errors import InputError
from anygpu.graph.dtypes import BOOL, FLOAT16, FLOAT32, INT32, lowest
from anygpu.graph.expr import Dim, example, product
from anygpu.graph.ir.budget import require_size
from anygpu.graph.ir.core import emit, normal_axes
from anygpu.graph.ir.linear import Pads, Window, matmul
from anygpu.graph.ir.maths import Axes, cast, elementwise, floor_divide, maximum, minimum, promote, reduce, where
from anygpu.graph.ir.views import aligned, broadcast_shapes, iota, moveaxis, pad, reshape, slice_axis
from anygpu.graph.node import DECOMPOSITIONS, Node


def decomposes(op: str) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Register a composite's meaning. Like the kernels, it computes on float16 in float32."""

    def register(function: Callable[..., Node]) -> Callable[..., Node]:
        def widened(node: Node, *inputs: Node) -> Node:
            return cast(function(node, *(cast(x, FLOAT32) if x.dtype == FLOAT16 else x for x in inputs)), node.dtype)

        DECOMPOSITIONS[op] = widened
        return function

    return register


def _floating(name: str, x: Node) -> Node:
    if x.dtype.kind != "f":
        raise InputError(f"{name} needs floating-point values, not {x.dtype}.")
    return x


def softmax(x: Node, axes: Axes = -1, log: bool = False) -> Node:
    return emit("softmax", (_floating("softmax", x),), x.shape, x.dtype, axes=normal_axes(axes, x.ndim), log=log)


@decomposes("softmax")
def _softmax(node: Node, x: Node) -> Node:
    shifted = x - reduce("max", x, node.attrs["axes"], True)
    powers = elementwise("exp", shifted)
    if not node.attrs["log"]:
        return powers / reduce("sum", powers, node.attrs["axes"], True)
    # The 1 of the largest element would swallow small terms, so it is kept apart.
    ones = elementwise("floor", powers)
    small, ties = (reduce("sum", terms, node.attrs["axes"], True) for terms in (powers - ones, ones))
    return shifted - elementwise("log1p", small + (ties - 1))


def normalize(x: Node, axes: Axes, epsilon: float, centred: bool = True) -> Node:
    """Layer, instance and group norm without their scale and bias; RMS norm when not `centred`."""
    attrs = {"axes": normal_axes(axes, x.ndim), "epsilon": float(epsilon), "centred": centred}
    return emit("normalize", (_floating("a norm", x),), x.shape, x.dtype, **attrs)


@decomposes("normalize")
def _normalize(node: Node, x: Node) -> Node:
    if node.attrs["centred"]:
        x = x - reduce("mean", x, node.attrs["axes"], True)
    spread = reduce("mean", x * x, node.attrs["axes"], True) + node.attrs["epsilon"]
    return x / elementwise("sqrt", spread) if node.attrs.get("is_exact") else x * elementwise("rsqrt", spread)


class Mask(NamedTuple):
    """A change to attention's scores: floats are added; booleans keep a score where true, and else give `fill`."""

    values: Node
    fill: float = -np.inf


def attention(
    query: Node,
    key: Node,
    value: Node,
    scale: float,
    masks: Sequence[Mask] = (),
    zero_empty: bool = False,
    cap: float = 0.0,
    zero_nan: bool = False,
) -> Node:
    """softmax(query @ key^T * scale, masked in order) @ value, on (..., positions, features).

    A row with every score at minus infinity gives NaN, or zeros with `zero_empty`. With `zero_nan`, so does any
    row whose weights are NaN. A `cap` bounds the scores before they are masked, as cap * tanh(scores / cap).
    """
    query, key, value = promote(_floating("attention", query), key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2 or (key.shape[-1], key.shape[-2]) != (
        query.shape[-1],
        value.shape[-2],
    ):
        raise InputError(f"attention: shapes {query.shape}, {key.shape} and {value.shape} do not fit together.")
    rows, columns, depth, width = query.shape[-2], key.shape[-2], int(query.shape[-1]), int(value.shape[-1])
    if columns == 0 or depth == 0:
        return matmul(softmax(matmul(query, moveaxis(key, -1, -2))), value)
    batch = broadcast_shapes(*(x.shape[:-2] for x in (query, key, value, *(mask.values for mask in masks))))
    scores = (*batch, rows, columns)
    if any(broadcast_shapes(mask.values.shape, scores) != scores for mask in masks):
        raise InputError(f"attention: a mask does not broadcast to the scores' shape {scores}.")
    inputs = [
        aligned(query, (*batch, rows, depth)),
        aligned(key, (*batch, columns, depth)),
        aligned(value, (*batch, columns, width)),
        *(aligned(mask.values, scores) for mask in masks),
    ]
    attrs = {"scale": float(scale), "fills": tuple(float(mask.fill) for mask in masks), "cap": float(cap)}
    attrs |= {"zero_empty": zero_empty or zero_nan, "zero_nan": zero_nan}
    return emit("attention", inputs, (*batch, rows, width), query.dtype, **attrs)


@decomposes("attention")
def _attention(node: Node, query: Node, key: Node, value: Node, *masks: Node) -> Node:
    scores = matmul(query, moveaxis(key, -1, -2)) * node.attrs["scale"]
    if cap := node.attrs["cap"]:
        scores = cap * elementwise("tanh", scores / cap)
    for mask, fill in zip(masks, node.attrs["fills"]):
        scores = where(mask, scores, fill) if mask.dtype == BOOL else scores + mask
    weights = softmax(scores)
    if node.attrs["zero_nan"]:
        weights = where(elementwise("isnan", weights), 0, weights)
    elif node.attrs["zero_empty"]:
        weights = where(elementwise("equal", reduce("max", scores, -1, True), -np.inf), 0, weights)
    return matmul(weights, value)


def pool(kind: str, x: Node, window: Window, pads: Pads, round_up: bool = False) -> Node:
    """The `max` or `sum` of each window of a channels-last picture. Padding takes no part."""
    sizes = window.positions(x.shape[1:-1], pads, round_up)
    if any(taps > max(limits.WINDOW, example(n)) for taps, n in zip(window.taps, x.shape[1:])):
        limits.refuse(f"a window of size {tuple(window.taps)} is larger than its picture", limits.WINDOW, "WINDOW")
    reach = [(size - 1) * stride + span for size, stride, span in zip(sizes, window.strides, window.spans)]
    require_size((x.shape[0], *reach, x.shape[-1]), "the padded picture")
    require_size((x.shape[0], *sizes, *window.taps, x.shape[-1]), "the stack of windows")
    attrs = {"taps": tuple(window.taps), "strides": tuple(window.strides), "dilations": tuple(window.dilations)}
    before = tuple(before for before, _ in pads)
    return emit("pool", (x,), (x.shape[0], *sizes, x.shape[-1]), x.dtype, kind=kind, before=before, **attrs)


@decomposes("pool")
def _pool(node: Node, x: Node) -> Node:
    is_max = node.attrs["kind"] == "max"
    for axis, (taps, stride, dilation, before) in enumerate(
        zip(*(node.attrs[name] for name in ("taps", "strides", "dilations", "before"))), 1
    ):
        reach = (node.shape[axis] - 1) * stride + 1
        widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
        widths[axis] = (before, reach + (taps - 1) * dilation - before - x.shape[axis])
        x = pad(x, widths, fill=lowest(x.dtype) if is_max else 0)
        parts = [slice_axis(x, axis, tap * dilation, tap * dilation + reach, stride) for tap in range(taps)]
        x = functools.reduce(maximum if is_max else Node.__add__, parts)
    return x


def average_pool(x: Node, window: Window, pads: Pads, round_up: bool = False, count_pads: bool = False) -> Node:
    """Divides by the cells inside the picture, and with `count_pads` by those in the padding too."""
    total = pool("sum", _floating("average pooling", x), window, pads, round_up)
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
