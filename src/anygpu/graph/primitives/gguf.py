"""GGUF's block formats, apart from those that need large codebooks.

Each decoder takes the bytes as one row for each block. Its diagram gives the fields in order with their sizes in bytes,
and then a value. `d` and `m` are float16, `q` is a code, and `s` and `t` are small integers that several codes share.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT8, INT32, DType
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import constant
from anygpu.graph.primitives.elementwise import bit_cast, cast, elementwise
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.joins import concat
from anygpu.graph.primitives.quantised import dequantise, quantised, spread
from anygpu.graph.primitives.views import reshape

__all__ = ["GGUF_LAYOUTS"]

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Parts(NamedTuple):
    """A value is (code - zero) * scale + offset. A row's scales and offsets share its codes out evenly."""

    codes: Node
    bits: int
    scales: Node
    zero: int = 0
    offsets: Node | None = None


class Layout(NamedTuple):
    """A block holds so many values in so many bytes."""

    values: int
    length: int
    decode: Callable[[Node], _Parts]


def _number(rows: Node, start: int, dtype: DType = FLOAT16) -> Node:
    data = [cast(rows[:, start + i : start + i + 1], INT32) for i in range(dtype.itemsize)]
    word = sum((elementwise("left_shift", byte, 8 * i) for i, byte in enumerate(data[1:], 1)), data[0])
    return cast(bit_cast(cast(word, np.dtype(f"i{dtype.itemsize}")), dtype), FLOAT32)


def _planes(data: Node, bits: int, run: int) -> Node:
    """Each run of bytes gives its lowest fields first. With 4 bits and runs of 16: | q16 q0 | q17 q1 | ... |."""
    runs = reshape(data, (data.shape[0], -1, run))
    planes = [elementwise("right_shift", runs, start) & (2**bits - 1) for start in range(0, 8, bits)]
    return reshape(concat(planes, -1), (data.shape[0], -1))


def _looked_up(codes: Node, values: Sequence[int]) -> Node:
    return take(constant(values, INT8), codes, trusted=True)


def _five_bits(rows: Node, start: int) -> Node:
    return _planes(rows[:, start + 4 :], 4, 16) + 16 * _planes(rows[:, start : start + 4], 1, 1)


def _q2_k(rows: Node) -> _Parts:
    factors = _planes(rows[:, :16], 4, 16)
    scales, offsets = _number(rows, 80) * factors[:, :16], -_number(rows, 82) * factors[:, 16:]
    return _Parts(_planes(rows[:, 16:80], 2, 32), 2, scales, offsets=offsets)


def _q3_k(rows: Node) -> _Parts:
    factors = cast(_planes(rows[:, 96:104], 4, 8) + 16 * _planes(rows[:, 104:108], 2, 4), FLOAT32) - 32
    codes = _planes(rows[:, 32:96], 2, 32) + 4 * _planes(rows[:, :32], 1, 32)
    return _Parts(codes, 4, _number(rows, 108) * factors, 4)


def _with_six_bit_factors(rows: Node, codes: Node, bits: int) -> _Parts:
    """The last four scales and offsets have their top two bits above the first four."""
    nibbles = _planes(rows[:, 12:16], 4, 4)
    scales, offsets = (
        concat([first & 63, low + first / 64 * 16], 1)
        for first, low in ((rows[:, 4:8], nibbles[:, :4]), (rows[:, 8:12], nibbles[:, 4:]))
    )
    return _Parts(codes, bits, _number(rows, 0) * scales, offsets=-_number(rows, 2) * offsets)


def _q5_k(rows: Node) -> _Parts:
    return _with_six_bit_factors(rows, _planes(rows[:, 48:], 4, 32) + 16 * _planes(rows[:, 16:48], 1, 32), 8)


def _q6_k(rows: Node) -> _Parts:
    codes = _planes(rows[:, :128], 4, 64) + 16 * _planes(rows[:, 128:192], 2, 32)
    return _Parts(codes, 8, _number(rows, 208) * cast(rows[:, 192:208], INT8), 32)


def _iq4_nl(rows: Node) -> _Parts:
    return _Parts(_looked_up(_planes(rows[:, 2:], 4, 16), NON_LINEAR), 8, _number(rows, 0))


def _iq4_xs(rows: Node) -> _Parts:
    factors = cast(_planes(rows[:, 4:8], 4, 1) + 16 * _planes(rows[:, 2:4], 2, 1), FLOAT32) - 32
    return _Parts(_looked_up(_planes(rows[:, 8:], 4, 16), NON_LINEAR), 8, _number(rows, 0) * factors)


