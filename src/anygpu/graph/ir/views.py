"""Operations that only move data. Most cost nothing: they become index arithmetic in another kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.graph import is_one
from anygpu.graph.dtypes import INT64, DType
from anygpu.graph.expr import Dim, Shape, ceil_div, product, same
from anygpu.graph.ir.budget import require_operations
from anygpu.graph.ir.core import constant, emit, normal_axes, normal_axis
from anygpu.graph.node import OPERATORS, Node

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def full(shape: Sequence[Dim], value: float, dtype: DType) -> Node:
    return broadcast_to(constant(value, dtype), shape)


def iota(count: Dim, dtype: DType = INT64) -> Node:
    """0, 1, ... count - 1."""
    return emit("iota", (), (count,), dtype)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    """One size may be -1."""
    sizes = list(shape)
    free = [axis for axis, size in enumerate(sizes) if same(size, -1)]
    known = product(size for size in sizes if not same(size, -1))
    if len(free) == 1 and known != 0:
        sizes[free[0]] = x.size // known
    if any(size < 0 for size in sizes) or product(sizes) != x.size:
        raise InputError(f"reshape: shape {x.shape} cannot become {tuple(shape)}.")
    return emit("reshape", (x,), sizes, x.dtype)


def transpose(x: Node, order: Sequence[int] | None = None) -> Node:
    axes = tuple(reversed(range(x.ndim))) if order is None else tuple(normal_axis(axis, x.ndim) for axis in order)
    if sorted(axes) != list(range(x.ndim)):
        raise InputError(f"transpose: {axes} is not an order of the axes of shape {x.shape}.")
    return emit("transpose", (x,), (x.shape[axis] for axis in axes), x.dtype, order=axes)


def moveaxis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.ndim))
    order.insert(normal_axis(destination, x.ndim), order.pop(normal_axis(source, x.ndim)))
    return transpose(x, order)


def expand_dims(x: Node, axes: int | Sequence[int]) -> Node:
    rank = x.ndim + (len(axes) if isinstance(axes, Sequence) else 1)
    added, sizes = normal_axes(axes, rank), iter(x.shape)
    if len(added) + x.ndim != rank:
        raise InputError(f"expand_dims: axes {axes} repeat.")
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Node, axes: int | Sequence[int] | None = None) -> Node:
    dropped = [axis for axis in normal_axes(axes, x.ndim) if axes is not None or x.shape[axis] == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise InputError(f"squeeze: axes {tuple(dropped)} of shape {x.shape} are not all of size 1.")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def with_rank(x: Node, rank: int) -> Node:
    """Add leading axes of size 1."""
    return emit("reshape", (x,), (1,) * (rank - x.ndim) + x.shape, x.dtype)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if is_one(size):
                continue
            if is_one(result[axis]):
                result[axis] = size
            elif result[axis] == size:
                result[axis] = size if isinstance(size, int) else result[axis]
            elif result[axis] == 1:
                result[axis] = size
            elif size != 1:
                raise InputError(f"shapes {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast.")
    return tuple(result)


def aligned(x: Node, shape: Sequence[Dim]) -> Node:
    """Give x the rank of `shape`, with each size either the same expression as there or a literal 1."""
    x = with_rank(x, len(shape))
    sizes = [1 if is_one(own) or own != size else size for own, size in zip(x.shape, shape)]
    return emit("reshape", (x,), sizes, x.dtype)


def broadcast_to(x: Node, shape: Sequence[Dim]) -> Node:
    if any(size < 0 for size in shape) or broadcast_shapes(x.shape, shape) != tuple(shape):
        raise InputError(f"shape {x.shape} does not broadcast to {tuple(shape)}.")
    return emit("broadcast", (aligned(x, shape),), shape, x.dtype)


def tile(x: Node, repeats: Sequence[Dim]) -> Node:
    if len(repeats) != x.ndim:
        raise InputError(f"tile: {len(repeats)} repeats were given for shape {x.shape}.")
    spread = reshape(x, [part for size in x.shape for part in (1, size)])
    spread = broadcast_to(spread, [part for pair in zip(repeats, x.shape) for part in pair])
    return reshape(spread, [count * size for count, size in zip(repeats, x.shape)])


def slice_axis(x: Node, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Node:
    """Python's slice, on one axis."""
    axis = normal_axis(axis, x.ndim)
    if step == 0:
        raise InputError("slice: the step is 0.")
    size = x.shape[axis]
    least, most = (0, size) if step > 0 else (-1, size - 1)

    def bounded(position: Dim | None, default: Dim) -> Dim:
        if position is None:
            return default
        position = position + size if position < 0 else position
        return least if position < least else position if position <= most else most

    first, end = bounded(start, least if step > 0 else most), bounded(stop, most if step > 0 else least)
    count = ceil_div(end - first if step > 0 else first - end, abs(step))
    return emit(
        "slice",
        (x,),
        _replaced(x.shape, axis, count if count > 0 else 0),
        x.dtype,
        starts=_replaced((0,) * x.ndim, axis, first),
        steps=_replaced((1,) * x.ndim, axis, 1 if is_one(count) else step),
    )


