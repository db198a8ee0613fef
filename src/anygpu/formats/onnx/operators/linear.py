"""Matrix products."""

from anygpu import tensor as ops
from anygpu.errors import InputError
from anygpu.formats.onnx.registry import operator
from anygpu.tensor import Tensor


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
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(f"needs two matrices, but got shapes {a.shape} and {b.shape}.")
    result = _scaled(ops.matmul(ops.transpose(a) if transA else a, ops.transpose(b) if transB else b), alpha)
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
