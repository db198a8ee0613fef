"""Logical dtypes, and how each one is held on a GPU.

Shaders compute in 32 bits. Narrow inputs and weights stay packed; every other tensor is widened.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Kind = Literal["f32", "i32", "u32", "bool"]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)

_WIDENED: dict[Kind, DType] = {"f32": FLOAT32, "i32": INT32, "u32": UINT32, "bool": INT32}


def kind_of(dtype: DType) -> Kind:
    """The shader type that computes on a dtype."""
    if dtype.kind == "f":
        return "f32"
    if dtype.kind == "b":
        return "bool"
    return "u32" if dtype.kind == "u" and dtype.itemsize >= 4 else "i32"


def widened(dtype: DType) -> DType:
    """How a tensor that a shader writes is stored."""
    return _WIDENED[kind_of(dtype)]


def packed(dtype: DType) -> DType:
    """How a tensor that shaders only read is stored."""
    if dtype == BOOL:
        return UINT8
    return dtype if dtype.itemsize < 4 else widened(dtype)


def saturate(array: Array, dtype: DType) -> Array:
    """Convert for storage. Sentinels such as int64's largest value become the nearest value that fits."""
    if array.dtype.itemsize > 4 and dtype.kind in "iu":
        array = np.clip(array, np.iinfo(dtype).min, np.iinfo(dtype).max)
    elif array.dtype == FLOAT64:
        array = np.where(np.isfinite(array), np.clip(array, -FLOAT32_MAX, FLOAT32_MAX), array)
    return np.asarray(array, dtype, order="C")


def lowest(dtype: DType) -> float:
    """The value that no other of this dtype is below."""
    return -np.inf if dtype.kind == "f" else False if dtype == BOOL else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    """The value that no other of this dtype is above."""
    return np.inf if dtype.kind == "f" else True if dtype == BOOL else np.iinfo(dtype).max
