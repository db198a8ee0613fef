"""Fourier transforms, and the parts of complex numbers."""

import math
from collections.abc import Sequence

from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.values import Complex, as_complex
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType
from anygpu.graph.expr import Dim


@operator("view_as_real", takes_complex=True)
def view_as_real(x: Complex) -> Node:
    return x.pairs


@operator("view_as_complex", takes_complex=True)
def view_as_complex(x: Node) -> Complex:
    return Complex.of_pairs(x)


@operator("complex", takes_complex=True)
def from_parts(real: Node, imag: Node) -> Complex:
    return Complex(real, imag).mapped(lambda part: ir.broadcast_to(part, ir.broadcast_shapes(real.shape, imag.shape)))


@operator("_conj", "_conj_physical", takes_complex=True)
def conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


@operator("_neg_view")
def negated(x: Node) -> Node:
    return -x


@operator("angle", takes_complex=True)
def angle(x: Node | Complex, *, dtype: DType) -> Node:
    parts = as_complex(x, dtype)
    return ir.elementwise("arctan2", parts.imag, parts.real)


def _transformed(pairs: Node, dims: Sequence[int], inverse: bool, onesided: bool = False) -> Node:
    """An inverse transform divides by the length. Only the last of the `dims` is cut short."""
    for dim in reversed(dims):
        rows = ir.moveaxis(pairs, dim, -2)
        pairs, onesided = ir.moveaxis(ir.fft(rows, int(rows.shape[-2]), inverse, onesided), -2, dim), False
    return pairs


def _scale(lengths: Sequence[Dim], normalisation: int, inverse: bool) -> float:
    """`normalisation` is twice the power of the length that PyTorch divides by."""
    return float(math.prod(map(int, lengths)) ** (inverse - normalisation / 2))


@operator("_fft_r2c", takes_complex=True)
def real_fft(x: Node, dims: Sequence[int], normalisation: int, onesided: bool) -> Complex:
    scale = _scale([x.shape[dim] for dim in dims], normalisation, False)
    return Complex.of_pairs(_transformed(x[..., None], dims, False, onesided) * scale)


@operator("_fft_c2c", takes_complex=True)
def fft(x: Complex, dims: Sequence[int], normalisation: int, forward: bool) -> Complex:
    scale = _scale([x.real.shape[dim] for dim in dims], normalisation, not forward)
    return Complex.of_pairs(_transformed(x.pairs, dims, not forward) * scale)


@operator("_fft_c2r", takes_complex=True)
def inverse_real_fft(x: Complex, dims: Sequence[int], normalisation: int, length: Dim) -> Node:
    *others, last = dims
    rows = ir.inverse_real_fft(ir.moveaxis(_transformed(x.pairs, others, True), last, -2), int(length))
    return ir.moveaxis(rows, -1, last) * _scale([*(x.real.shape[dim] for dim in others), length], normalisation, True)
