"""Random numbers, as a hash of a key, the seeds and the position. The streams are anygpu's own.

A model with random operators has three uint32 words of state, and a run adds 1 to each. The first counts the runs since
loading, and is all that an operator with a seed reads. The others read the last two, which whoever runs it draws.
"""

import math
from collections.abc import Sequence

import numpy as np

from anygpu.graph.dtypes import FLOAT32, INT32, UINT32, Array
from anygpu.graph.expr import Dim, product
from anygpu.graph.names import NoiseName
from anygpu.graph.node import Node
from anygpu.graph.primitives.elementwise import cast, elementwise, iota
from anygpu.graph.primitives.reductions import reduce, scan
from anygpu.graph.primitives.views import reshape

# The name of that state. A jit function has one for each call of a model, with a number after it.
NOISE = NoiseName("noise")

_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
# With the half that centres each step, this many bits fill a float32 and stay clear of 0 and 1.
_BITS = 23


def is_noise(name: str) -> bool:
    return isinstance(name, NoiseName)


def first_noise(count: int = 0, stream: int = 0) -> Array:
    """The words before any are drawn. An export's example is computed from them."""
    return np.array([count, stream, 0], UINT32)


def noise_key(words: Node, salt: Node | int) -> Node:
    """Other words for each `salt`, which tells nodes or trips apart."""
    return _mixed(_mixed(words + 1) + salt)


def uniform(shape: Sequence[Dim], key: Node, seeds: Sequence[int] = ()) -> Node:
    """`key` is the three words, or a single one that is a seed itself."""
    return _uniform(shape, _seeded(key, seeds))


def normal(shape: Sequence[Dim], key: Node, seeds: Sequence[int] = ()) -> Node:
    radius, turn = (_uniform(shape, [_mixed(word + draw) for word in _seeded(key, seeds)]) for draw in (1, 2))
    return elementwise("sqrt", -2 * elementwise("log", radius)) * elementwise("cos", 2 * math.pi * turn)


def categorical(weights: Node, count: Dim, key: Node, seeds: Sequence[int] = ()) -> Node:
    """`count` int32 draws from each row of weights."""
    totals = scan("sum", weights, -1)[..., None, :]
    draws = uniform((*weights.shape[:-1], count, 1), key, seeds) * totals[..., -1:]
    return reduce("sum", cast(totals[..., :-1] < draws, INT32), -1)


def _seeded(key: Node, seeds: Sequence[int]) -> list[Node]:
    """The words that decide the numbers. One would not do without a seed: among 100,000 runs, two would share it."""
    if key.ndim and not seeds:
        return [key[1], key[2]]
    word = key[0] if key.ndim else key
    for seed in seeds:
        word = _mixed(word + seed % 2**32)
    return [word]


def _uniform(shape: Sequence[Dim], words: Sequence[Node]) -> Node:
    bits = _mixed(cast(iota(product(shape), INT32), UINT32))
    for word in words:
        bits = _mixed(bits + word)
    return reshape((cast(elementwise("right_shift", bits, 32 - _BITS), FLOAT32) + 0.5) / 2**_BITS, shape)


def _mixed(x: Node) -> Node:
    for multiplier in _MULTIPLIERS:
        x = (x ^ elementwise("right_shift", x, 15)) * multiplier
    return x ^ elementwise("right_shift", x, 16)
