"""Matrix products and attention."""

import math
from typing import Any

from anygpu.errors import UnsupportedError
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.values import Complex, Scalar, as_complex, operand, widened
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32, DType


@operator("mm", "bmm", "matmul", "mv", "dot", takes_half=True, takes_complex=True)
def matmul(a: Any, b: Any, *, dtype: DType) -> Node | Complex:
    if not isinstance(a, Complex):
        return ir.matmul(a, b)
    b = as_complex(b, dtype)
    real = ir.matmul(a.real, b.real) - ir.matmul(a.imag, b.imag)
    return Complex(real, ir.matmul(a.real, b.imag) + ir.matmul(a.imag, b.real))


@operator("linear", takes_half=True)
def linear(x: Node, weights: Node, bias: Node | None) -> Node:
    product = ir.matmul(x, ir.transpose(weights))
    return product if bias is None else product + bias


@operator("bilinear")
def bilinear(a: Node, b: Node, weights: Node, bias: Node | None) -> Node:
    product = ir.einsum("...i,oij,...j->...o", a, weights, b)
    return product if bias is None else product + bias


@operator("addmm", "addmv", "baddbmm", takes_half=True)
def addmm(addend: Node, a: Node, b: Node, beta: Scalar, alpha: Scalar, *, dtype: DType) -> Node:
    """With a `beta` of 0, not even a NaN in the addend counts."""
    product = widened(ir.matmul(a, b)) * operand(alpha, dtype)
    return product if isinstance(beta, int | float) and beta == 0 else product + widened(addend) * operand(beta, dtype)


@operator("addbmm")
def addbmm(addend: Node, a: Node, b: Node, beta: Scalar, alpha: Scalar, *, dtype: DType) -> Node:
    """The batch joins the depth."""
    depth = a.shape[0] * a.shape[2]
    rows, columns = ir.reshape(ir.moveaxis(a, 0, 1), (a.shape[1], depth)), ir.reshape(b, (depth, b.shape[2]))
    return addmm(addend, rows, columns, beta, alpha, dtype=dtype)


@operator("_int_mm")
def integer_matmul(a: Node, b: Node) -> Node:
    return ir.matmul(ir.cast(a, INT32), ir.cast(b, INT32))


@operator("_grouped_mm", takes_half=True)
def grouped_matmul(x: Node, weights: Node, ends: Node | None, bias: Node | None, out_dtype: object) -> Node:
    """Rows up to each of the `ends` go to one of the matrices, as in a mixture of experts."""
    if bias is not None or weights.ndim != 3 or x.ndim != (3 if ends is None else 2):
        raise UnsupportedError("it has a bias, or groups along another axis than the rows.")
    if ends is None:
        return ir.matmul(x, weights)
    chosen = ir.reduce("sum", ir.cast(ir.iota(x.shape[0], INT32)[:, None] >= ends[:-1], INT32), 1)
    return ir.expert_product(x, ir.moveaxis(weights, 1, 2), chosen)


@operator("scaled_dot_product_attention", takes_half=True)
def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    """A query that is hidden from every key gives zeros."""
    if dropout:
        raise UnsupportedError("attention has dropout, which is for training. Call the module's eval() first.")
    if mask is not None:
        mask = _needed(mask) if mask.dtype == BOOL else ir.cast(mask, query.dtype)
    masks = [] if mask is None else [mask]
    masks += ir.causal_masks(query.shape[-2], key.shape[-2], 0) if is_causal else []
    scale = 1 / math.sqrt(int(query.shape[-1]) or 1) if scale is None else scale
    if enable_gqa and query.ndim == 4 and key.shape[1] == value.shape[1]:
        return ir.grouped_attention(query, key, value, scale, masks)
    if enable_gqa:
        key, value = (_repeated_heads(x, int(query.shape[-3])) for x in (key, value))
    return ir.attention(query, key, value, scale, list(map(ir.Mask, masks)), zero_empty=mask is not None)


def _needed(mask: Node) -> Node | None:
    """The smallest mask that broadcasts to this one, or None if it hides nothing.

    While they are traced, the models of transformers build a whole mask where they would otherwise pass none.
    """
    if mask.is_constant and ir.value_of(mask).all():
        return None
    if mask.is_a(ir.Broadcast):
        return _needed(mask.inputs[0])
    if mask.is_a(ir.View):
        return None if _needed(mask.inputs[0]) is None else mask
    if mask.primitive.label == "and":
        first, second = map(_needed, mask.inputs)
        return second if first is None else first if second is None else first & second
    if mask.primitive.label == "less_equal" and ir.scalar_of(mask.inputs[0]) == 0:
        counts = mask.inputs[1]
        while counts.is_a(ir.View):
            counts = counts.inputs[0]
        return None if counts.is_a(ir.Iota) else mask
    return mask


def _repeated_heads(x: Node, heads: int) -> Node:
    *batch, own, positions, features = x.shape
    spread = ir.broadcast_to(x[..., None, :, :], (*batch, own, heads // own, positions, features))
    return ir.reshape(spread, (*batch, heads, positions, features))
