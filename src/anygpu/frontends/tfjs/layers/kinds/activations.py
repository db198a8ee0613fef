"""Activations, as settings of other layers and as layers of their own."""

import functools
from collections.abc import Sequence

from anygpu.frontends import common
from anygpu.frontends.tfjs.layers.registry import Activation, Sizes, Weight, Writer, layer
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
MASKED_SCORE = -1e9


def linear(x: Node) -> Node:
    return x


def _silu(x: Node) -> Node:
    return x * ir.elementwise("sigmoid", x)


def _glu(x: Node) -> Node:
    values, gates = ir.split_evenly(x, 2, -1)
    return values * ir.elementwise("sigmoid", gates)


ACTIVATIONS: dict[str, Activation] = {
    **{name: common.unary(name) for name in ("relu", "sigmoid", "softplus", "tanh")},
    "celu": ir.elu,
    "elu": ir.elu,
    "exponential": common.unary("exp"),
    "gelu": ir.gelu,
    "gelu_new": functools.partial(ir.gelu, approximate=True),
    "glu": _glu,
    "hard_shrink": lambda x: ir.where(ir.elementwise("abs", x) > 0.5, x, 0),
    "hard_sigmoid": ir.hard_sigmoid,
    "hard_silu": ir.hard_swish,
    "hard_swish": ir.hard_swish,
    "hard_tanh": lambda x: ir.clip(x, -1, 1),
    "leaky_relu": lambda x: ir.leaky_relu(x, 0.2),
    "linear": linear,
    "log_sigmoid": lambda x: -ir.elementwise("softplus", -x),
    "log_softmax": common.log_softmax,
    "mish": lambda x: x * ir.elementwise("tanh", ir.elementwise("softplus", x)),
    "relu6": common.relu6,
    "selu": lambda x: _SELU_SCALE * ir.elu(x, _SELU_ALPHA),
    "silu": _silu,
    "soft_shrink": lambda x: x - ir.clip(x, -0.5, 0.5),
    "softmax": ir.softmax,
    "softsign": lambda x: x / (1 + ir.elementwise("abs", x)),
    "sparse_plus": lambda x: ir.where(x < 1, common.square(ir.maximum(x + 1, 0)) / 4, x),
    "sparse_sigmoid": lambda x: ir.hard_sigmoid(x, 0.5),
    "squareplus": lambda x: (x + ir.elementwise("sqrt", x * x + 4)) / 2,
    "swish": _silu,
    "tanh_shrink": lambda x: x - ir.elementwise("tanh", x),
}
# A unit needs the others for these.
ACROSS_UNITS = (ir.softmax, common.log_softmax, _glu)


def activation_named(name: str, writer: Writer) -> Activation | None:
    """TensorFlow.js also reads its own spelling, as in "hardSigmoid"."""
    name = {"hardSigmoid": "hard_sigmoid", "logSoftmax": "log_softmax"}.get(name, name)
    if name == "hard_sigmoid" and not writer.is_keras_3:
        return functools.partial(ir.hard_sigmoid, slope=0.2)
    return ACTIVATIONS.get(name)


@layer("Activation", keeps_mask=True)
def activated(x: Node, *, activation: Activation = linear) -> Node:
    return activation(x)


@layer("ReLU", keeps_mask=True)
def relu(x: Node, *, max_value: float | None = None, negative_slope: float = 0, threshold: float = 0) -> Node:
    y = ir.where(x > threshold, x, 0) if threshold else ir.elementwise("relu", x)
    y = y if max_value is None else ir.clip(y if threshold else x, 0, max_value)
    return y + negative_slope * ir.minimum(x - threshold, 0) if negative_slope else y


@layer("LeakyReLU", keeps_mask=True)
def leaky_relu(x: Node, *, alpha: float = 0.3, negative_slope: float | None = None) -> Node:
    return ir.leaky_relu(x, alpha if negative_slope is None else negative_slope)


@layer("PReLU", keeps_mask=True)
def prelu(x: Node, *, alpha: Weight, shared_axes: Sequence[int] = ()) -> Node:
    """The weight's shape shows which axes share it."""
    return ir.leaky_relu(x, alpha)


@layer("ELU", keeps_mask=True)
def elu(x: Node, *, alpha: float = 1.0) -> Node:
    return ir.elu(x, alpha)


@layer("ThresholdedReLU", keeps_mask=True)
def thresholded_relu(x: Node, *, theta: float = 1.0) -> Node:
    return ir.where(x > theta, x, 0)


@layer("Softmax", keeps_mask=True)
def softmax(x: Node, *, mask: Node | None = None, writer: Writer, axis: Sizes = -1) -> Node:
    """Only a mask with an entry for each score counts."""
    if mask is None or mask.ndim != x.ndim:
        return ir.softmax(x, axis)
    weights = ir.softmax(ir.where(counts := ir.cast(mask, BOOL), x, MASKED_SCORE), axis)
    return ir.where(counts, weights, 0) if writer.zeroes_masked_scores else weights
