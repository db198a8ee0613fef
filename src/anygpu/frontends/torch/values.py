"""What a program's nodes stand for while it is traced, and how PyTorch's tensors become arrays.

Shaders have no arithmetic for bfloat16 or float8, so such a tensor is a float32 node that holds rounded values.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np
import torch

from anygpu.errors import UnsupportedError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32, Array, DType, format_of
from anygpu.graph.expr import Dim, Int
from anygpu.graph.primitives.quantised import plain

# A Python number in the program. It is a node of rank 0 if it comes from data, or is a float that depends on sizes.
Scalar: TypeAlias = Node | Dim | float

_NUMPY = {"bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
_NARROW = {"bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"}
_PARTS = {"complex64": "float32", "complex128": "float64"}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Complex:
    real: Node
    imag: Node

    @classmethod
    def of_pairs(cls, pairs: Node) -> "Complex":
        return cls(pairs[..., 0], pairs[..., 1])

    @property
    def pairs(self) -> Node:
        return ir.stack([self.real, self.imag], -1)

    def mapped(self, function: Callable[[Node], Node]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


@functools.cache
def dtype_of(dtype: torch.dtype) -> DType:
    """That of each part, for complex numbers."""
    name = str(dtype).removeprefix("torch.")
    if name in _NARROW:
        return np.dtype(cast(type[np.generic], getattr(ml_dtypes, name)))
    if _PARTS.get(name, name) not in _NUMPY:
        raise UnsupportedError(f"tensors of {dtype}")
    return np.dtype(_PARTS.get(name, name))


def array_of(tensor: torch.Tensor) -> Array:
    """It may share the tensor's memory. Complex numbers are pairs on a last axis."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    # `numpy()` would keep the tensor from ever being resized.
    return np.from_dlpack(tensor.view(INTEGERS[tensor.element_size()])).view(dtype_of(tensor.dtype))


def port_dtype(dtype: torch.dtype) -> DType:
    """Inputs and outputs of bfloat16 or float8 are float32, which NumPy and web pages have."""
    return FLOAT32 if format_of(own := dtype_of(dtype)) else own


def port_array(tensor: torch.Tensor) -> Array:
    return array_of(tensor).astype(port_dtype(tensor.dtype), copy=False)


def tensor_of(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `port_array`."""
    if dtype.is_complex:
        array = np.ascontiguousarray(array).view(f"c{2 * array.itemsize}")[..., 0]
    return torch.from_numpy(array).to(dtype)


def computed(dtype: DType) -> DType:
    """What arithmetic on a dtype is done in."""
    return FLOAT32 if dtype == FLOAT16 or format_of(dtype) else dtype


def widened(x: Node) -> Node:
    return ir.cast(x, computed(x.dtype))


def rounded(x: Node, dtype: DType) -> Node:
    return plain(ir.cast(ir.cast(x, FLOAT32) if format_of(dtype) else x, dtype))


def operand(value: Scalar, dtype: DType) -> Node:
    """An integer that the dtype cannot hold wraps, and a float becomes infinite."""
    if isinstance(value, Node | Int):
        return ir.cast(ir.as_tensor(value), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return ir.constant(np.array(value).astype(dtype))


def as_complex(value: Scalar | Complex | complex, dtype: DType) -> Complex:
    if isinstance(value, Complex | complex):
        return Complex(operand(value.real, dtype), operand(value.imag, dtype))
    real = operand(value, dtype)
    return Complex(real, ir.full(real.shape, 0, dtype))


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function inside lists and tuples."""
    return [each(function, item) for item in value] if isinstance(value, list | tuple) else function(value)


def axes_of(dim: int | Sequence[int] | None, x: Node) -> tuple[int, ...]:
    """None and an empty list mean all. A tensor of rank 0 has none, though PyTorch lets 0 and -1 name one."""
    return ir.normal_axes(None if not x.ndim or (isinstance(dim, Sequence) and not dim) else dim, x.ndim)


def along(x: Node, dim: int) -> list[int]:
    """The shape in which a vector broadcasts along an axis."""
    return [-1] + [1] * (x.ndim - 1 - ir.normal_axis(dim, x.ndim))
