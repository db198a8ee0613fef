"""Random numbers, as a hash of the run, the node, the seeds and the position. The streams are not TensorFlow's."""

import math
from collections.abc import Sequence

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32, UINT32
from anygpu.expr import Dim, product
from anygpu.formats.tfjs.operators.operands import as_int, size_in
from anygpu.formats.tfjs.registry import operator
from anygpu.formats.tfjs.values import Value
from anygpu.operations import Tensor

_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
# With the half that centres each step, this many bits fill a float32 and stay clear of 0 and 1.
_BITS = 23
_NEWTON_STEPS = 6


def _mixed(x: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        x = (x ^ ops.elementwise("right_shift", x, 15)) * multiplier
    return x ^ ops.elementwise("right_shift", x, 16)


def noise_key(run_count: Value, node_number: int) -> Tensor:
    assert isinstance(run_count, Tensor)
    return _mixed(_mixed(run_count + 1) + node_number)


def _uniform(shape: Sequence[Dim], noise: Tensor, seeds: tuple[int, ...]) -> Tensor:
    for seed in seeds:
        noise = _mixed(noise + seed % 2**32)
    bits = _mixed(_mixed(ops.cast(ops.iota(product(shape), INT32), UINT32)) + noise)
    return ops.reshape((ops.cast(ops.elementwise("right_shift", bits, 32 - _BITS), FLOAT32) + 0.5) / 2**_BITS, shape)


@operator("RandomUniform")
def uniform(
    shape: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0, minval: float = 0.0, maxval: float = 1.0
) -> Tensor:
    return _uniform(ops.sizes_of(shape), noise, (seed, seed2)) * (maxval - minval) + minval


@operator("RandomUniformInt")
def uniform_integers(
    shape: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    noise: Tensor,
    seed: int = 0,
    seed2: int = 0,
    minval: float = 0,
    maxval: float = 1,
) -> Tensor:
    first = ops.constant(minval, INT32) if low is None else low
    count = (ops.constant(maxval, INT32) if high is None else high) - first
    return first + ops.minimum(as_int(_uniform(ops.sizes_of(shape), noise, (seed, seed2)) * count), count - 1)


@operator("RandomStandardNormal")
def normal(shape: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0) -> Tensor:
    radius, turn = (_uniform(ops.sizes_of(shape), noise, (seed, seed2, draw)) for draw in (1, 2))
    return ops.elementwise("sqrt", -2 * ops.elementwise("log", radius)) * ops.elementwise("cos", 2 * math.pi * turn)


@operator("TruncatedNormal")
def truncated_normal(
    shape: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0, means: float = 0.0, stddev: float = 1.0
) -> Tensor:
    """Within two deviations. Newton's method inverts erf, from the side on which it cannot overshoot."""
    target = (2 * _uniform(ops.sizes_of(shape), noise, (seed, seed2)) - 1) * math.erf(math.sqrt(2))
    slope = math.sqrt(math.pi) / 2
    x = target * slope
    for _ in range(_NEWTON_STEPS):
        x = x - (ops.elementwise("erf", x) - target) * slope * ops.elementwise("exp", x * x)
    return ops.clip(x * math.sqrt(2), -2, 2) * stddev + means


@operator("Multinomial")
def multinomial(logits: Tensor, count: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0) -> Tensor:
    totals = ops.scan("sum", ops.softmax(logits), -1)[..., None, :]
    draws = _uniform((*logits.shape[:-1], size_in(count), 1), noise, (seed, seed2)) * totals[..., -1:]
    return ops.reduce("sum", as_int(totals[..., :-1] < draws), -1)
