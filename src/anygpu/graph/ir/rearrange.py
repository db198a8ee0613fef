"""Moves between an axis and positions: pixel shuffles of channels-last pictures, and one-hot rows."""

from anygpu.errors import InputError
from anygpu.graph.expr import Dim
from anygpu.graph.node import Node
from anygpu.graph.primitives.elementwise import equal, iota
from anygpu.graph.primitives.views import expand_dims, reshape, transpose
from anygpu.graph.shapes import normal_axis

__all__ = ["depth_to_space", "one_hot", "space_to_depth"]


def depth_to_space(x: Node, block: int, channel_major: bool = False) -> Node:
    """Spread the depth over blocks of pixels. It is (row, column, channel), or has the channel first."""
    if x.ndim != 4 or block < 1 or x.shape[3] % block**2 != 0:
        raise InputError(f"depth_to_space: a picture of channels-last shape {x.shape} has no blocks of side {block}.")
    batch, height, width, channels = *x.shape[:3], x.shape[3] // block**2
    if channel_major:
        x = transpose(reshape(x, (batch, height, width, channels, block, block)), (0, 1, 4, 2, 5, 3))
    else:
        x = transpose(reshape(x, (batch, height, width, block, block, channels)), (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, height * block, width * block, channels))


def space_to_depth(x: Node, block: int, channel_major: bool = False) -> Node:
    """The inverse of `depth_to_space`."""
    if x.ndim != 4 or block < 1 or x.shape[1] % block != 0 or x.shape[2] % block != 0:
        raise InputError(f"space_to_depth: a picture of channels-last shape {x.shape} has no blocks of side {block}.")
    batch, height, width, channels = x.shape[0], x.shape[1] // block, x.shape[2] // block, x.shape[3]
    x = reshape(x, (batch, height, block, width, block, channels))
    x = transpose(x, (0, 1, 3, 5, 2, 4) if channel_major else (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, height, width, channels * block**2))


def one_hot(indices: Node, depth: Dim, axis: int = -1) -> Node:
    """Booleans on a new axis, true at each index. An index outside 0..depth-1 gives none."""
    axis = normal_axis(axis, indices.ndim + 1)
    return equal(expand_dims(indices, axis), reshape(iota(depth), (depth,) + (1,) * (indices.ndim - axis)))
