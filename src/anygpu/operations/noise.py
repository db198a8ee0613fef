"""Random numbers, as a hash of a key, the seeds and the position. The streams are anygpu's own."""

import math
from collections.abc import Sequence

from anygpu.dtypes import FLOAT32, INT32, UINT32
from anygpu.expr import Dim, product
from anygpu.operations.core import Tensor
from anygpu.operations.maths import cast, elementwise, reduce, scan
from anygpu.operations.views import iota, reshape

_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
# With the half that centres each step, this many bits fill a float32 and stay clear of 0 and 1.
_BITS = 23


def noise_key(count: Tensor, salt: Tensor | int) -> Tensor:
    """A uint32 key from a uint32 count of runs or trips, and a number that tells its users apart."""
    return _mixed(_mixed(count + 1) + salt)


def uniform(shape: Sequence[Dim], key: Tensor, seeds: Sequence[int] = ()) -> Tensor:
    for seed in seeds:
        key = _mixed(key + seed % 2**32)
    bits = _mixed(_mixed(cast(iota(product(shape), INT32), UINT32)) + key)
    return reshape((cast(elementwise("right_shift", bits, 32 - _BITS), FLOAT32) + 0.5) / 2**_BITS, shape)


def normal(shape: Sequence[Dim], key: Tensor, seeds: Sequence[int] = ()) -> Tensor:
    radius, turn = (uniform(shape, key, (*seeds, draw)) for draw in (1, 2))
    return elementwise("sqrt", -2 * elementwise("log", radius)) * elementwise("cos", 2 * math.pi * turn)


def categorical(weights: Tensor, count: Dim, key: Tensor, seeds: Sequence[int] = ()) -> Tensor:
    """`count` int32 draws from each row of weights."""
    totals = scan("sum", weights, -1)[..., None, :]
    draws = uniform((*weights.shape[:-1], count, 1), key, seeds) * totals[..., -1:]
    return reduce("sum", cast(totals[..., :-1] < draws, INT32), -1)


def _mixed(x: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        x = (x ^ elementwise("right_shift", x, 15)) * multiplier
    return x ^ elementwise("right_shift", x, 16)
