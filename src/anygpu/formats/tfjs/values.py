"""What flows along a graph's edges beside plain tensors. Both kinds exist only while tracing."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TypeAlias

from anygpu import limits
from anygpu import operations as ops
from anygpu.dtypes import DType
from anygpu.errors import InputError
from anygpu.expr import Dim, Shape
from anygpu.operations import Tensor, budget


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor


@dataclass(frozen=True)
class TensorList:
    """A TensorList, or a TensorArray's contents. A change makes a new one.

    The items stay apart while positions are known, which costs nothing and lets their shapes differ. They are
    stacked into one tensor once the GPU computes a position, or a loop carries them. None is an item not yet written.
    """

    items: tuple[Tensor | None, ...] | Tensor
    dtype: DType
    declared: Shape | None = None
    grows: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.items, Tensor):
            budget.charge_items(len(self.items))

    @property
    def length(self) -> Dim:
        return self.items.shape[0] if isinstance(self.items, Tensor) else len(self.items)

    @functools.cached_property
    def item_shape(self) -> Shape | None:
        """The shape that all items share. None if they differ, or if nothing says yet."""
        if isinstance(self.items, Tensor):
            return self.items.shape[1:]
        shapes = [item.shape for item in self.items if item is not None]
        if not shapes:
            return self.declared
        return shapes[0] if all(shape == shapes[0] for shape in shapes) else None

    def expecting(self, shape: Shape | None) -> TensorList:
        return self if shape is None else replace(self, declared=shape)

    def holding(self, items: tuple[Tensor | None, ...] | Tensor) -> TensorList:
        return replace(self, items=items)

    def apart(self) -> tuple[Tensor | None, ...]:
        items = self.items
        if isinstance(items, Tensor):
            budget.require_operations(self.length)
        return tuple(items[index] for index in range(int(self.length))) if isinstance(items, Tensor) else items

    def stacked(self) -> Tensor:
        if isinstance(self.items, Tensor):
            return self.items
        if all(item is None for item in self.items):
            return self._zeros(self.length)
        budget.require_operations(len(self.items))
        return ops.stack([self._zeros() if item is None else item for item in self.items])

    def get(self, index: Tensor) -> Tensor:
        position = ops.scalar_of(index)
        if position is None and self.item_shape is not None:
            return ops.take(self.stacked(), ops.reshape(index, ()))
        position = self._checked(index)
        item = self.items[position]
        return self._zeros() if item is None else item

    def put(self, index: Tensor, item: Tensor) -> TensorList:
        alike = self.expecting(item.shape)
        if ops.scalar_of(index) is None and not self.grows and alike.item_shape == item.shape:
            return self.holding(ops.scatter_nd(alike.stacked(), ops.reshape(index, (1, 1)), item[None]))
        grown = self.resized(max(int(self.length), _position(index) + 1)) if self.grows else self
        position, items = grown._checked(index), grown.apart()
        return self.holding((*items[:position], item, *items[position + 1 :]))

    def resized(self, length: int) -> TensorList:
        if length < 0:
            raise InputError(f"a list cannot have {length} items.")
        limits.require_items(length)
        return self.expecting(self.item_shape).holding((self.apart() + (None,) * length)[:length])

    def _checked(self, index: Tensor) -> int:
        position = _position(index)
        if not 0 <= position < self.length:
            raise InputError(f"index {position} is out of range for a list of {self.length} items.")
        return position

    def _zeros(self, *leading: Dim) -> Tensor:
        if self.item_shape is None:
            raise InputError("an item was never written, and the list has no one shape to give it.")
        return ops.full((*leading, *self.item_shape), 0, self.dtype)


def _position(index: Tensor) -> int:
    return int(ops.sizes_of(ops.reshape(index, ()))[0])


Value: TypeAlias = Tensor | Complex | TensorList
