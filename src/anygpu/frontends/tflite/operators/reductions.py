"""Reductions, running sums and sorting."""

import functools
from typing import Literal

from anygpu.frontends.common import integer, integers
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32_MAX

_REDUCTIONS = {
    "MEAN": "mean",
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


def _register_reduction(name: str, kind: str) -> None:
    @operator(name)
    def reduction(x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
        return ir.reduce(kind, x, integers(axes) if x.ndim else [], keep_dims)


def _register_segments(kind: str) -> None:
    @operator(f"UNSORTED_SEGMENT_{kind.upper()}")
    def unsorted_segments(x: Node, ids: Node, count: Node) -> Node:
        y = ir.segment_reduce(kind, x, ids, ir.sizes_of(count)[0])
        if x.dtype.kind != "f" or kind in ("sum", "prod"):
            return y
        # An empty segment holds the furthest finite number.
        return ir.maximum(y, -FLOAT32_MAX) if kind == "max" else ir.minimum(y, FLOAT32_MAX)


for _name, _kind in _REDUCTIONS.items():
    _register_reduction(_name, _kind)
for _kind in ("sum", "prod", "max", "min"):
    _register_segments(_kind)


@operator("SEGMENT_SUM")
def segment_sum(x: Node, ids: Node) -> Node:
    return ir.segment_reduce("sum", x, ids, ir.sizes_of(ids[-1] + 1)[0] if ids.size != 0 else 0)


@operator("ARG_MAX")
def arg_max(x: Node, axis: Node) -> Node:
    return ir.arg_reduce("max", x, integer(axis))


@operator("ARG_MIN")
def arg_min(x: Node, axis: Node) -> Node:
    return ir.arg_reduce("min", x, integer(axis))


@operator("TOPK_V2")
def topk(x: Node, k: Node) -> tuple[Node, Node]:
    (count,) = ir.sizes_of(ir.reshape(k, ()))
    return ir.topk(x, count)


@operator("CUMSUM")
def cumsum(x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    along = ir.normal_axis(integer(axis), x.ndim)
    x = ir.flip(x, along) if reverse else x
    if exclusive:
        x = ir.pad(x, [(1, -1) if other == along else (0, 0) for other in range(x.ndim)])
    sums = ir.scan("sum", x, along)
    return ir.flip(sums, along) if reverse else sums


_COMBINE = {"ADD": "add", "MUL": "multiply", "MINIMUM": "minimum", "MAXIMUM": "maximum", "ALL": "and", "ANY": "or"}


@operator("REDUCE_WINDOW", raw=True)
def reduce_window(
    x: Node,
    initial: Node,
    taps: Node,
    strides: Node,
    dilations: Node,
    *,
    reduce_function: Literal["ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY"],
) -> Node:
    combine = functools.partial(ir.elementwise, _COMBINE[reduce_function])
    window = ir.Window(integers(taps), integers(strides), integers(dilations))
    for axis, count in enumerate(window.positions(x.shape, [(0, 0)] * x.ndim)):
        stride, starts = window.strides[axis], range(0, window.spans[axis], window.dilations[axis])
        parts = [ir.slice_axis(x, axis, start, start + (count - 1) * stride + 1, stride) for start in starts]
        x = functools.reduce(combine, parts)
    return combine(ir.reshape(initial, ()), x)
