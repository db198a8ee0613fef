"""NumPy's indexing, and gathers."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu.api.feeds import is_torch_tensor
from anygpu.api.tensors.arguments import is_sequence, whole
from anygpu.api.tensors.core import Operand, Tensor, apply, as_tensor
from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32, INT64

__all__ = ["gather", "one_hot", "take_along_axis"]

# Stands in a key for the next index tensor.
_INDEXED = "indexed"


def gather(x: Operand, indices: Operand, axis: int = 0) -> Tensor:
    """The slices of an axis at the indices. Negative ones count from the end."""
    x, axis = as_tensor("gather", x), whole("gather", "axis", axis)
    index = _index("gather", indices)
    if -x.ndim <= axis < x.ndim:
        _check_range("gather", index, x, axis)
    return apply("gather", ir.take, x, index, axis=axis)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """One element for each index, as from `topk` or `argsort`. The other axes broadcast."""
    name = "take_along_axis"
    return apply(name, _along, x, _index(name, indices), axis=whole(name, "axis", axis))


def one_hot(indices: Operand, depth: int) -> Tensor:
    """A new last axis of float32, which is 1 at each index. An index outside 0..depth-1 gives zeros."""
    return apply("one_hot", _one_hot, _index("one_hot", indices), depth=whole("one_hot", "depth", depth, 0))


def subscript(x: Tensor, key: Any) -> Tensor:
    parts = [_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(part is Ellipsis for part in parts)
    used = sum(map(_axes_used, parts))
    if used > x.ndim or ellipses > 1:
        raise InputError(f"index: {used} indices and {ellipses} ellipses are too many for shape {x._value.shape}.")
    has_arrays = any(isinstance(part, Tensor) for part in parts)
    pattern: list[Any] = []
    indices: list[Tensor] = []
    axis = 0
    for part in parts:
        # Outside jit an integer is an input too, so that a loop over rows compiles once.
        if isinstance(part, Tensor) or (isinstance(part, int) and (has_arrays or not x._value.traced)):
            found = _positions(part, x, axis)
            pattern += [_INDEXED] * len(found)
            indices += found
        else:
            pattern.append(part)
        axis += x.ndim - used if part is Ellipsis else _axes_used(part)
    return apply("index", _subscript, x, *indices, key=tuple(pattern))


def _part(part: Any) -> Any:
    if part is None or part is Ellipsis:
        return part
    if isinstance(part, slice):
        bounds = (part.start, part.stop, part.step)
        return slice(*(None if bound is None else whole("index", "a slice's bound", bound) for bound in bounds))
    if isinstance(part, Tensor | np.ndarray | bool | np.bool_) or is_sequence(part) or is_torch_tensor(part):
        return _index("index", part, masks=True)
    return whole("index", "an index", part)


def _axes_used(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == BOOL:
        return part.ndim
    return 0 if part is None or part is Ellipsis else 1


def _index(name: str, indices: Any, masks: bool = False) -> Tensor:
    index = as_tensor(name, np.zeros(0, INT64) if isinstance(indices, list | tuple) and not indices else indices)
    if index.dtype.kind not in "iu" and not (masks and index.dtype == BOOL and index.ndim):
        raise InputError(f"{name}: indices must be integers, not {index.dtype}.")
    return index


def _positions(part: Tensor | int, x: Tensor, axis: int) -> list[Tensor]:
    index = as_tensor("index", part)
    if index.dtype != BOOL:
        _check_range("index", index, x, axis)
        return [index]
    # The result's shape depends on the mask, which therefore has to be read.
    mask = index.numpy()
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise InputError(f"index: a mask of shape {mask.shape} does not fit shape {x.shape} at axis {axis}.")
    return [as_tensor("index", positions) for positions in np.nonzero(mask)]


def _check_range(name: str, index: Tensor, x: Tensor, axis: int) -> None:
    """Indices on the host are checked now, and the others when they are used."""
    values = index._value.data
    if isinstance(values, np.ndarray) and values.size and not x._value.varies:
        for extreme in (int(values.min()), int(values.max())):
            if not -x.shape[axis] <= extreme < x.shape[axis]:
                raise InputError(f"{name}: {extreme} is out of range for an axis of size {x.shape[axis]}.")


def _subscript(x: Node, *indices: Node, key: tuple[Any, ...]) -> Node:
    skipped = x.ndim - sum(part is not None and part is not Ellipsis for part in key)
    x = x[tuple(slice(None) if part == _INDEXED else part for part in key)]
    if not indices:
        return x
    places = [place for place, part in enumerate(key) if part == _INDEXED]
    indexed = [place + (skipped - 1) * (Ellipsis in key[:place]) for place in places]
    kept = [axis for axis in range(x.ndim) if axis not in indexed]
    # NumPy puts the indices' shape where they stood if they stand together, and otherwise first.
    start = indexed[0] if places[-1] - places[0] == len(places) - 1 else 0
    block = ir.broadcast_shapes(*(index.shape for index in indices))
    shape = [*(x.shape[axis] for axis in kept[:start]), *block, *(x.shape[axis] for axis in kept[start:])]
    follows = {axis: place + len(block) * (place >= start) for place, axis in enumerate(kept)}
    placed = [ir.reshape(index, index.shape + (1,) * (len(kept) - start)) for index in indices]
    return ir.gather(x, placed, tuple(map(follows.get, range(x.ndim))), shape)


def _along(x: Node, indices: Node, axis: int) -> Node:
    axis = ir.normal_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InputError(f"indices of shape {indices.shape} need the rank of shape {x.shape}.")
    shared = ir.broadcast_shapes(*((*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in (x, indices)))
    x, indices = (
        ir.broadcast_to(part, (*shared[:axis], part.shape[axis], *shared[axis + 1 :])) for part in (x, indices)
    )
    return ir.take_along_axis(x, indices, axis)


def _one_hot(indices: Node, depth: int) -> Node:
    return ir.where(ir.equal(ir.expand_dims(indices, -1), ir.iota(depth, INT32)), 1.0, 0.0)
