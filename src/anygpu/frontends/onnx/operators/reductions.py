"""Reductions and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from anygpu.frontends.common import integers
from anygpu.frontends.onnx.operators.operands import one_size, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import Dim

Reducer: TypeAlias = Callable[[Node, Sequence[int]], Node]


def reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Register a Reduce operator, given a function that keeps the axes which it reduces."""

    def register(reducer: Reducer) -> Reducer:
        @operator(name)
        def reduce(
            x: Node, axes: Node | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
        ) -> Node:
            chosen = integers(axes) or range(0 if noop_with_empty_axes else x.ndim)
            result = ir.cast(reducer(x, chosen), x.dtype)
            return result if keepdims else ir.squeeze(result, chosen)

        return reducer

    return register


def _plain(kind: str) -> Reducer:
    return lambda x, axes: ir.reduce(kind, x, axes, keepdims=True)


reduce_sum = reduction("ReduceSum")(_plain("sum"))
reduce_mean = reduction("ReduceMean")(_plain("mean"))
reduce_prod = reduction("ReduceProd")(_plain("prod"))
reduce_max = reduction("ReduceMax")(_plain("max"))
reduce_min = reduction("ReduceMin")(_plain("min"))


@reduction("ReduceSumSquare")
def reduce_sum_square(x: Node, axes: Sequence[int]) -> Node:
    return reduce_sum(widened(x) ** 2, axes)


@reduction("ReduceL1")
def reduce_l1(x: Node, axes: Sequence[int]) -> Node:
    return reduce_sum(ir.elementwise("abs", x), axes)


@reduction("ReduceL2")
def reduce_l2(x: Node, axes: Sequence[int]) -> Node:
    return ir.elementwise("sqrt", reduce_sum_square(x, axes))


@reduction("ReduceLogSum")
def reduce_log_sum(x: Node, axes: Sequence[int]) -> Node:
    return ir.elementwise("log", reduce_sum(widened(x), axes))


@reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    x = widened(x) if x.dtype.kind == "f" else ir.cast(x, FLOAT32)
    largest = reduce_max(x, axes)
    shift = ir.where(ir.elementwise("isinf", largest), 0, largest)
    return reduce_log_sum(ir.elementwise("exp", x - shift), axes) + shift


@operator("ArgMax")
def arg_max(x: Node, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Node:
    return _arg_reduce("max", x, axis, keepdims, select_last_index)


@operator("ArgMin")
def arg_min(x: Node, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Node:
    return _arg_reduce("min", x, axis, keepdims, select_last_index)


def _arg_reduce(kind: str, x: Node, axis: int, keepdims: bool, last: bool) -> Node:
    if not last:
        return ir.arg_reduce(kind, x, axis, keepdims)
    from_end = ir.arg_reduce(kind, ir.flip(x, axis), axis, keepdims)
    return ir.sizes(x.shape[axis] - 1) - from_end


@operator("CumSum")
def cum_sum(x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    return _cumulative("sum", x, int(one_size(axis, "axis")), exclusive, reverse)


@operator("CumProd")
def cum_prod(x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    return _cumulative("prod", x, int(one_size(axis, "axis")), exclusive, reverse)


def _cumulative(kind: str, x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    if reverse:
        return ir.flip(_cumulative(kind, ir.flip(x, axis), axis, exclusive, False), axis)
    if exclusive:
        widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
        widths[ir.normal_axis(axis, x.ndim)] = (1, 0)
        x = ir.slice_axis(ir.pad(x, widths, fill=0 if kind == "sum" else 1), axis, 0, -1)
    return ir.scan(kind, x, axis)


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Node, *, axis: int = 0) -> Node:
    """Each round doubles how far back a total reaches. No one shift would suit both early and late prefixes."""
    totals, reach = ir.moveaxis(widened(x), axis, -1), 1
    while reach < totals.shape[-1]:
        earlier = ir.pad(totals, [(0, 0)] * (x.ndim - 1) + [(reach, -reach)], fill=-math.inf)
        larger, gap = ir.maximum(totals, earlier), ir.elementwise("abs", totals - earlier)
        both = larger + ir.elementwise("log1p", ir.elementwise("exp", -gap))
        totals, reach = ir.stored(ir.where(ir.elementwise("isinf", larger), larger, both)), 2 * reach
    return ir.cast(ir.moveaxis(totals, -1, axis), x.dtype)
