"""Operators that make a tensor from sizes and numbers, random ones too. The random streams are anygpu's own."""

import math
from collections.abc import Sequence
from typing import Any

from anygpu.errors import InputError
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.scalars import FUNCTIONS, as_number, as_size
from anygpu.frontends.torch.values import Complex, Scalar, as_complex, operand
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_size
from anygpu.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from anygpu.graph.expr import Dim, ceil_div, is_fixed
from anygpu.graph.ir import noise as random

# A float32 draw has 23 random bits. From so many choices on, some would be noticeably likelier than others.
_FEW_CHOICES = 1 << 10


@operator("full", takes_complex=True)
def full(shape: Sequence[Dim], value: Any, *, dtype: DType) -> Node | Complex:
    if isinstance(value, Complex | complex):
        return as_complex(value, dtype).mapped(lambda part: ir.broadcast_to(part, shape))
    return ir.broadcast_to(operand(value, dtype), shape)


@operator("full_like", "fill.Scalar", "fill.Tensor", takes_complex=True)
def full_like(x: Node | Complex, value: Any, *, dtype: DType) -> Node | Complex:
    return full(x.real.shape if isinstance(x, Complex) else x.shape, value, dtype=dtype)


@operator("scalar_tensor", takes_complex=True)
def scalar_tensor(value: Any, *, dtype: DType) -> Node | Complex:
    return full((), value, dtype=dtype)


@operator("empty.memory_format", "empty_strided", "empty_permuted", takes_complex=True)
def empty(shape: Sequence[Dim], strides: Sequence[Dim] = (), *, dtype: DType) -> Node:
    return ir.full(shape, 0, dtype)


@operator("arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar, *, dtype: DType) -> Node:
    bounds = start, end, step
    if not any(isinstance(x, float) or (isinstance(x, Node) and x.dtype.kind == "f") for x in bounds):
        first, last, stride = as_size(start), as_size(end), as_number(step)
        if stride == 0:
            raise InputError("the step is 0.")
        count = ceil_div(last - first, stride) if stride > 0 else ceil_div(first - last, -stride)
        return ir.iota(count) * int(stride) + operand(first, INT64)
    count = as_size(FUNCTIONS["ceil"](FUNCTIONS["truediv"](FUNCTIONS["sub"](end, start), step)))
    # As PyTorch does on the host, where that costs nothing.
    wide = FLOAT64 if is_fixed([count]) or dtype != FLOAT32 else FLOAT32
    return ir.iota(count, wide) * operand(step, wide) + operand(start, wide)


@operator("hann_window", "hann_window.periodic")
def hann_window(length: Dim, periodic: bool = True) -> Node:
    if length == 1:
        return ir.full((1,), 1, FLOAT32)
    return ir.elementwise("sin", ir.iota(length, FLOAT64) * math.pi / (length - 1 + int(periodic))) ** 2


@operator("rand")
def rand(shape: Sequence[Dim], *, noise: Node) -> Node:
    return random.uniform(shape, noise)


@operator("randn")
def randn(shape: Sequence[Dim], *, noise: Node) -> Node:
    return random.normal(shape, noise)


@operator("rand_like")
def rand_like(x: Node, *, noise: Node) -> Node:
    return random.uniform(x.shape, noise)


@operator("randn_like")
def randn_like(x: Node, *, noise: Node) -> Node:
    return random.normal(x.shape, noise)


@operator("uniform")
def uniform(x: Node, low: float, high: float, *, noise: Node) -> Node:
    return random.uniform(x.shape, noise) * (high - low) + low


@operator("normal_functional")
def normal(x: Node, mean: float, deviation: float, *, noise: Node) -> Node:
    return random.normal(x.shape, noise) * deviation + mean


@operator("exponential")
def exponential(x: Node, rate: float, *, noise: Node) -> Node:
    return -ir.elementwise("log", random.uniform(x.shape, noise)) / rate


@operator("randint.low")
def randint(low: Dim, high: Dim, shape: Sequence[Dim], *, noise: Node) -> Node:
    if high - low <= _FEW_CHOICES:
        return ir.cast(random.uniform(shape, noise) * (high - low), INT64) % (high - low) + low
    bits = ir.full(shape, 0, INT64)
    for part in range(3):
        bits = bits * 2**21 + ir.cast(random.uniform(shape, random.noise_key(noise, part)) * 2**21, INT64)
    return bits % (high - low) + low


@operator("randint")
def randint_below(high: Dim, shape: Sequence[Dim], *, noise: Node) -> Node:
    return randint(0, high, shape, noise=noise)


@operator("randperm")
def randperm(count: Dim, *, noise: Node) -> Node:
    return ir.argsort(random.uniform((count,), noise), count)


@operator("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Node, chance: Node | float | None = None, *, noise: Node) -> Node:
    return random.uniform(x.shape, noise) < operand(x if chance is None else chance, FLOAT32)


@operator("multinomial")
def multinomial(weights: Node, count: Dim, replacement: bool, *, noise: Node) -> Node:
    if replacement:
        require_size((*weights.shape, count), "the table of draws")
        return random.categorical(weights, count, noise)
    # The first arrivals of a race at these rates.
    return ir.argsort(weights / exponential(weights, 1.0, noise=noise), count)


@operator("native_dropout")
def dropout(x: Node, chance: float, train: bool | None, *, noise: Node) -> tuple[Node, Node]:
    if train is False:
        return x, ir.full(x.shape, 1, INT32)
    kept = random.uniform(x.shape, noise) >= chance
    return x * ir.cast(kept, x.dtype) * (1 / (1 - chance) if chance < 1 else 0.0), kept
