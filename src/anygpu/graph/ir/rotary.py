"""Rotary position embedding, on (batch, heads, positions, features)."""

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import constant
from anygpu.graph.primitives.elementwise import cast, elementwise
from anygpu.graph.primitives.joins import concat, stack
from anygpu.graph.primitives.views import broadcast_shapes, reshape, with_rank

__all__ = ["rotary_angles", "rotary_embedding"]


def rotary_angles(positions: Node, width: int, base: float = 10000.0) -> tuple[Node, Node]:
    """The cosines and sines for `rotary_embedding`. `positions` is a vector, or has a row for each sequence."""
    rates = constant(base ** (-np.arange(0, width, 2) / width), FLOAT32)
    angles = with_rank(cast(positions, FLOAT32)[..., None], 3) * rates
    return elementwise("cos", angles), elementwise("sin", angles)


def rotary_embedding(x: Node, cos: Node, sin: Node, width: int, interleaved: bool = False) -> Node:
    """Turn the first `width` features in pairs, by angles of shape (batch, positions, width / 2).

    Pair i is features i and i + width / 2, or with `interleaved` 2i and 2i + 1.
    """
    fits = cos.ndim == 3 and cos.shape == sin.shape and 2 * cos.shape[2] == width <= x.shape[3]
    if not fits or broadcast_shapes(cos.shape[:2], x.shape[0:3:2]) != x.shape[0:3:2]:
        raise InputError(
            f"cosines and sines of shapes {cos.shape} and {sin.shape} cannot turn {width} features of shape {x.shape}."
        )
    cos, sin = cos[:, None], sin[:, None]
    if interleaved:
        real, imaginary = x[..., 0:width:2], x[..., 1:width:2]
    else:
        real, imaginary = x[..., : width // 2], x[..., width // 2 : width]
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [reshape(stack(parts, -1), (*x.shape[:3], width))]
    # An empty slice would be a constant, and so fix the number of positions.
    rest = [x[..., width:]] if width < x.shape[3] else []
    return concat([*(cast(part, x.dtype) for part in parts), *rest], -1)
