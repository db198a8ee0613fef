"""Reductions, running sums and sorting."""

import functools
from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32_MAX
from anygpu.formats.tflite.operators.operands import integer, integers
from anygpu.formats.tflite.registry import operator
from anygpu.operations import Tensor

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
    def reduction(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        return ops.reduce(kind, x, integers(axes) if x.ndim else [], keep_dims)


def _register_segments(kind: str) -> None:
    @operator(f"UNSORTED_SEGMENT_{kind.upper()}")
    def unsorted_segments(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        y = ops.segment_reduce(kind, x, ids, ops.sizes_of(count)[0])
        if x.dtype.kind != "f" or kind in ("sum", "prod"):
            return y
        # An empty segment holds the furthest finite number.
        return ops.maximum(y, -FLOAT32_MAX) if kind == "max" else ops.minimum(y, FLOAT32_MAX)


for _name, _kind in _REDUCTIONS.items():
    _register_reduction(_name, _kind)
for _kind in ("sum", "prod", "max", "min"):
    _register_segments(_kind)


@operator("SEGMENT_SUM")
def segment_sum(x: Tensor, ids: Tensor) -> Tensor:
    return ops.segment_reduce("sum", x, ids, ops.sizes_of(ids[-1] + 1)[0] if ids.size != 0 else 0)


@operator("ARG_MAX")
def arg_max(x: Tensor, axis: Tensor) -> Tensor:
    return ops.arg_reduce("max", x, integer(axis))


@operator("ARG_MIN")
def arg_min(x: Tensor, axis: Tensor) -> Tensor:
    return ops.arg_reduce("min", x, integer(axis))


@operator("TOPK_V2")
def topk(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    (count,) = ops.sizes_of(ops.reshape(k, ()))
    return ops.topk(x, count)


@operator("CUMSUM")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    along = ops.normal_axis(integer(axis), x.ndim)
    x = ops.flip(x, along) if reverse else x
    if exclusive:
        x = ops.pad(x, [(1, -1) if other == along else (0, 0) for other in range(x.ndim)])
    sums = ops.scan("sum", x, along)
    return ops.flip(sums, along) if reverse else sums


_COMBINE = {"ADD": "add", "MUL": "multiply", "MINIMUM": "minimum", "MAXIMUM": "maximum", "ALL": "and", "ANY": "or"}


@operator("REDUCE_WINDOW", raw=True)
def reduce_window(
    x: Tensor,
    initial: Tensor,
    taps: Tensor,
    strides: Tensor,
    dilations: Tensor,
    *,
    reduce_function: Literal["ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY"],
) -> Tensor:
    combine = functools.partial(ops.elementwise, _COMBINE[reduce_function])
    window = ops.Window(integers(taps), integers(strides), integers(dilations))
    for axis, count in enumerate(window.positions(x.shape, [(0, 0)] * x.ndim)):
        stride, starts = window.strides[axis], range(0, window.spans[axis], window.dilations[axis])
        parts = [ops.slice_axis(x, axis, start, start + (count - 1) * stride + 1, stride) for start in starts]
        x = functools.reduce(combine, parts)
    return combine(ops.reshape(initial, ()), x)
