"""Logical dtypes, and how each one is held on a GPU.

A dtype's storage, its arithmetic and its sums each have a type of their own:

    dtype       storage, if only read   storage, if written   arithmetic   sums
    uint8       uint8                   int32                 i32          int32
    float16     float16                 float32               f32          float32
    int64       int64                   int64                 i64          int64
                `packed`                `widened`             `kind_of`    `summed`

Shaders have no 64-bit types, so those kinds are pairs of words, on which a library of functions computes.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Kind = Literal["f32", "i32", "u32", "bool", "f64", "i64", "u64"]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
FLOAT16_MAX, FLOAT32_MAX = float(np.finfo(np.float16).max), float(np.finfo(np.float32).max)

# The dtype that has just the values of each kind.
DTYPES: dict[Kind, DType] = {"f32": FLOAT32, "i32": INT32, "u32": UINT32, "bool": BOOL}
DTYPES |= {"f64": FLOAT64, "i64": INT64, "u64": UINT64}
WIDE_KINDS = ("f64", "i64", "u64")


class Format(NamedTuple):
    """A dtype of the ml_dtypes package. NumPy's `kind` says nothing of those, and they take a byte at least.

    A float has `digits` bits of mantissa, and what is past its `largest` value becomes `overflow`.
    """

    kind: Literal["f", "i", "u"]
    bits: int
    digits: int = 0
    bias: int = 0
    largest: float = 0
    overflow: float = math.nan
    signs_zero: bool = True


_FORMATS = {
    "bfloat16": Format("f", 16, 7, 127, 255 * 2.0**120, math.inf),
    "float8_e4m3fn": Format("f", 8, 3, 7, 448),
    "float8_e4m3fnuz": Format("f", 8, 3, 8, 240, signs_zero=False),
    "float8_e5m2": Format("f", 8, 2, 15, 57344, math.inf),
    "float8_e5m2fnuz": Format("f", 8, 2, 16, 57344, signs_zero=False),
    "float8_e8m0fnu": Format("f", 8, 0, 127, 2.0**127),
    "float6_e2m3fn": Format("f", 6, 3, 1, 7.5, 7.5),
    "float6_e3m2fn": Format("f", 6, 2, 3, 28, 28),
    "float4_e2m1fn": Format("f", 4, 1, 1, 6, 6),
    "int4": Format("i", 4),
    "uint4": Format("u", 4),
    "int2": Format("i", 2),
    "uint2": Format("u", 2),
}
# NumPy's mark for a dtype that another package defines.
_USER_DEFINED = 2


def format_of(dtype: DType) -> Format | None:
    """None for NumPy's own dtypes. The others are only stored, moved and cast: arithmetic widens them first."""
    return _FORMATS.get(dtype.type.__name__) if dtype.isbuiltin == _USER_DEFINED else None


def bits_of(dtype: DType) -> int:
    form = format_of(dtype)
    return 8 * dtype.itemsize if form is None else form.bits


def is_signed(dtype: DType) -> bool:
    """Whether a dtype is an integer with a sign."""
    return (format_of(dtype) or dtype).kind == "i"


def is_float(dtype: DType) -> bool:
    return (format_of(dtype) or dtype).kind == "f"


def is_wide(dtype: DType) -> bool:
    """Whether an element takes two words."""
    return dtype.itemsize == 8


@functools.cache
def kind_of(dtype: DType) -> Kind:
    """The shader type that computes on a dtype."""
    if is_float(dtype):
        return "f64" if is_wide(dtype) else "f32"
    if dtype.kind == "b":
        return "bool"
    if is_wide(dtype):
        return "u64" if dtype.kind == "u" else "i64"
    return "u32" if dtype == UINT32 else "i32"


@functools.cache
def widened(dtype: DType) -> DType:
    """How a tensor that a shader writes is stored."""
    return INT32 if dtype == BOOL else DTYPES[kind_of(dtype)]


def packed(dtype: DType) -> DType:
    """How a tensor that shaders only read is stored."""
    return UINT8 if dtype == BOOL else dtype


def summed(dtype: DType) -> DType:
    """What holds a sum or a product while it is partial. In float16 that might overflow where the total does not."""
    return DTYPES[kind_of(dtype)]


def lowest(dtype: DType) -> float:
    """The value that no other of this dtype is below."""
    return -np.inf if dtype.kind == "f" else False if dtype == BOOL else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    """The value that no other of this dtype is above."""
    return np.inf if dtype.kind == "f" else True if dtype == BOOL else np.iinfo(dtype).max
