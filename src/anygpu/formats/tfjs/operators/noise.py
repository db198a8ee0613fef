"""Random numbers, as a hash of the run, the node, the seeds and the position. The streams are not TensorFlow's."""

import math

from anygpu import operations as ops
from anygpu.dtypes import INT32
from anygpu.formats.tfjs.operators.operands import as_int, size_in
from anygpu.formats.tfjs.registry import operator
from anygpu.formats.tfjs.values import Value
from anygpu.operations import Tensor
from anygpu.operations import noise as random

_NEWTON_STEPS = 6


def noise_key(run_count: Value, node_number: int) -> Tensor:
    assert isinstance(run_count, Tensor)
    return random.noise_key(run_count, node_number)


def _seeds(seed: int, seed2: int) -> tuple[int, ...]:
    """To TensorFlow, two zeros mean that none is set."""
    return (seed, seed2) if seed or seed2 else ()


@operator("RandomUniform")
def uniform(
    shape: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0, minval: float = 0.0, maxval: float = 1.0
) -> Tensor:
    return random.uniform(ops.sizes_of(shape), noise, _seeds(seed, seed2)) * (maxval - minval) + minval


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
    return first + ops.minimum(
        as_int(random.uniform(ops.sizes_of(shape), noise, _seeds(seed, seed2)) * count), count - 1
    )


@operator("RandomStandardNormal")
def normal(shape: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0) -> Tensor:
    return random.normal(ops.sizes_of(shape), noise, _seeds(seed, seed2))


@operator("TruncatedNormal")
def truncated_normal(
    shape: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0, means: float = 0.0, stddev: float = 1.0
) -> Tensor:
    """Within two deviations. Newton's method inverts erf, from the side on which it cannot overshoot."""
    target = (2 * random.uniform(ops.sizes_of(shape), noise, _seeds(seed, seed2)) - 1) * math.erf(math.sqrt(2))
    slope = math.sqrt(math.pi) / 2
    x = target * slope
    for _ in range(_NEWTON_STEPS):
        x = x - (ops.elementwise("erf", x) - target) * slope * ops.elementwise("exp", x * x)
    return ops.clip(x * math.sqrt(2), -2, 2) * stddev + means


@operator("Multinomial")
def multinomial(logits: Tensor, count: Tensor, *, noise: Tensor, seed: int = 0, seed2: int = 0) -> Tensor:
    return random.categorical(ops.softmax(logits), size_in(count), noise, _seeds(seed, seed2))
