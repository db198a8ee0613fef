"""Small readings of inputs that several families of operators share."""

from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT32
from anygpu.graph.expr import Dim


def scalar(x: Node, name: str) -> Node:
    if x.size != 1:
        raise InputError(f"{name} must have one element, but has shape {x.shape}.")
    return ir.reshape(x, ())


def one_size(x: Node, name: str) -> Dim:
    return ir.sizes_of(scalar(x, name))[0]


def at_least_rank(x: Node, rank: int) -> None:
    if x.ndim < rank:
        raise InputError(f"the input has shape {x.shape}, but needs at least {rank} axes.")


def widened(x: Node) -> Node:
    """For sums of powers, which overflow float16 long before their result does."""
    return ir.cast(x, FLOAT32) if x.dtype == FLOAT16 else x


def checked_lengths(lengths: Node, most: Dim) -> Node:
    """Looking each length up makes one outside 0..most an error when the model runs."""
    return ir.take(ir.iota(most + 1, INT32), ir.where(lengths < 0, lengths - (most + 1), lengths))
