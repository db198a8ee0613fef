"""Fourier transforms. A signal is (..., length, parts): one part if it is real, and real and imaginary if not.

A short transform is one matrix product, which suits a GPU. A longer one is factorised into short ones, and a long
prime one is restated as a convolution (Bluestein's algorithm).
"""

import functools
import math

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.budget import require_table
from anygpu.graph.dtypes import FLOAT16, FLOAT32, Array, DType
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import constant
from anygpu.graph.primitives.elementwise import cast
from anygpu.graph.primitives.joins import pad
from anygpu.graph.primitives.products import matmul
from anygpu.graph.primitives.views import flip, moveaxis, reshape

__all__ = ["fft", "inverse_real_fft"]

# The matrix of a complex transform this long takes 4 MB.
_LONGEST_DIRECT = 512


def fft(x: Node, length: int, inverse: bool = False, onesided: bool = False) -> Node:
    """x is cut or padded to `length`. With `onesided`, only the first length // 2 + 1 bins come back."""
    result = _transformed(_fitted(x, length, length), length, 1 if inverse else -1, _bins(length, onesided))
    return cast(result / length if inverse else result, x.dtype)


def inverse_real_fft(x: Node, length: int) -> Node:
    """The real signal (..., length) whose spectrum begins with x."""
    half = _fitted(x, length, _bins(length, True))
    # A bin stands for its mirror image too, unless it is its own.
    shares = np.where(2 * np.arange(int(half.shape[-2])) % length, 2, 1)[:, None] / length
    return cast(_transformed(half * constant(shares, half.dtype), length, 1, length)[..., 0], x.dtype)


def _bins(length: int, onesided: bool) -> int:
    return length // 2 + 1 if onesided else length


def _fitted(x: Node, length: int, most: int) -> Node:
    if length < 1:
        raise InputError(f"a Fourier transform cannot have length {length}.")
    if length > _LONGEST_DIRECT:
        # Bluestein's algorithm takes up to four times the length, in two parts.
        require_table(length, 8)
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or x.dtype.kind != "f":
        raise InputError(f"a signal needs a last axis of 1 or 2 floats, but is {x.dtype} of shape {x.shape}.")
    return cast(x, FLOAT32 if x.dtype == FLOAT16 else x.dtype)[..., :most, :]


def _transformed(x: Node, length: int, sign: int, bins: int) -> Node:
    """The first bins of the unscaled transform. Zeros stand for what x lacks of the length."""
    batch, given, parts = x.shape[:-2], int(x.shape[-2]), int(x.shape[-1])
    if length <= _LONGEST_DIRECT:
        matrix = _matrix(given, parts, length, sign, bins, x.dtype)
        return reshape(matmul(reshape(x, (*batch, given * parts)), matrix), (*batch, bins, 2))
    rows = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
    if rows == 1:
        return _by_convolution(x, length, sign, bins)
    columns = length // rows
    x = pad(x, [(0, 0)] * len(batch) + [(0, length - given), (0, 0)])
    x = _transformed(moveaxis(reshape(x, (*batch, rows, columns, parts)), -2, -3), rows, sign, rows)
    x = _times(x, _roots(np.outer(np.arange(columns), np.arange(rows)) * sign, length))
    x = _transformed(moveaxis(x, -2, -3), columns, sign, -(-bins // rows))
    return reshape(moveaxis(x, -2, -3), (*batch, x.shape[-2] * rows, 2))[..., :bins, :]


def _by_convolution(x: Node, length: int, sign: int, bins: int) -> Node:
    """Since 2jk = j^2 + k^2 - (k - j)^2, the transform is a convolution with a chirp, between products with one."""
    room = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2 * sign, 2 * length)
    around = np.concatenate([chirp, np.zeros(room - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transformed(_times(x, chirp[: int(x.shape[-2])]), room, -1, room)
    return _times(_transformed(_times(spectrum, np.fft.fft(around) / room), room, 1, bins), chirp[:bins])


def _roots(powers: Array, period: int) -> Array:
    """exp(2 pi i powers / period), exactly at the quarter turns."""
    powers = powers % period
    roots = np.exp(powers * (2j * np.pi / period))
    return np.where(4 * powers % period, roots, roots.round())


@functools.lru_cache(maxsize=8)
def _matrix(given: int, parts: int, length: int, sign: int, bins: int, dtype: DType) -> Node:
    roots = _roots(np.outer(np.arange(given), np.arange(bins)) * sign, length)
    return constant(_parts(np.stack([roots, 1j * roots][:parts], 1)).reshape(given * parts, 2 * bins), dtype)


def _parts(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1)


def _times(x: Node, factors: Array) -> Node:
    if x.shape[-1] == 1:
        return x * constant(_parts(factors), x.dtype)
    crossed = constant(factors.imag[..., None] * [-1, 1], x.dtype)
    return x * constant(factors.real[..., None], x.dtype) + flip(x, -1) * crossed
