"""Matrix products."""

from anygpu import operations as ops
from anygpu.errors import InputError
from anygpu.formats.onnx.operators.operands import widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    if b.ndim != 2:
        raise InputError(f"the second input must be a matrix, but has shape {b.shape}.")
    a = ops.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a
    result = _scaled(ops.matmul(a, ops.transpose(b) if transB else b), alpha)
    if c is not None and beta != 0:
        if ops.broadcast_shapes(c.shape, result.shape) != result.shape:
            raise InputError(f"the addend's shape {c.shape} does not broadcast to {result.shape}.")
        result = result + _scaled(c, beta)
    return ops.cast(result, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    """A whole factor keeps integers exact."""
    return x * (int(factor) if factor.is_integer() else factor)


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *inputs)


@operator("Det", since=11)
def det(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Each round leaves a matrix with one row and column less."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise InputError(f"needs square matrices, but got shape {x.shape}.")
    rest = widened(x)
    result = ops.full((*x.shape[:-2], 1, 1), 1, rest.dtype)
    for size in range(int(x.shape[-1]), 0, -1):
        best = ops.arg_reduce("max", ops.elementwise("abs", rest[..., :1]), -2, keepdims=True)
        row = ops.take_along_axis(rest, ops.broadcast_to(best, (*x.shape[:-2], 1, size)), -2, trusted=True)
        pivot = row[..., :1]
        result = result * ops.where(best > 0, -pivot, pivot)
        others = ops.where(ops.equal(ops.iota(size)[1:, None], best), rest[..., :1, :], rest[..., 1:, :])
        rest = others[..., 1:] - others[..., :1] / ops.where(ops.equal(pivot, 0), 1, pivot) * row[..., 1:]
    return ops.cast(result[..., 0, 0], x.dtype)
