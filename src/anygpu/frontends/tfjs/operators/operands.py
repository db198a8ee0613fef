"""Readings of inputs and attributes that many operators share."""

from typing import Literal

from anygpu.frontends.tfjs.attributes import DataType
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32

Layout = Literal["NHWC", "NCHW", "NWC", "NCW", "NDHWC", "NCDHW"]
FLOAT = DataType("float")


def as_float(x: Node) -> Node:
    return ir.cast(x, FLOAT32)


def as_int(x: Node) -> Node:
    return ir.cast(x, INT32)


def channels_last(x: Node, layout: str) -> Node:
    return ir.moveaxis(x, 1, -1) if layout.startswith("NC") else x


def in_layout(x: Node, layout: str) -> Node:
    """The inverse of `channels_last`."""
    return ir.moveaxis(x, -1, 1) if layout.startswith("NC") else x


def along_channels(values: Node, x: Node, layout: str) -> Node:
    """Shape a vector of one value a channel so that it broadcasts over x."""
    is_first = layout.startswith("NC") and values.ndim == 1
    return ir.reshape(values, (-1,) + (1,) * (x.ndim - 2)) if is_first else values
