"""Readings of inputs and attributes that many operators share."""

from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32
from anygpu.errors import InputError
from anygpu.expr import Dim
from anygpu.formats.tfjs.attributes import DataType
from anygpu.operations import Tensor

Layout = Literal["NHWC", "NCHW", "NWC", "NCW", "NDHWC", "NCDHW"]
FLOAT, INTEGER = DataType("float"), DataType("int32")


def integers(x: Tensor) -> list[int]:
    return [int(value) for value in ops.sizes_of(x)]


def size_in(x: Tensor) -> Dim:
    if x.size != 1:
        raise InputError(f"expected one number, not a tensor of shape {x.shape}.")
    return ops.sizes_of(x)[0]


def integer(x: Tensor) -> int:
    return int(size_in(x))


def as_float(x: Tensor) -> Tensor:
    return ops.cast(x, FLOAT32)


def as_int(x: Tensor) -> Tensor:
    return ops.cast(x, INT32)


def channels_last(x: Tensor, layout: str) -> Tensor:
    return ops.moveaxis(x, 1, -1) if layout.startswith("NC") else x


def in_layout(x: Tensor, layout: str) -> Tensor:
    """The inverse of `channels_last`."""
    return ops.moveaxis(x, -1, 1) if layout.startswith("NC") else x


def along_channels(values: Tensor, x: Tensor, layout: str) -> Tensor:
    """Shape a vector of one value a channel so that it broadcasts over x."""
    is_first = layout.startswith("NC") and values.ndim == 1
    return ops.reshape(values, (-1,) + (1,) * (x.ndim - 2)) if is_first else values
