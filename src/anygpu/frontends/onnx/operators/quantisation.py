"""Quantising and dequantising, by tensor, by axis or by block."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.casts import cast
from anygpu.frontends.onnx.registry import operator
from anygpu.frontends.onnx.weights import dtype_of
from anygpu.frontends.onnx.widening import takes_any_format
from anygpu.graph import Node, ir, is_one
from anygpu.graph.dtypes import FLOAT32, UINT8, DType, bits_of, format_of, is_float
from anygpu.graph.primitives.quantised import dequantise, plain, quantised, quotient, spread, to_codes

PackedFormat: TypeAlias = Literal[tuple(f"gguf:{name}" for name in ir.GGUF_LAYOUTS)]  # type: ignore[valid-type]


def _along(parameter: Node, x: Node, axis: int) -> Node:
    """A scale or a zero point that is a vector lies along `axis`."""
    if parameter.ndim != 1 or is_one(parameter.size):
        return parameter
    return ir.reshape(parameter, parameter.shape + (1,) * (x.ndim - 1 - ir.normal_axis(axis, x.ndim)))


def _rounded(x: Node, dtype: DType) -> Node:
    return ir.cast(ir.cast(plain(x), dtype), FLOAT32)


@operator("QuantizeLinear")
@operator("com.microsoft.QuantizeLinear")
@takes_any_format
def quantize_linear(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Node:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise InputError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}.")
    working = dtype_of(precision) if precision else x.dtype if x.dtype == scale.dtype else FLOAT32
    working = working if is_float(working) and bits_of(working) == 16 else FLOAT32
    blocks = ir.blocks_along(x, axis, block_size)
    scale = spread(_along(plain(scale), x, axis), x.shape, blocks)
    zero = zero and spread(_along(plain(zero), x, axis), x.shape, blocks)
    steps = _rounded(quotient(_rounded(x, working), _rounded(scale, working)), working)
    if not is_float(dtype):
        return to_codes(steps, zero, dtype)
    return cast(steps if zero is None else steps + zero, to=dtype, saturate=saturate)


@operator("DequantizeLinear")
@operator("com.microsoft.DequantizeLinear")
@takes_any_format
def dequantize_linear(
    x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype if bits_of(scale.dtype) > 8 else FLOAT32
    codes = quantised(x, _along(scale, x, axis), zero and _along(zero, x, axis), ir.blocks_along(x, axis, block_size))
    return ir.cast(dequantise(codes, FLOAT32 if format_of(dtype) else dtype), dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Node) -> tuple[Node, Node, Node]:
    """The range is widened to hold zero. Where that is all it holds, the scale is 1, as in ONNX Runtime."""
    return ir.quantise_dynamically(ir.cast(x, FLOAT32))


@operator("DequantizePacked")
def dequantize_packed(x: Node, *, format: PackedFormat, shape: Sequence[int], output_dtype: DType = FLOAT32) -> Node:
    return ir.dequantise_gguf(x, format.removeprefix("gguf:"), shape, output_dtype)
