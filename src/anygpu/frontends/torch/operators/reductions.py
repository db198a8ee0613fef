"""Reductions, running sums and sorting."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.values import Complex, axes_of, operand
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_table
from anygpu.graph.dtypes import BOOL, INT32, DType
from anygpu.graph.expr import Dim, product

Axes = int | Sequence[int] | None


def _reduction(kind: str) -> Callable[..., Node | Complex]:
    def apply(x: Node | Complex, dim: Axes = None, keepdim: bool = False, *, dtype: DType) -> Node | Complex:
        def reduced(part: Node) -> Node:
            if kind in ("max", "min") and 0 in (part.shape[axis] for axis in axes_of(dim, part)):
                raise InputError(f"shape {part.shape} has no {kind} along an empty axis.")
            return ir.reduce(kind, ir.cast(part, dtype), axes_of(dim, part), keepdim)

        return x.mapped(reduced) if isinstance(x, Complex) else reduced(x)

    return apply


def _truth(kind: str) -> Callable[..., Node]:
    def apply(x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
        return ir.reduce(kind, ir.cast(x, BOOL), () if dim == [] else axes_of(dim, x), keepdim)

    return apply


def _position(kind: str) -> Callable[..., Node]:
    def apply(x: Node, dim: int | None, keepdim: bool) -> Node:
        if dim is None or not x.ndim:
            return ir.reshape(ir.arg_reduce(kind, ir.reshape(x, (x.size,)), 0), (1,) * (x.ndim * keepdim))
        return ir.arg_reduce(kind, x, dim, keepdim)

    return apply


def _extreme(kind: str) -> Callable[..., tuple[Node, Node]]:
    def apply(x: Node, dim: int, keepdim: bool) -> tuple[Node, Node]:
        return ir.reduce(kind, x, axes_of(dim, x), keepdim), _position(kind)(x, dim, keepdim)

    return apply


def _running(kind: str) -> Callable[..., Node]:
    def apply(x: Node, dim: int, *, dtype: DType) -> Node:
        return ir.scan(kind, ir.cast(x, dtype), dim) if x.ndim else x

    return apply


def _running_extreme(is_better: Callable[[Node, Node], Node]) -> Callable[..., tuple[Node, Node]]:
    def apply(x: Node, dim: int) -> tuple[Node, Node]:
        """Each step doubles the reach. Ties go to the later element, and NaN wins."""
        values = ir.moveaxis(ir.with_rank(x, 1), dim, -1)
        places, reach = ir.broadcast_to(ir.iota(values.shape[-1]), values.shape), 1
        while reach < values.shape[-1]:
            back = ir.maximum(ir.iota(values.shape[-1]) - reach, 0)
            earlier, where = (ir.take(part, back, -1, trusted=True) for part in (values, places))
            wins = (is_better(earlier, values) | ir.elementwise("isnan", earlier)) & ~ir.elementwise("isnan", values)
            values, places, reach = ir.where(wins, earlier, values), ir.where(wins, where, places), 2 * reach
        return ir.reshape(ir.moveaxis(values, -1, dim), x.shape), ir.reshape(ir.moveaxis(places, -1, dim), x.shape)

    return apply


operator("sum", "sum.dim_IntList", takes_complex=True)(_reduction("sum"))
operator("mean", "mean.dim", takes_complex=True)(_reduction("mean"))
operator("prod", "prod.dim_int")(_reduction("prod"))
operator("any", "any.dim", "any.dims")(_truth("max"))
operator("all", "all.dim", "all.dims")(_truth("min"))
operator("cumsum")(_running("sum"))
operator("cumprod")(_running("prod"))
operator("cummax")(_running_extreme(lambda a, b: a > b))
operator("cummin")(_running_extreme(lambda a, b: a < b))
for _kind in ("max", "min"):
    operator(_kind, f"a{_kind}")(_reduction(_kind))
    operator(f"arg{_kind}")(_position(_kind))
    operator(f"{_kind}.dim")(_extreme(_kind))


@operator("var_mean.correction")
def variance_and_mean(x: Node, dim: Axes, correction: float | None, keepdim: bool) -> tuple[Node, Node]:
    axes = axes_of(dim, x)
    mean = ir.reduce("mean", x, axes, keepdims=True)
    if correction == 0:
        spread = ir.reduce("mean", (x - mean) ** 2, axes, keepdim)
    else:
        freedom = operand(product(x.shape[axis] for axis in axes), x.dtype) - (1 if correction is None else correction)
        spread = ir.reduce("sum", (x - mean) ** 2, axes, keepdim) / ir.maximum(freedom, 0)
    return spread, mean if keepdim else ir.squeeze(mean, axes)


@operator("var.correction", "var.dim")
def variance(x: Node, dim: Axes, correction: float | None, keepdim: bool) -> Node:
    return variance_and_mean(x, dim, correction, keepdim)[0]


@operator("linalg_vector_norm")
def vector_norm(x: Node, order: float, dim: Axes, keepdim: bool, *, dtype: DType) -> Node:
    x, axes = ir.cast(x, dtype), axes_of(dim, x)
    sizes = x if order == 2 else ir.elementwise("abs", x)
    if math.isinf(order):
        return ir.reduce("max" if order > 0 else "min", sizes, axes, keepdim)
    if order == 0:
        return ir.reduce("sum", ir.cast(ir.cast(x, BOOL), dtype), axes, keepdim)
    return ir.reduce("sum", sizes**order, axes, keepdim) ** (1 / order)


@operator("dist")
def distance(a: Node, b: Node, order: float, *, dtype: DType) -> Node:
    return vector_norm(a - b, order, None, False, dtype=dtype)


@operator("_cdist_forward")
def cdist(a: Node, b: Node, order: float, compute_mode: int | None) -> Node:
    """Always from the differences, which is the more exact mode."""
    return vector_norm(a[..., :, None, :] - b[..., None, :, :], order, -1, False, dtype=a.dtype)


@operator("_pdist_forward")
def pdist(x: Node, order: float) -> Node:
    require_table(x.shape[0], x.shape[0])
    first, second = (ir.take(x, ir.constant(rows)) for rows in np.triu_indices(int(x.shape[0]), 1))
    return vector_norm(first - second, order, -1, False, dtype=x.dtype)


@operator("topk")
def topk(x: Node, k: Dim, dim: int, largest: bool, is_sorted: bool) -> Sequence[Node]:
    found = ir.topk(ir.with_rank(x, 1), k if x.ndim else 1, dim, largest)
    return found if x.ndim else [part[0] for part in found]


@operator("sort")
def sort(x: Node, dim: int, descending: bool) -> Sequence[Node]:
    return topk(x, x.shape[dim] if x.ndim else 1, dim, descending, True)


@operator("sort.stable")
def stable_sort(x: Node, stable: bool | None, dim: int, descending: bool) -> Sequence[Node]:
    """Every sort here is stable."""
    return sort(x, dim, descending)


@operator("kthvalue")
def kth_value(x: Node, k: Dim, dim: int, keepdim: bool) -> Sequence[Node]:
    found = topk(x, k, dim, False, True)
    last = [ir.slice_axis(part, dim, k - 1, None) if x.ndim else part for part in found]
    return last if keepdim else [ir.squeeze(part, axes_of(dim, x)) for part in last]


def _median(skips_nan: bool) -> Callable[..., Node | list[Node]]:
    def apply(x: Node, dim: int | None = None, keepdim: bool = False) -> Node | list[Node]:
        """The lower of the middle two. NaN is sorted last."""
        if dim is None:
            return apply(ir.reshape(x, (x.size,)), 0)[0] if x.size != 0 else ir.constant(math.nan)
        rows = ir.with_rank(x, 1)
        gaps = ir.reduce("sum", ir.cast(ir.elementwise("isnan", rows), INT32), dim, keepdims=True)
        known = rows.shape[dim] - gaps
        place = ir.maximum(known - 1, 0) / 2 if skips_nan else ir.where(gaps > 0, known, (known - 1) / 2)
        found = [ir.take_along_axis(part, place, dim, trusted=True) for part in sort(rows, dim, False)]
        return [part if keepdim and x.ndim else ir.squeeze(part, dim) for part in found]

    return apply


operator("median", "median.dim")(_median(skips_nan=False))
operator("nanmedian", "nanmedian.dim")(_median(skips_nan=True))
