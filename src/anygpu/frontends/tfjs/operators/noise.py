"""Random numbers, as a hash of the run, the node, the seeds and the position. The streams are not TensorFlow's."""

import math

from anygpu.frontends.common import size_in
from anygpu.frontends.tfjs.operators.operands import as_int
from anygpu.frontends.tfjs.registry import operator
from anygpu.frontends.tfjs.values import Value
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.ir import noise as random

_NEWTON_STEPS = 6


def noise_key(run_count: Value, node_number: int) -> Node:
    assert isinstance(run_count, Node)
    return random.noise_key(run_count, node_number)


def _seeds(seed: int, seed2: int) -> tuple[int, ...]:
    """To TensorFlow, two zeros mean that none is set."""
    return (seed, seed2) if seed or seed2 else ()


@operator("RandomUniform")
def uniform(
    shape: Node, *, noise: Node, seed: int = 0, seed2: int = 0, minval: float = 0.0, maxval: float = 1.0
) -> Node:
    return random.uniform(ir.sizes_of(shape), noise, _seeds(seed, seed2)) * (maxval - minval) + minval


@operator("RandomUniformInt")
def uniform_integers(
    shape: Node,
    low: Node | None = None,
    high: Node | None = None,
    *,
    noise: Node,
    seed: int = 0,
    seed2: int = 0,
    minval: float = 0,
    maxval: float = 1,
) -> Node:
    first = ir.constant(minval, INT32) if low is None else low
    count = (ir.constant(maxval, INT32) if high is None else high) - first
    return first + ir.minimum(as_int(random.uniform(ir.sizes_of(shape), noise, _seeds(seed, seed2)) * count), count - 1)


@operator("RandomStandardNormal")
def normal(shape: Node, *, noise: Node, seed: int = 0, seed2: int = 0) -> Node:
    return random.normal(ir.sizes_of(shape), noise, _seeds(seed, seed2))


@operator("TruncatedNormal")
def truncated_normal(
    shape: Node, *, noise: Node, seed: int = 0, seed2: int = 0, means: float = 0.0, stddev: float = 1.0
) -> Node:
    """Within two deviations. Newton's method inverts erf, from the side on which it cannot overshoot."""
    target = (2 * random.uniform(ir.sizes_of(shape), noise, _seeds(seed, seed2)) - 1) * math.erf(math.sqrt(2))
    slope = math.sqrt(math.pi) / 2
    x = target * slope
    for _ in range(_NEWTON_STEPS):
        x = x - (ir.elementwise("erf", x) - target) * slope * ir.elementwise("exp", x * x)
    return ir.clip(x * math.sqrt(2), -2, 2) * stddev + means


@operator("Multinomial")
def multinomial(logits: Node, count: Node, *, noise: Node, seed: int = 0, seed2: int = 0) -> Node:
    return random.categorical(ir.softmax(logits), size_in(count), noise, _seeds(seed, seed2))
