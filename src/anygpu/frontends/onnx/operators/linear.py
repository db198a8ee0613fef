"""Matrix products."""

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir


@operator("MatMul")
def matmul(a: Node, b: Node) -> Node:
    return ir.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Node:
    if b.ndim != 2:
        raise InputError(f"the second input must be a matrix, but has shape {b.shape}.")
    a = ir.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a
    result = _scaled(ir.matmul(a, ir.transpose(b) if transB else b), alpha)
    if c is not None and beta != 0:
        if ir.broadcast_shapes(c.shape, result.shape) != result.shape:
            raise InputError(f"the addend's shape {c.shape} does not broadcast to {result.shape}.")
        result = result + _scaled(c, beta)
    return ir.cast(result, a.dtype)


def _scaled(x: Node, factor: float) -> Node:
    """A whole factor keeps integers exact."""
    return x * (int(factor) if factor.is_integer() else factor)


@operator("Einsum")
def einsum(*inputs: Node, equation: str) -> Node:
    return ir.einsum(equation, *inputs)


@operator("Det", since=11)
def det(x: Node) -> Node:
    """Gaussian elimination with partial pivoting. Each round leaves a matrix with one row and column less."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise InputError(f"needs square matrices, but got shape {x.shape}.")
    rest = widened(x)
    result = ir.full((*x.shape[:-2], 1, 1), 1, rest.dtype)
    for size in range(int(x.shape[-1]), 0, -1):
        best = ir.arg_reduce("max", ir.elementwise("abs", rest[..., :1]), -2, keepdims=True)
        row = ir.take_along_axis(rest, ir.broadcast_to(best, (*x.shape[:-2], 1, size)), -2, trusted=True)
        pivot = row[..., :1]
        result = result * ir.where(best > 0, -pivot, pivot)
        others = ir.where(ir.equal(ir.iota(size)[1:, None], best), rest[..., :1, :], rest[..., 1:, :])
        rest = others[..., 1:] - others[..., :1] / ir.where(ir.equal(pivot, 0), 1, pivot) * row[..., 1:]
    return ir.cast(result[..., 0, 0], x.dtype)
