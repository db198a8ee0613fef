"""Small readings of inputs that several families of operators share."""

from anygpu import operations as ops
from anygpu.dtypes import FLOAT16, FLOAT32, INT32
from anygpu.errors import InputError
from anygpu.expr import Dim
from anygpu.operations import Tensor


def integers(x: Tensor | None) -> list[int]:
    """The values of an input such as `axes`. One that is left out has none."""
    return [] if x is None else [int(value) for value in ops.sizes_of(x)]


def scalar(x: Tensor, name: str) -> Tensor:
    if x.size != 1:
        raise InputError(f"{name} must have one element, but has shape {x.shape}.")
    return ops.reshape(x, ())


def one_size(x: Tensor, name: str) -> Dim:
    return ops.sizes_of(scalar(x, name))[0]


def at_least_rank(x: Tensor, rank: int) -> None:
    if x.ndim < rank:
        raise InputError(f"the input has shape {x.shape}, but needs at least {rank} axes.")


def widened(x: Tensor) -> Tensor:
    """For sums of powers, which overflow float16 long before their result does."""
    return ops.cast(x, FLOAT32) if x.dtype == FLOAT16 else x


def checked_lengths(lengths: Tensor, most: Dim) -> Tensor:
    """Looking each length up makes one outside 0..most an error when the model runs."""
    return ops.take(ops.iota(most + 1, INT32), ops.where(lengths < 0, lengths - (most + 1), lengths))
