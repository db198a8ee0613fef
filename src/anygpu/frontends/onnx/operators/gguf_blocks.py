"""DequantizePacked: GGUF's block formats, apart from those that need large codebooks.

Each decoder takes the bytes as one row for each block.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from anygpu.graph.ir.quantised import dequantise, quantised, spread

Name: TypeAlias = Literal[
    "gguf:q4_0",
    "gguf:q4_1",
    "gguf:q5_0",
    "gguf:q5_1",
    "gguf:q8_0",
    "gguf:q8_1",
    "gguf:q2_k",
    "gguf:q3_k",
    "gguf:q4_k",
    "gguf:q5_k",
    "gguf:q6_k",
    "gguf:q8_k",
    "gguf:iq4_nl",
    "gguf:iq4_xs",
    "gguf:tq2_0",
    "gguf:mxfp4",
    "gguf:q1_0",
    "gguf:q2_0",
]

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Parts(NamedTuple):
    """A value is (code - zero) * scale + offset. A row's scales and offsets share its codes out evenly."""

    codes: Node
    bits: int
    scales: Node
    zero: int = 0
    offsets: Node | None = None


def _number(rows: Node, start: int, dtype: DType = FLOAT16) -> Node:
    data = [ir.cast(rows[:, start + i : start + i + 1], INT32) for i in range(dtype.itemsize)]
    word = sum((ir.elementwise("left_shift", byte, 8 * i) for i, byte in enumerate(data[1:], 1)), data[0])
    return ir.cast(ir.bit_cast(ir.cast(word, np.dtype(f"i{dtype.itemsize}")), dtype), FLOAT32)


def _planes(data: Node, bits: int, run: int) -> Node:
    """Each run of bytes gives its lowest fields first, and then its next ones."""
    runs = ir.reshape(data, (data.shape[0], -1, run))
    planes = [ir.elementwise("right_shift", runs, start) & (2**bits - 1) for start in range(0, 8, bits)]
    return ir.reshape(ir.concat(planes, -1), (data.shape[0], -1))


def _looked_up(codes: Node, values: Sequence[int]) -> Node:
    return ir.take(ir.constant(values, INT8), codes, trusted=True)


def _five_bits(rows: Node, start: int) -> Node:
    return _planes(rows[:, start + 4 :], 4, 16) + 16 * _planes(rows[:, start : start + 4], 1, 1)


def _q2_k(rows: Node) -> _Parts:
    factors = _planes(rows[:, :16], 4, 16)
    scales, offsets = _number(rows, 80) * factors[:, :16], -_number(rows, 82) * factors[:, 16:]
    return _Parts(_planes(rows[:, 16:80], 2, 32), 2, scales, offsets=offsets)


def _q3_k(rows: Node) -> _Parts:
    factors = ir.cast(_planes(rows[:, 96:104], 4, 8) + 16 * _planes(rows[:, 104:108], 2, 4), FLOAT32) - 32
    codes = _planes(rows[:, 32:96], 2, 32) + 4 * _planes(rows[:, :32], 1, 32)
    return _Parts(codes, 4, _number(rows, 108) * factors, 4)


def _with_six_bit_factors(rows: Node, codes: Node, bits: int) -> _Parts:
    """The last four scales and offsets have their top two bits above the first four."""
    nibbles = _planes(rows[:, 12:16], 4, 4)
    scales, offsets = (
        ir.concat([first & 63, low + first / 64 * 16], 1)
        for first, low in ((rows[:, 4:8], nibbles[:, :4]), (rows[:, 8:12], nibbles[:, 4:]))
    )
    return _Parts(codes, bits, _number(rows, 0) * scales, offsets=-_number(rows, 2) * offsets)


def _q5_k(rows: Node) -> _Parts:
    return _with_six_bit_factors(rows, _planes(rows[:, 48:], 4, 32) + 16 * _planes(rows[:, 16:48], 1, 32), 8)


def _q6_k(rows: Node) -> _Parts:
    codes = _planes(rows[:, :128], 4, 64) + 16 * _planes(rows[:, 128:192], 2, 32)
    return _Parts(codes, 8, _number(rows, 208) * ir.cast(rows[:, 192:208], INT8), 32)


