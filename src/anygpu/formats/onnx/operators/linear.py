"""Matrix products."""

from anygpu import operations as ops
from anygpu.errors import InputError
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
