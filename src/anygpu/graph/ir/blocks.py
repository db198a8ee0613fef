"""Weights of 2, 4 or 8 bits, with a scale and a zero point for each block in tensors of their own.

Bytes fill from their lowest bits, along the last axis. With 4 bits and blocks of 4, a row is:

    packed  | c1 c0 | c3 c2 | c5 c4 | c7 c6 | ...
    scales  |      s0       |      s1       | ...        value 5 is (c5 - z1) * s1
    zeros   |             z1 z0             | ...
"""

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT32, UINT8, DType
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import constant
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.quantised import dequantise, fields, quantised
from anygpu.graph.shapes import normal_axis

__all__ = ["blocks_along", "dequantise_blocks"]


def blocks_along(x: Node, axis: int, block_size: int) -> tuple[int, ...]:
    """A block's size on each axis. A `block_size` of 0 means that there are no blocks."""
    if block_size < 0:
        raise InputError(f"block_size is {block_size}, but cannot be negative.")
    blocked = normal_axis(axis, x.ndim) if block_size else None
    return tuple(block_size if other == blocked else 1 for other in range(x.ndim))


def dequantise_blocks(
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: int,
    block_size: int,
    axis: int = -1,
    length: int | None = None,
    block_of: Node | None = None,
    dtype: DType = FLOAT32,
) -> Node:
    """The values of the first `length` codes in each row of bytes. Blocks lie along `axis`; a size of 0 is all of it.

    `zeros` are packed like the codes if they are uint8, and are the middle code if left out. `block_of` names each
    code's block, where those of a block are not neighbours. Codes of a dtype such as int4 are already apart.
    """
    is_packed = packed.dtype == UINT8
    codes = (fields(packed, bits) if is_packed else packed)[..., :length]
    if is_packed and zeros is None:
        zeros = constant(2 ** (bits - 1), UINT8)
    elif is_packed and zeros is not None and zeros.dtype == UINT8:
        zeros = fields(zeros, bits)[..., : scales.shape[-1]]
    if block_of is not None:
        scales, block_size = take(scales, block_of, axis), 1
        zeros = take(zeros, block_of, axis) if zeros is not None and zeros.ndim else zeros
    blocks = blocks_along(codes, axis, block_size or int(codes.shape[normal_axis(axis, codes.ndim)]))
    return dequantise(quantised(codes, scales, zeros, blocks, bits if is_packed else None), dtype)
