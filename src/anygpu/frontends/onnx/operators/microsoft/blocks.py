"""ONNX Runtime's operators on weights of 2, 4 or 8 bits, with a scale for each block."""

from typing import Literal, TypeAlias

from anygpu.errors import InputError, UnsupportedError
from anygpu.frontends.onnx.registry import operator
from anygpu.frontends.onnx.widening import takes_any_format
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, UINT8, format_of
from anygpu.graph.expr import Dim, ceil_div
from anygpu.graph.primitives.quantised import fields

Bits: TypeAlias = Literal[2, 4, 8]


def _rows(x: Node, what: str, rows: int, length: Dim) -> Node:
    if x.size != rows * length:
        raise InputError(f"{what} has shape {x.shape}, but needs {rows} rows of {length}.")
    return ir.reshape(x, (rows, length))


def packed_bytes(x: Node) -> Node:
    if x.dtype != UINT8:
        raise UnsupportedError(f"the weights must be packed in uint8, not {x.dtype}.")
    return x


def from_cuda_order(packed: Node, bits: int, interleaved: bool) -> Node:
    """Rows of bytes in their plain order, from the order in which CUTLASS's threads load them.

    A row's codes go in groups of 128 bits, or four words. Word i has pairs i, i + 4, i + 8 and so on of its group:
    first all their even codes, and then the odd ones. If `interleaved`, 16 / bits rows take turns, 64 codes at a time.
    """
    pairs, rows = 16 // bits, 16 // bits if interleaved else 1
    stretch = 8 * bits if interleaved else 16
    if packed.shape[-1] % stretch != 0 or packed.shape[-2] % rows != 0:
        raise InputError(f"weights of shape {packed.shape} do not fill the tiles of CUDA's prepacked layout.")
    codes = ir.reshape(fields(packed, bits), (-1, packed.shape[-1] // stretch, rows, stretch // 16, 4, 2, pairs))
    codes = ir.reshape(ir.transpose(codes, (0, 2, 1, 3, 6, 4, 5)), (*packed.shape, 8 // bits))
    return sum((codes[..., i] * 2 ** (i * bits) for i in range(1, 8 // bits)), codes[..., 0])


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Node,
    b: Node,
    scales: Node,
    zeros: Node | None = None,
    group_of: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0, 1, 2] = 0,
) -> Node:
    """`accuracy_level` only permits less precision than the float32 that is used here."""
    if block_size < 1 or block_size * bits % 8:
        raise InputError(f"a block of {block_size} codes of {bits} bits does not fill whole bytes.")
    blocks = ceil_div(K, block_size)
    packed, scales = _rows(packed_bytes(b), "B", N, blocks * block_size * bits // 8), _rows(scales, "scales", N, blocks)
    if weight_prepacked:
        packed = from_cuda_order(packed, bits, interleaved=weight_prepacked == 1)
    if zeros is not None:
        zeros = _rows(zeros, "zero_points", N, ceil_div(blocks * bits, 8) if zeros.dtype == UINT8 else blocks)
    block_of = None if group_of is None else group_of[:K]
    weights = ir.dequantise_blocks(
        packed, scales, zeros, bits=bits, block_size=block_size, length=K, block_of=block_of, dtype=a.dtype
    )
    y = ir.matmul(a, ir.transpose(weights))
    return y if bias is None else y + bias


@operator("com.microsoft.GatherBlockQuantized")
@takes_any_format
def gather_block_quantized(
    data: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    dtype = FLOAT32 if format_of(scales.dtype) else scales.dtype
    table = ir.dequantise_blocks(data, scales, zeros, bits=bits, block_size=block_size, axis=quantize_axis, dtype=dtype)
    return ir.cast(ir.take(table, indices, gather_axis), scales.dtype)
