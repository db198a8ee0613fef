"""Normalisations. All compute float16 in float32, so a `stash_type` sets only the dtype of the statistics."""

import functools
from collections.abc import Sequence
from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, DType
from anygpu.graph.expr import Dim


def _by_channel(values: Node, x: Node) -> Node:
    """One value a channel, shaped to broadcast over a channels-first x."""
    channels = x.shape[1] if x.ndim > 1 else 1
    if values.shape != (channels,):
        raise InputError(f"the input has {channels} channels, but a parameter has shape {values.shape}.")
    return ir.reshape(values, (channels,) + (1,) * (x.ndim - 2))


def _affine(x: Node, scale: Node, bias: Node | None = None) -> Node:
    result = x * scale if bias is None else x * scale + bias
    if result.shape != x.shape:
        raise InputError(f"the scale of shape {scale.shape}, or the bias, does not broadcast to {x.shape}.")
    return ir.cast(result, x.dtype)


@operator("BatchNormalization")
def batch_normalization(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    output_count: Literal[1] = 1,
) -> Node:
    """`momentum` matters only in training, which more outputs ask for before opset 14."""
    parameters = [widened(_by_channel(values, x) if spatial else values) for values in (scale, bias, mean, variance)]
    scale, bias, mean, variance = parameters
    factor = scale / ir.elementwise("sqrt", variance + epsilon)
    return _affine(x, factor, bias - mean * factor)


@operator("BatchNormalization", since=14)
def trainable_batch_normalization(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    output_count: int,
) -> list[Node]:
    if not training_mode:
        if output_count != 1:
            raise InputError("only training_mode gives a running mean and variance.")
        return [batch_normalization(x, scale, bias, mean, variance, epsilon=epsilon)]
    axes = [axis for axis in range(x.ndim) if axis != 1]
    result = _affine(ir.normalize(x, axes, epsilon), _by_channel(scale, x), _by_channel(bias, x))
    running = [
        ir.cast(widened(old) * momentum + ir.reshape(new, old.shape) * (1 - momentum), old.dtype)
        for old, new in zip((mean, variance), _moments(widened(x), axes))
    ]
    return [result, *running]


@operator("InstanceNormalization")
def instance_normalization(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    at_least_rank(x, 3)
    return _affine(ir.normalize(x, range(2, x.ndim), epsilon), _by_channel(scale, x), _by_channel(bias, x))


@operator("GroupNormalization")
def group_normalization(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> Node:
    at_least_rank(x, 2)
    if num_groups < 1 or x.shape[1] % num_groups != 0:
        raise InputError(f"{x.shape[1]} channels do not divide into {num_groups} groups.")
    groups = ir.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    groups = ir.normalize(groups, range(2, groups.ndim), epsilon)
    # Opset 18 has one scale and bias a group, and later ones have one a channel.
    if scale.shape == (num_groups,):
        return ir.reshape(_affine(groups, _by_channel(scale, groups), _by_channel(bias, groups)), x.shape)
    return _affine(ir.reshape(groups, x.shape), _by_channel(scale, x), _by_channel(bias, x))


@operator("LayerNormalization")
def layer_normalization(
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
    output_count: int,
) -> list[Node]:
    axes = range(ir.normal_axis(axis, x.ndim), x.ndim)
    result = _affine(ir.normalize(x, axes, epsilon), scale, bias)
    if output_count == 1:
        return [result]
    mean, variance = _moments(widened(x), axes)
    return [result, ir.cast(mean, stash_type), ir.cast(ir.elementwise("rsqrt", variance + epsilon), stash_type)]


@operator("RMSNormalization")
def rms_normalization(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> Node:
    normal = ir.normalize(x, range(ir.normal_axis(axis, x.ndim), x.ndim), epsilon, centred=False)
    return _affine(ir.cast(normal, scale.dtype), scale)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Node, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Node:
    mean, variance = _moments(widened(x), axes)
    return ir.cast((x - mean) / (ir.elementwise("sqrt", variance) + epsilon), x.dtype)


def _moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    mean = ir.reduce("mean", x, axes, keepdims=True)
    return mean, ir.reduce("mean", (x - mean) ** 2, axes, keepdims=True)


@operator("LpNormalization")
def lp_normalization(x: Node, *, axis: int = -1, p: Literal[1, 2] = 2) -> Node:
    wide = widened(x)
    norm = ir.reduce("sum", ir.elementwise("abs", wide) if p == 1 else wide**2, axis, keepdims=True) ** (1 / p)
    return ir.cast(ir.where(ir.equal(norm, 0), 0, wide / norm), x.dtype)


@operator("LRN")
def lrn(x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Node:
    at_least_rank(x, 2)
    if size < 1:
        raise InputError(f"size is {size}, but must be positive.")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    widths[1] = ((size - 1) // 2, size // 2)
    padded = ir.pad(widened(x), widths)
    total = functools.reduce(Node.__add__, (padded[:, first : first + x.shape[1]] ** 2 for first in range(size)))
    return ir.cast(x / (bias + alpha / size * total) ** beta, x.dtype)
