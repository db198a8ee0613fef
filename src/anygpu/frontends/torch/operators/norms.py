"""Normalisations. The statistics that they also give are mostly unused, and then left out."""

from collections.abc import Sequence

import numpy as np

from anygpu.frontends.torch.operators.reductions import variance_and_mean
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.values import along
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim


def _affine(x: Node, scale: Node | None, bias: Node | None) -> Node:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _by_channel(x: Node, scale: Node | None, bias: Node | None) -> Node:
    return _affine(x, *(None if values is None else ir.reshape(values, along(x, 1)) for values in (scale, bias)))


def _statistics(x: Node, axes: Sequence[int], epsilon: float, keepdim: bool) -> list[Node]:
    """The mean, and the reciprocal of the deviation."""
    variance, mean = variance_and_mean(x, axes, 0, keepdim)
    return [mean, ir.elementwise("rsqrt", variance + epsilon)]


@operator("native_layer_norm")
def layer_norm(
    x: Node, shape: Sequence[Dim], scale: Node | None, bias: Node | None, epsilon: float, *, is_alone: bool
) -> list[Node]:
    axes = range(x.ndim - len(shape), x.ndim)
    y = _affine(ir.normalize(x, axes, epsilon), scale, bias)
    return [y] if is_alone else [y, *_statistics(x, axes, epsilon, True)]


@operator("rms_norm")
def rms_norm(x: Node, shape: Sequence[Dim], scale: Node | None, epsilon: float | None) -> Node:
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    return _affine(ir.normalize(x, range(x.ndim - len(shape), x.ndim), epsilon, centred=False), scale, None)


@operator("native_group_norm")
def group_norm(
    x: Node,
    scale: Node | None,
    bias: Node | None,
    batch: Dim,
    channels: Dim,
    area: Dim,
    count: int,
    epsilon: float,
    *,
    is_alone: bool,
) -> list[Node]:
    groups = ir.reshape(x, (x.shape[0], count, x.shape[1] // count, *x.shape[2:]))
    axes = range(2, groups.ndim)
    y = _by_channel(ir.reshape(ir.normalize(groups, axes, epsilon), x.shape), scale, bias)
    return [y] if is_alone else [y, *_statistics(groups, axes, epsilon, False)]


@operator("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Node, scale: Node | None, bias: Node | None, mean: Node, variance: Node, momentum: float, epsilon: float
) -> list[Node]:
    factor = (1 if scale is None else scale) / ir.elementwise("sqrt", variance + epsilon)
    unused = ir.full((0,), 0, x.dtype)
    return [_by_channel(x, factor, (0 if bias is None else bias) - mean * factor), unused, unused]


@operator("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(
    x: Node, scale: Node | None, bias: Node | None, training: bool, momentum: float, epsilon: float, *, is_alone: bool
) -> list[Node]:
    axes = [0, *range(2, x.ndim)]
    y = _by_channel(ir.normalize(x, axes, epsilon), scale, bias)
    return [y] if is_alone else [y, *_statistics(x, axes, epsilon, False)]


@operator("_native_batch_norm_legit_functional")
def running_batch_norm(
    x: Node,
    scale: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Node]:
    """The last two results are the new running mean and variance."""
    if not training:
        return [*batch_norm(x, scale, bias, mean, variance, momentum, epsilon), mean, variance]
    seen = variance_and_mean(x, [0, *range(2, x.ndim)], 1, False)[::-1]
    running = [old * (1 - momentum) + new * momentum for old, new in zip((mean, variance), seen)]
    return [*batch_norm_by_batch(x, scale, bias, training, momentum, epsilon, is_alone=False), *running]
