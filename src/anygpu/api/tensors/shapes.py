"""Operations that rearrange, join and cut tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anygpu.api.tensors.arguments import Axes, axes, is_sequence, listed, one_of, pairs, real, whole, wholes
from anygpu.api.tensors.core import Operand, Tensor, apply, apply_many, as_tensor
from anygpu.api.tensors.maths import typed
from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim
from anygpu.graph.primitives.joins import PAD_MODES

__all__ = [
    "broadcast_to", "concat", "expand_dims", "flip", "moveaxis", "pad", "reshape", "split", "squeeze", "stack",
    "swapaxes", "tile", "transpose",
]  # fmt: skip


def reshape(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    return apply("reshape", ir.reshape, x, shape=wholes("reshape", "a size", shape))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Put the axes in the given order, or else reverse them."""
    return apply("transpose", ir.transpose, x, order=None if axes is None else wholes("transpose", "axis", axes))


def moveaxis(x: Operand, source: int, destination: int) -> Tensor:
    """Move one axis, and keep the order of the others."""
    source, destination = wholes("moveaxis", "axis", (source, destination))
    return apply("moveaxis", ir.moveaxis, x, source=source, destination=destination)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    return apply("swapaxes", _swapped, x, pair=wholes("swapaxes", "axis", (axis1, axis2)))


def expand_dims(x: Operand, axis: int | Sequence[int]) -> Tensor:
    """Add axes of size 1."""
    return apply("expand_dims", ir.expand_dims, x, axes=wholes("expand_dims", "axis", axis))


def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Drop the given axes of size 1, or else all of them."""
    return apply("squeeze", ir.squeeze, x, axes=axes("squeeze", axis))


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """Repeat axes of size 1 to fill a shape."""
    return apply("broadcast_to", ir.broadcast_to, x, shape=wholes("broadcast_to", "a size", shape))


def tile(x: Operand, repeats: int | Sequence[int]) -> Tensor:
    """Repeat the whole tensor along its last axes."""
    return apply("tile", _tiled, x, repeats=wholes("tile", "repeats", repeats, least=0))


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """Reverse the given axes, or else all of them."""
    return apply("flip", ir.flip, x, axes=axes("flip", axis))


def split(x: Operand, sizes_or_count: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut into a count of equal parts, or into parts of the given sizes, of which one may be -1."""
    axis = whole("split", "axis", axis)
    if not is_sequence(sizes_or_count):
        return apply_many("split", _split_evenly, x, count=whole("split", "the count", sizes_or_count, 1), axis=axis)
    sizes = wholes("split", "a size", sizes_or_count, least=-1)
    if not sizes or sizes.count(-1) > 1:
        raise InputError(f"split: needs at least one size, and at most one -1, not {sizes}.")
    return apply_many("split", _split, x, sizes=sizes, axis=axis)


def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join along an axis that they have."""
    return apply("concat", _concat, *_parts("concat", tensors), axis=whole("concat", "axis", axis))


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join along a new axis."""
    return apply("stack", _stack, *_parts("stack", tensors), axis=whole("stack", "axis", axis))


def pad(
    x: Operand, widths: int | Sequence[int] | Sequence[Sequence[int]], mode: str = "constant", fill: float = 0
) -> Tensor:
    """`widths` is a number, one (before, after) for all axes, or a pair for each. The modes are NumPy's."""
    x, fill = as_tensor("pad", x), real("pad", "fill", fill)
    if x.dtype.kind in "iu" and not np.iinfo(x.dtype).min <= fill <= np.iinfo(x.dtype).max:
        raise InputError(f"pad: fill {fill:g} does not fit in {x.dtype}.")
    given = listed(widths)
    if len(given) > 1 and not any(map(is_sequence, given)):
        given = [given]
    each = pairs("pad", "widths", given * x.ndim if len(given) == 1 else given, x.ndim)
    return apply("pad", ir.pad, x, widths=each, mode=one_of("pad", "mode", mode, PAD_MODES), fill=fill)


def _parts(name: str, tensors: Sequence[Operand]) -> list[Tensor]:
    if not (is_sequence(tensors) or (isinstance(tensors, Tensor) and tensors.ndim)) or not len(tensors):
        raise InputError(f"{name}: needs a list of at least one tensor.")
    return typed(name, list(tensors))


def _swapped(x: Node, pair: tuple[int, int]) -> Node:
    first, second = (ir.normal_axis(axis, x.ndim) for axis in pair)
    return ir.transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def _tiled(x: Node, repeats: tuple[int, ...]) -> Node:
    rank = max(x.ndim, len(repeats))
    return ir.tile(ir.with_rank(x, rank), (1,) * (rank - len(repeats)) + repeats)


def _split_evenly(x: Node, count: int, axis: int) -> list[Node]:
    length = x.shape[ir.normal_axis(axis, x.ndim)]
    if length % count != 0:
        raise InputError(f"axis {axis} of shape {x.shape} does not divide into {count} equal parts.")
    return ir.split(x, [length // count] * count, axis)


def _split(x: Node, sizes: tuple[int, ...], axis: int) -> list[Node]:
    length = x.shape[ir.normal_axis(axis, x.ndim)]
    rest: Dim = length - sum(size for size in sizes if size != -1)
    if rest < 0:
        raise InputError(f"sizes {sizes} add up to more than {length}.")
    return ir.split(x, [rest if size == -1 else size for size in sizes], axis)


def _concat(*parts: Node, axis: int) -> Node:
    return ir.concat(ir.promote(*parts), axis)


def _stack(*parts: Node, axis: int) -> Node:
    for part in parts:
        if part.shape != parts[0].shape:
            raise InputError(f"shapes {parts[0].shape} and {part.shape} differ.")
    return ir.stack(ir.promote(*parts), axis)
