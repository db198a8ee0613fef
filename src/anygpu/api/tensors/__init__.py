"""The public tensors: operations that are noted as calls, and run when read, or together in a jit function."""

from anygpu.api.tensors.core import Tensor, tensor
from anygpu.api.tensors.function import Function, jit

__all__ = ["Function", "Tensor", "jit", "tensor"]
