"""Reductions, running totals, counts and norms."""

from collections.abc import Callable
from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import BOOL, INT32
from anygpu.formats.tfjs.operators.operands import Layout, along_channels, as_float, as_int, integer, integers, size_in
from anygpu.formats.tfjs.registry import operator
from anygpu.operations import Tensor, Window


def _reduction(kind: str) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        x = as_float(x) if kind == "mean" else as_int(x) if x.dtype == BOOL and kind in ("sum", "prod") else x
        return ops.reduce(kind, x, integers(axes), keep_dims)

    return reduce


operator("Sum", linear=True)(_reduction("sum"))
operator("Mean", linear=True)(_reduction("mean"))
operator("Prod")(_reduction("prod"))
operator("Max", "Any")(_reduction("max"))
operator("Min", "All")(_reduction("min"))


@operator("EuclideanNorm")
def euclidean_norm(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return ops.elementwise("sqrt", ops.reduce("sum", x * x, integers(axes), keep_dims))


@operator("ArgMax")
def argmax(x: Tensor, axis: Tensor) -> Tensor:
    return as_int(ops.arg_reduce("max", x, integer(axis)))


@operator("ArgMin")
def argmin(x: Tensor, axis: Tensor) -> Tensor:
    return as_int(ops.arg_reduce("min", x, integer(axis)))


def _running(kind: str, neutral: int) -> Callable[..., Tensor]:
    def scan(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
        rows = ops.moveaxis(as_int(x) if x.dtype == BOOL else x, integer(axis), -1)
        rows = ops.flip(rows, -1) if reverse else rows
        if exclusive:
            rows = ops.pad(rows, [(0, 0)] * (x.ndim - 1) + [(1, 0)], fill=neutral)[..., :-1]
        totals = ops.scan(kind, rows, -1)
        return ops.moveaxis(ops.flip(totals, -1) if reverse else totals, -1, integer(axis))

    return scan


operator("Cumsum")(_running("sum", 0))
operator("Cumprod")(_running("prod", 1))


@operator("DenseBincount")
def dense_bincount(x: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False) -> Tensor:
    """Counts along the last axis. Values from `size` up go to one more bin, which is dropped."""
    bins = size_in(size)
    amounts = ops.full(x.shape, 1, weights.dtype) if binary_output or weights.size == 0 else weights
    blank = ops.full((*x.shape[:-1], bins + 1), 0, weights.dtype)
    counts = ops.put_along_axis(blank, ops.minimum(as_int(x), bins), amounts, -1, "max" if binary_output else "sum")
    return counts[..., :bins]


@operator("Bincount")
def bincount(x: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return dense_bincount(ops.reshape(x, (x.size,)), size, ops.reshape(weights, (weights.size,)))


@operator("SparseSegmentSum")
def sparse_segment_sum(x: Tensor, indices: Tensor, segments: Tensor) -> Tensor:
    count = size_in(segments[-1]) + 1 if segments.size != 0 else 0
    return ops.segment_reduce("sum", ops.take(x, as_int(indices)), as_int(segments), count)


@operator("SparseSegmentMean")
def sparse_segment_mean(x: Tensor, indices: Tensor, segments: Tensor) -> Tensor:
    totals = sparse_segment_sum(x, indices, segments)
    members = ops.segment_reduce("sum", ops.full(segments.shape, 1, INT32), as_int(segments), totals.shape[0])
    return totals / ops.reshape(ops.maximum(members, 1), members.shape + (1,) * (x.ndim - 1))


@operator("Softmax")
def softmax(x: Tensor) -> Tensor:
    return ops.softmax(x)


@operator("LogSoftmax")
def log_softmax(x: Tensor) -> Tensor:
    return ops.softmax(x, log=True)


@operator("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 0.001,
    data_format: Layout = "NHWC",
    is_training: Literal[False] = False,
) -> Tensor:
    factor = scale * ops.elementwise("rsqrt", variance + epsilon)
    return x * along_channels(factor, x, data_format) + along_channels(offset - mean * factor, x, data_format)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Tensor:
    lines = ops.reshape(x * x, (-1, 1, x.shape[ops.normal_axis(-1, x.ndim)], 1))
    sums = ops.pool("sum", lines, Window((1, 2 * depth_radius + 1), (1, 1), (1, 1)), [(0, 0), (depth_radius,) * 2])
    return x * (bias + alpha * ops.reshape(sums, x.shape)) ** -beta
