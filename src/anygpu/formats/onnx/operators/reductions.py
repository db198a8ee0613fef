"""Reductions and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32
from anygpu.expr import Dim
from anygpu.formats.onnx.operators.operands import integers, one_size, widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor

Reducer: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]


def reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Register a Reduce operator, given a function that keeps the axes which it reduces."""

    def register(reducer: Reducer) -> Reducer:
        @operator(name)
        def reduce(
            x: Tensor, axes: Tensor | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
        ) -> Tensor:
            chosen = integers(axes) or range(0 if noop_with_empty_axes else x.ndim)
            result = ops.cast(reducer(x, chosen), x.dtype)
            return result if keepdims else ops.squeeze(result, chosen)

        return reducer

    return register


def _plain(kind: str) -> Reducer:
    return lambda x, axes: ops.reduce(kind, x, axes, keepdims=True)


reduce_sum = reduction("ReduceSum")(_plain("sum"))
reduce_mean = reduction("ReduceMean")(_plain("mean"))
reduce_prod = reduction("ReduceProd")(_plain("prod"))
reduce_max = reduction("ReduceMax")(_plain("max"))
reduce_min = reduction("ReduceMin")(_plain("min"))


@reduction("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_sum(widened(x) ** 2, axes)


@reduction("ReduceL1")
def reduce_l1(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_sum(ops.elementwise("abs", x), axes)


@reduction("ReduceL2")
def reduce_l2(x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.elementwise("sqrt", reduce_sum_square(x, axes))


@reduction("ReduceLogSum")
def reduce_log_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.elementwise("log", reduce_sum(widened(x), axes))


@reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = widened(x) if x.dtype.kind == "f" else ops.cast(x, FLOAT32)
    largest = reduce_max(x, axes)
    shift = ops.where(ops.elementwise("isinf", largest), 0, largest)
    return reduce_log_sum(ops.elementwise("exp", x - shift), axes) + shift


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return _arg_reduce("max", x, axis, keepdims, select_last_index)


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return _arg_reduce("min", x, axis, keepdims, select_last_index)


def _arg_reduce(kind: str, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    if not last:
        return ops.arg_reduce(kind, x, axis, keepdims)
    from_end = ops.arg_reduce(kind, ops.flip(x, axis), axis, keepdims)
    return ops.sizes(x.shape[axis] - 1) - from_end


@operator("CumSum")
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _cumulative("sum", x, int(one_size(axis, "axis")), exclusive, reverse)


@operator("CumProd")
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _cumulative("prod", x, int(one_size(axis, "axis")), exclusive, reverse)


def _cumulative(kind: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    if reverse:
        return ops.flip(_cumulative(kind, ops.flip(x, axis), axis, exclusive, False), axis)
    if exclusive:
        widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
        widths[ops.normal_axis(axis, x.ndim)] = (1, 0)
        x = ops.slice_axis(ops.pad(x, widths, fill=0 if kind == "sum" else 1), axis, 0, -1)
    return ops.scan(kind, x, axis)


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """Each round doubles how far back a total reaches. No one shift would suit both early and late prefixes."""
    totals, reach = ops.moveaxis(widened(x), axis, -1), 1
    while reach < totals.shape[-1]:
        earlier = ops.pad(totals, [(0, 0)] * (x.ndim - 1) + [(reach, -reach)], fill=-math.inf)
        larger, gap = ops.maximum(totals, earlier), ops.elementwise("abs", totals - earlier)
        both = larger + ops.elementwise("log1p", ops.elementwise("exp", -gap))
        totals, reach = ops.stored(ops.where(ops.elementwise("isinf", larger), larger, both)), 2 * reach
    return ops.cast(ops.moveaxis(totals, -1, axis), x.dtype)
