"""Random operators. Each run draws other numbers, and with a seed, loading or resetting repeats the sequence."""

import numpy as np

from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32, DType
from anygpu.graph.ir import noise as random


def seeds_of(seed: float | None) -> tuple[int, ...]:
    return () if seed is None else (int(np.float32(seed).view(np.uint32)),)


@operator("RandomUniform")
def uniform(
    *,
    noise: Node,
    shape: tuple[int, ...],
    dtype: DType = FLOAT32,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Node:
    return ir.cast(random.uniform(shape, noise, seeds_of(seed)) * (high - low) + low, dtype)


@operator("RandomUniformLike")
def uniform_like(
    x: Node, *, noise: Node, dtype: DType | None = None, low: float = 0, high: float = 1, seed: float | None = None
) -> Node:
    return ir.cast(
        random.uniform(x.shape, noise, seeds_of(seed)) * (high - low) + low, x.dtype if dtype is None else dtype
    )


@operator("RandomNormal")
def normal(
    *,
    noise: Node,
    shape: tuple[int, ...],
    dtype: DType = FLOAT32,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Node:
    return ir.cast(random.normal(shape, noise, seeds_of(seed)) * scale + mean, dtype)


@operator("RandomNormalLike")
def normal_like(
    x: Node,
    *,
    noise: Node,
    dtype: DType | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Node:
    return ir.cast(random.normal(x.shape, noise, seeds_of(seed)) * scale + mean, x.dtype if dtype is None else dtype)


@operator("Bernoulli")
def bernoulli(chance: Node, *, noise: Node, dtype: DType | None = None, seed: float | None = None) -> Node:
    draws = random.uniform(chance.shape, noise, seeds_of(seed))
    return ir.cast(draws < ir.cast(chance, FLOAT32), chance.dtype if dtype is None else dtype)


@operator("Multinomial")
def multinomial(
    logits: Node, *, noise: Node, dtype: DType = INT32, sample_size: int = 1, seed: float | None = None
) -> Node:
    weights = ir.softmax(ir.cast(logits, FLOAT32))
    return ir.cast(random.categorical(weights, sample_size, noise, seeds_of(seed)), dtype)