def _iq4_xs(rows: Node) -> _Parts:
    factors = ir.cast(_planes(rows[:, 4:8], 4, 1) + 16 * _planes(rows[:, 2:4], 2, 1), FLOAT32) - 32
    return _Parts(_looked_up(_planes(rows[:, 8:], 4, 16), _NON_LINEAR), 8, _number(rows, 0) * factors)


def _mxfp4(rows: Node) -> _Parts:
    halves = ir.constant([2.0 ** (code - 128) for code in range(256)], FLOAT32)
    scales = ir.take(halves, rows[:, :1], trusted=True)
    return _Parts(_looked_up(_planes(rows[:, 1:], 4, 16), _TWICE_FLOAT4), 8, scales)


# The values and the bytes of a block, and its decoder.
LAYOUTS: dict[Name, tuple[int, int, Callable[[Node], _Parts]]] = {
    "gguf:q4_0": (32, 18, lambda rows: _Parts(_planes(rows[:, 2:], 4, 16), 4, _number(rows, 0), 8)),
    "gguf:q4_1": (32, 20, lambda rows: _Parts(_planes(rows[:, 4:], 4, 16), 4, _number(rows, 0), 0, _number(rows, 2))),
    "gguf:q5_0": (32, 22, lambda rows: _Parts(_five_bits(rows, 2), 8, _number(rows, 0), 16)),
    "gguf:q5_1": (32, 24, lambda rows: _Parts(_five_bits(rows, 4), 8, _number(rows, 0), 0, _number(rows, 2))),
    "gguf:q8_0": (32, 34, lambda rows: _Parts(ir.cast(rows[:, 2:], INT8), 8, _number(rows, 0))),
    "gguf:q8_1": (32, 36, lambda rows: _Parts(ir.cast(rows[:, 4:], INT8), 8, _number(rows, 0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda rows: _with_six_bit_factors(rows, _planes(rows[:, 16:], 4, 32), 4)),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda rows: _Parts(ir.cast(rows[:, 4:260], INT8), 8, _number(rows, 0, FLOAT32))),
    "gguf:iq4_nl": (
        32,
        18,
        lambda rows: _Parts(_looked_up(_planes(rows[:, 2:], 4, 16), _NON_LINEAR), 8, _number(rows, 0)),
    ),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (256, 66, lambda rows: _Parts(_planes(rows[:, :64], 2, 32), 2, _number(rows, 64), 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:q1_0": (128, 18, lambda rows: _Parts(2 * _planes(rows[:, 2:], 1, 1), 2, _number(rows, 0), 1)),
    "gguf:q2_0": (64, 18, lambda rows: _Parts(_planes(rows[:, 2:], 2, 1), 2, _number(rows, 0), 1)),
}


@operator("DequantizePacked")
def dequantize_packed(x: Node, *, format: Name, shape: Sequence[int], output_dtype: DType = FLOAT32) -> Node:
    values, length, decode = LAYOUTS[format]
    if not shape or min(shape) < 0 or shape[-1] % values:
        raise InputError(f"shape {tuple(shape)} must end in a multiple of {values}, the size of a block.")
    count = math.prod(shape) // values
    if x.dtype != UINT8 or x.shape != (count * length,):
        raise InputError(f"shape {tuple(shape)} takes {count * length} bytes, but the input is {x.dtype} {x.shape}.")
    if not count:
        return ir.full(shape, 0, output_dtype)
    parts = decode(ir.reshape(x, (count, length)))
    blocks = (1,) * (len(shape) - 1) + (values // int(parts.scales.shape[1]),)
    scales, zero = ir.reshape(parts.scales, (*shape[:-1], -1)), ir.constant(parts.zero, INT32)
    y = dequantise(quantised(ir.reshape(parts.codes, shape), scales, zero, blocks, parts.bits))
    if parts.offsets is not None:
        y += spread(ir.reshape(parts.offsets, scales.shape), y.shape, blocks)
    return ir.cast(y, output_dtype)