def subscript(x: Node, key: Any) -> Node:
    """NumPy's basic indexing: integers, slices, None and one ellipsis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    used = sum(part is not None and part is not Ellipsis for part in keys)
    if used > x.ndim:
        raise InputError(f"{used} indices are too many for shape {x.shape}.")
    skipped = x.ndim - used
    shape: list[Dim] = []
    axis = 0
    for part in keys:
        if part is None:
            shape.append(1)
        elif part is Ellipsis:
            shape += x.shape[axis : axis + skipped]
            axis += skipped
        elif isinstance(part, slice):
            x = slice_axis(x, axis, part.start, part.stop, 1 if part.step is None else int(part.step))
            shape.append(x.shape[axis])
            axis += 1
        else:
            position = part + x.shape[axis] if part < 0 else part
            if not 0 <= position < x.shape[axis]:
                raise InputError(f"index {part} is out of range for an axis of size {x.shape[axis]}.")
            x = slice_axis(x, axis, position, position + 1)
            axis += 1
    return reshape(x, (*shape, *x.shape[axis:]))


def flip(x: Node, axes: int | Sequence[int] | None = None) -> Node:
    for axis in normal_axes(axes, x.ndim):
        x = slice_axis(x, axis, None, None, -1)
    return x


def split_evenly(x: Node, count: int, axis: int = 0) -> list[Node]:
    length = x.shape[normal_axis(axis, x.ndim)]
    if count < 1 or length % count != 0:
        raise InputError(f"split: axis {axis} of shape {x.shape} does not divide into {count} equal parts.")
    require_operations(count)
    return split(x, [length // count] * count, axis)


def unstack(x: Node, axis: int = 0) -> list[Node]:
    count = int(x.shape[normal_axis(axis, x.ndim)])
    return [squeeze(part, axis) for part in split_evenly(x, count, axis)] if count else []


def split(x: Node, sizes: Sequence[Dim], axis: int = 0) -> list[Node]:
    length = x.shape[normal_axis(axis, x.ndim)]
    require_operations(len(sizes))
    if any(size < 0 for size in sizes) or sum(sizes) != length:
        raise InputError(f"split: sizes {tuple(sizes)} do not add up to {length}.")
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(slice_axis(x, axis, start, start + size))
        start += size
    return parts


def concat(parts: Sequence[Node], axis: int = 0) -> Node:
    if not parts:
        raise InputError("concat: there is nothing to join.")
    # Exporters use an empty vector as "nothing yet", whatever the rank of what follows.
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]
    first = parts[0]
    axis = normal_axis(axis, first.ndim)
    for part in parts:
        if part.ndim != first.ndim or _replaced(part.shape, axis, 0) != _replaced(first.shape, axis, 0):
            raise InputError(f"concat: shapes {first.shape} and {part.shape} differ outside axis {axis}.")
        if part.dtype != first.dtype:
            raise InputError(f"concat: {first.dtype} and {part.dtype} cannot be joined.")
    filled = [reshape(part, _replaced(first.shape, axis, part.shape[axis])) for part in parts if part.shape[axis] != 0]
    if len(filled) <= 1:
        return filled[0] if filled else first
    length = sum(part.shape[axis] for part in filled)
    return emit("concat", filled, _replaced(first.shape, axis, length), first.dtype, axis=axis)


def stack(parts: Sequence[Node], axis: int = 0) -> Node:
    return concat([expand_dims(part, axis) for part in parts], axis)


def pad(x: Node, widths: Sequence[tuple[Dim, Dim]], mode: str = "constant", fill: float = 0) -> Node:
    """NumPy's pad. A negative width crops first."""
    if len(widths) != x.ndim or mode not in PAD_MODES:
        raise InputError(f"pad: needs {x.ndim} pairs of widths for shape {x.shape}, and a mode among {PAD_MODES}.")
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths)]
    if any(size < 0 for size in shape):
        raise InputError(f"pad: widths {tuple(widths)} crop more than shape {x.shape} has.")
    for axis, (before, after) in enumerate(widths):
        x = slice_axis(x, axis, -before if before < 0 else None, after if after < 0 else None)
    if x.size == 0:
        if mode != "constant" and product(shape) != 0:
            raise InputError(f"pad: an empty tensor has nothing to repeat in mode {mode}.")
        return full(shape, fill, x.dtype)
    if x.dtype.kind in "iu" and not np.iinfo(x.dtype).min <= fill <= np.iinfo(x.dtype).max:
        raise InputError(f"pad: {x.dtype} cannot hold the value {fill}.")
    starts = tuple(before if before >= 0 else 0 for before, _ in widths)
    return emit("pad", (x,), shape, x.dtype, before=starts, mode=mode, fill=np.asarray(fill, x.dtype).item())


def _replaced(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


OPERATORS["subscript"] = subscript
