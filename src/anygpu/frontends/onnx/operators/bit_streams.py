"""Pack and Unpack. A group of codes is a number of up to 63 bits, which is computed on in limbs of 16."""

import math
from typing import Literal

from onnx import TensorProto

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import one_size
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32, UINT8, UINT32, bits_of
from anygpu.graph.expr import ceil_div
from anygpu.graph.primitives.quantised import fields

_LIMB = 16


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return 2**bits, 1, bits
    if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size * math.log2(radix) < 63:
        return radix, group_size, (radix**group_size - 1).bit_length()
    raise InputError("give either bits in 1..8, or a radix in 2..256 and a group_size whose groups fit in int64.")


def _shifted(x: Node, bits: Node | int) -> Node:
    return ir.elementwise("right_shift", x, bits)


@operator("Pack")
def pack(
    x: Node,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: Literal[2, 12] = 2,
    radix: int | None = None,
) -> Node:
    radix, size, width = _grouping(bits, radix, group_size)
    dtype = UINT8 if output_type == TensorProto.UINT8 else UINT32
    rows = ir.cast(ir.moveaxis(x, axis, -1), INT32)
    *outer, count = rows.shape
    groups = ceil_div(count, size)
    words = ceil_div(groups * width, bits_of(dtype))
    if x.size == 0:
        return ir.moveaxis(ir.full((*outer, words), 0, dtype), -1, axis)
    rows = ir.pad(rows, [(0, 0)] * len(outer) + [(0, groups * size - count)])
    limbs = [ir.full((*outer, groups), 0, INT32)] * -(-width // _LIMB)
    for place in reversed(range(size)):
        carry = rows[..., place::size]
        for number, limb in enumerate(limbs):
            total = limb * radix + carry
            limbs[number], carry = total & (2**_LIMB - 1), _shifted(total, _LIMB)
    table = ir.reshape(ir.stack(limbs, -1), (*outer, groups * len(limbs)))
    position = ir.reshape(ir.iota(words * bits_of(dtype), INT32), (words, bits_of(dtype)))
    group, within = position / width, position % width
    holder = ir.take(table, ir.minimum(group, groups - 1) * len(limbs) + within / _LIMB, -1, trusted=True)
    stream = ir.cast(ir.where(group < groups, _shifted(holder, within % _LIMB) & 1, 0), UINT32)
    packed = ir.reduce("sum", ir.elementwise("left_shift", stream, ir.iota(bits_of(dtype), UINT32)), -1)
    return ir.moveaxis(ir.cast(packed, dtype), -1, axis)


@operator("Unpack")
def unpack(
    x: Node,
    count: Node,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Node:
    radix, size, width = _grouping(bits, radix, group_size)
    rows, length = ir.moveaxis(x, axis, -1), one_size(count, "count")
    outer, groups = rows.shape[:-1], ceil_div(length, size)
    if length < 0 or rows.shape[-1] != ceil_div(groups * width, bits_of(x.dtype)):
        raise InputError(f"{rows.shape[-1]} words of {x.dtype} do not hold a count of {length}.")
    if x.size == 0:
        return ir.moveaxis(ir.full((*outer, length), 0, UINT8), -1, axis)
    stream = fields(rows, 8)
    starts = ir.iota(groups, INT32) * width
    limbs = [_limb(stream, starts + first, min(_LIMB, width - first)) for first in range(0, width, _LIMB)]
    codes = []
    for _ in range(size):
        remainder = ir.constant(0, INT32)
        for number in reversed(range(len(limbs))):
            total = remainder * 2**_LIMB + limbs[number]
            limbs[number], remainder = total / radix, total % radix
        codes.append(ir.cast(remainder, UINT8))
    return ir.moveaxis(ir.reshape(ir.stack(codes, -1), (*outer, groups * size))[..., :length], -1, axis)


def _limb(stream: Node, starts: Node, bits: int) -> Node:
    """The numbers that begin at these bits of a row of bytes."""
    total = ir.constant(0, INT32)
    for byte in range(-(-(bits + 7) // 8)):
        places = ir.minimum(starts / 8 + byte, stream.shape[-1] - 1)
        total += ir.cast(ir.take(stream, places, -1, trusted=True), INT32) * (1 << 8 * byte)
    return _shifted(total, starts % 8) & ((1 << bits) - 1)
