"""Reductions, running totals, counts and norms."""

from collections.abc import Callable
from typing import Literal

from anygpu.frontends import common
from anygpu.frontends.common import integer, integers, size_in
from anygpu.frontends.tfjs.operators.operands import Layout, along_channels, as_float, as_int
from anygpu.frontends.tfjs.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32


def _reduction(kind: str) -> Callable[..., Node]:
    def reduce(x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
        x = as_float(x) if kind == "mean" else as_int(x) if x.dtype == BOOL and kind in ("sum", "prod") else x
        return ir.reduce(kind, x, integers(axes), keep_dims)

    return reduce


operator("Sum", linear=True)(_reduction("sum"))
operator("Mean", linear=True)(_reduction("mean"))
operator("Prod")(_reduction("prod"))
operator("Max", "Any")(_reduction("max"))
operator("Min", "All")(_reduction("min"))

operator("LogSoftmax")(common.log_softmax)


@operator("EuclideanNorm")
def euclidean_norm(x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
    return ir.elementwise("sqrt", ir.reduce("sum", x * x, integers(axes), keep_dims))


@operator("ArgMax")
def argmax(x: Node, axis: Node) -> Node:
    return as_int(ir.arg_reduce("max", x, integer(axis)))


@operator("ArgMin")
def argmin(x: Node, axis: Node) -> Node:
    return as_int(ir.arg_reduce("min", x, integer(axis)))


def _running(kind: str, neutral: int) -> Callable[..., Node]:
    def scan(x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
        rows = ir.moveaxis(as_int(x) if x.dtype == BOOL else x, integer(axis), -1)
        rows = ir.flip(rows, -1) if reverse else rows
        if exclusive:
            rows = ir.pad(rows, [(0, 0)] * (x.ndim - 1) + [(1, 0)], fill=neutral)[..., :-1]
        totals = ir.scan(kind, rows, -1)
        return ir.moveaxis(ir.flip(totals, -1) if reverse else totals, -1, integer(axis))

    return scan


operator("Cumsum")(_running("sum", 0))
operator("Cumprod")(_running("prod", 1))


@operator("DenseBincount")
def dense_bincount(x: Node, size: Node, weights: Node, *, binary_output: bool = False) -> Node:
    """Counts along the last axis. Values from `size` up go to one more bin, which is dropped."""
    bins = size_in(size)
    amounts = ir.full(x.shape, 1, weights.dtype) if binary_output or weights.size == 0 else weights
    blank = ir.full((*x.shape[:-1], bins + 1), 0, weights.dtype)
    counts = ir.put_along_axis(blank, ir.minimum(as_int(x), bins), amounts, -1, "max" if binary_output else "sum")
    return counts[..., :bins]


@operator("Bincount")
def bincount(x: Node, size: Node, weights: Node) -> Node:
    return dense_bincount(ir.reshape(x, (x.size,)), size, ir.reshape(weights, (weights.size,)))


@operator("SparseSegmentSum")
def sparse_segment_sum(x: Node, indices: Node, segments: Node) -> Node:
    count = size_in(segments[-1]) + 1 if segments.size != 0 else 0
    return ir.segment_reduce("sum", ir.take(x, as_int(indices)), as_int(segments), count)


@operator("SparseSegmentMean")
def sparse_segment_mean(x: Node, indices: Node, segments: Node) -> Node:
    totals = sparse_segment_sum(x, indices, segments)
    members = ir.segment_reduce("sum", ir.full(segments.shape, 1, INT32), as_int(segments), totals.shape[0])
    return totals / ir.reshape(ir.maximum(members, 1), members.shape + (1,) * (x.ndim - 1))


@operator("Softmax")
def softmax(x: Node) -> Node:
    return ir.softmax(x)


@operator("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    x: Node,
    scale: Node,
    offset: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 0.001,
    data_format: Layout = "NHWC",
    is_training: Literal[False] = False,
) -> Node:
    factor = scale * ir.elementwise("rsqrt", variance + epsilon)
    return x * along_channels(factor, x, data_format) + along_channels(offset - mean * factor, x, data_format)


@operator("LRN")
def local_response_norm(
    x: Node, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Node:
    return common.local_response_norm(x, radius=depth_radius, bias=bias, alpha=alpha, beta=beta)
