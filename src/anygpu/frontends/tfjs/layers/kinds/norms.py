"""Norms, and other scalings."""

from collections.abc import Sequence
from typing import Any

from anygpu.errors import UnsupportedError
from anygpu.frontends.tfjs.layers.registry import Sizes, Weight, Writer, layer
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32

_EPSILON = 1e-7
_LEAST_SQUARE = 1e-12


def _along(weight: Node, x: Node, axes: Sizes) -> Node:
    """A weight with an entry for each place on some of the axes of x."""
    kept = ir.normal_axes(axes, x.ndim)
    return ir.reshape(weight, [size if axis in kept else 1 for axis, size in enumerate(x.shape)])


def _scaled(x: Node, axes: Sizes, gamma: Node | None, beta: Node | None) -> Node:
    x = x if gamma is None else x * _along(gamma, x, axes)
    return x if beta is None else x + _along(beta, x, axes)


def unit_length(x: Node, axes: Sizes, least_square: float = _LEAST_SQUARE) -> Node:
    return x * ir.elementwise("rsqrt", ir.maximum(ir.reduce("sum", x * x, axes, keepdims=True), least_square))


@layer("BatchNormalization", keeps_mask=True)
def batch_normalization(
    x: Node,
    *,
    gamma: Weight | None = None,
    beta: Weight | None = None,
    moving_mean: Weight,
    moving_variance: Weight,
    axis: Sizes = -1,
    epsilon: float = 1e-3,
) -> Node:
    scale = ir.elementwise("rsqrt", moving_variance + epsilon)
    scale = scale if gamma is None else scale * gamma
    return _scaled(x, axis, scale, -moving_mean * scale if beta is None else beta - moving_mean * scale)


@layer("LayerNormalization", keeps_mask=True)
def layer_normalization(
    x: Node, *, gamma: Weight | None = None, beta: Weight | None = None, axis: Sizes = -1, epsilon: float = 1e-3
) -> Node:
    return _scaled(ir.normalize(x, axis, epsilon), axis, gamma, beta)


@layer("GroupNormalization", keeps_mask=True)
def group_normalization(
    x: Node,
    *,
    gamma: Weight | None = None,
    beta: Weight | None = None,
    mask: Node | None = None,
    groups: int = 32,
    axis: int = -1,
    epsilon: float = 1e-3,
) -> Node:
    if mask is not None:
        raise UnsupportedError("a mask on its input is unsupported.")
    last = ir.moveaxis(x, axis, -1)
    grouped = ir.reshape(last, (*last.shape[:-1], last.shape[-1] if groups == -1 else groups, -1))
    normed = ir.normalize(grouped, (*range(1, x.ndim - 1), x.ndim), epsilon)
    return _scaled(ir.moveaxis(ir.reshape(normed, last.shape), -1, axis), axis, gamma, beta)


@layer("UnitNormalization", keeps_mask=True)
def unit_normalization(x: Node, *, writer: Writer, axis: Sizes = -1) -> Node:
    return unit_length(x, axis, _LEAST_SQUARE**2 if writer.is_keras_3 else _LEAST_SQUARE)


@layer("Normalization", keeps_mask=True)
def normalization(x: Node, *, mean: Weight, variance: Weight, axis: Sizes | None = -1, invert: bool = False) -> Node:
    """Unless they were adapted to data, the mean and the variance are in the config."""
    axes: Sizes = () if axis is None else axis
    sizes = [x.shape[kept] for kept in sorted(ir.normal_axes(axes, x.ndim))]
    mean, variance = (
        _along(y if y.size > 1 else ir.broadcast_to(ir.reshape(y, ()), sizes), x, axes) for y in (mean, variance)
    )
    deviation = ir.maximum(ir.elementwise("sqrt", variance), _EPSILON)
    return x * deviation + mean if invert else (x - mean) / deviation


@layer("Rescaling", keeps_mask=True)
def rescaling(x: Node, *, scale: float | Sequence[Any], offset: float | Sequence[Any] = 0) -> Node:
    return x * ir.constant(scale, FLOAT32) + ir.constant(offset, FLOAT32)