def _mxfp4(rows: Node) -> _Parts:
    halves = constant([2.0 ** (code - 128) for code in range(256)], FLOAT32)
    scales = take(halves, rows[:, :1], trusted=True)
    return _Parts(_looked_up(_planes(rows[:, 1:], 4, 16), _TWICE_FLOAT4), 8, scales)


GGUF_LAYOUTS = {
    # | d 2 | q 16 |                                        d * (q - 8)
    "q4_0": Layout(32, 18, lambda rows: _Parts(_planes(rows[:, 2:], 4, 16), 4, _number(rows, 0), 8)),
    # | d 2 | m 2 | q 16 |                                  d * q + m
    "q4_1": Layout(32, 20, lambda rows: _Parts(_planes(rows[:, 4:], 4, 16), 4, _number(rows, 0), 0, _number(rows, 2))),
    # | d 2 | q high 4 | q low 16 |                         d * (q - 16)
    "q5_0": Layout(32, 22, lambda rows: _Parts(_five_bits(rows, 2), 8, _number(rows, 0), 16)),
    # | d 2 | m 2 | q high 4 | q low 16 |                   d * q + m
    "q5_1": Layout(32, 24, lambda rows: _Parts(_five_bits(rows, 4), 8, _number(rows, 0), 0, _number(rows, 2))),
    # | d 2 | q 32 |                                        d * q
    "q8_0": Layout(32, 34, lambda rows: _Parts(cast(rows[:, 2:], INT8), 8, _number(rows, 0))),
    # | d 2 | unused sum 2 | q 32 |                         d * q
    "q8_1": Layout(32, 36, lambda rows: _Parts(cast(rows[:, 4:], INT8), 8, _number(rows, 0))),
    # | s and t 16 | q 64 | d 2 | m 2 |                     d * s * q - m * t, 16 codes to an s
    "q2_k": Layout(256, 84, _q2_k),
    # | q high 32 | q low 64 | s low 8 | s high 4 | d 2 |   d * (s - 32) * (q - 4), 16 codes to an s
    "q3_k": Layout(256, 110, _q3_k),
    # | d 2 | m 2 | s and t 12 | q 128 |                    d * s * q - m * t, 32 codes to an s
    "q4_k": Layout(256, 144, lambda rows: _with_six_bit_factors(rows, _planes(rows[:, 16:], 4, 32), 4)),
    # | d 2 | m 2 | s and t 12 | q high 32 | q low 128 |    d * s * q - m * t, 32 codes to an s
    "q5_k": Layout(256, 176, _q5_k),
    # | q low 128 | q high 64 | s 16 | d 2 |                d * s * (q - 32), 16 codes to an s
    "q6_k": Layout(256, 210, _q6_k),
    # | float32 d 4 | q 256 | unused sums 32 |              d * q
    "q8_k": Layout(256, 292, lambda rows: _Parts(cast(rows[:, 4:260], INT8), 8, _number(rows, 0, FLOAT32))),
    # | d 2 | q 16 |                                        d * NON_LINEAR[q]
    "iq4_nl": Layout(32, 18, _iq4_nl),
    # | d 2 | s high 2 | s low 4 | q 128 |                  d * (s - 32) * NON_LINEAR[q], 32 codes to an s
    "iq4_xs": Layout(256, 136, _iq4_xs),
    # | q 64 | d 2 |                                        d * (q - 1)
    "tq2_0": Layout(256, 66, lambda rows: _Parts(_planes(rows[:, :64], 2, 32), 2, _number(rows, 64), 1)),
    # | s 1 | q 16 |                                        2 ** (s - 128) * _TWICE_FLOAT4[q]
    "mxfp4": Layout(32, 17, _mxfp4),
    # | d 2 | q 16 |                                        d * (2 * q - 1)
    "q1_0": Layout(128, 18, lambda rows: _Parts(2 * _planes(rows[:, 2:], 1, 1), 2, _number(rows, 0), 1)),
    # | d 2 | q 16 |                                        d * (q - 1)
    "q2_0": Layout(64, 18, lambda rows: _Parts(_planes(rows[:, 2:], 2, 1), 2, _number(rows, 0), 1)),
}


def decoded(data: Node, layout: str, shape: Sequence[int]) -> Node:
    """The float32 tensor that some bytes hold. Blocks lie along its last axis."""
    values, length, decode = GGUF_LAYOUTS[layout]
    parts = decode(reshape(data, (-1, length)))
    blocks = (1,) * (len(shape) - 1) + (values // int(parts.scales.shape[1]),)
    scales, zero = reshape(parts.scales, (*shape[:-1], -1)), constant(parts.zero, INT32)
    y = dequantise(quantised(reshape(parts.codes, shape), scales, zero, blocks, parts.bits))
    if parts.offsets is not None:
        y += spread(reshape(parts.offsets, scales.shape), y.shape, blocks)
    return y
