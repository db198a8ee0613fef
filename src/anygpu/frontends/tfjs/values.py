"""What flows along a graph's edges beside plain tensors. They exist only while tracing."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TypeAlias

from anygpu import limits
from anygpu.errors import InputError
from anygpu.graph import Node, budget, ir
from anygpu.graph.dtypes import DType
from anygpu.graph.expr import Dim, Shape

_NOT_IN_ORDER = "the loop does more with a list than to write one item a trip."


@dataclass(frozen=True)
class Complex:
    real: Node
    imag: Node

    @property
    def tensors(self) -> list[Node]:
        return [self.real, self.imag]


@dataclass(frozen=True)
class TensorList:
    """A TensorList, or a TensorArray's contents. A change makes a new one.

    The items stay apart while positions are known, which costs nothing and lets their shapes differ. They are
    stacked into one tensor once the GPU computes a position, or a loop carries them. None is an item not yet written.
    """

    items: tuple[Node | None, ...] | Node
    dtype: DType
    declared: Shape | None = None
    grows: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.items, Node):
            budget.charge_items(len(self.items))

    @property
    def tensors(self) -> list[Node]:
        return [self.items] if isinstance(self.items, Node) else [item for item in self.items if item is not None]

    @property
    def length(self) -> Dim:
        return self.items.shape[0] if isinstance(self.items, Node) else len(self.items)

    @functools.cached_property
    def item_shape(self) -> Shape | None:
        """The shape that all items share. None if they differ, or if nothing says yet."""
        if isinstance(self.items, Node):
            return self.items.shape[1:]
        shapes = [item.shape for item in self.items if item is not None]
        if not shapes:
            return self.declared
        return shapes[0] if all(shape == shapes[0] for shape in shapes) else None

    def expecting(self, shape: Shape | None) -> TensorList:
        return self if shape is None else replace(self, declared=shape)

    def holding(self, items: tuple[Node | None, ...] | Node) -> TensorList:
        return replace(self, items=items)

    def apart(self) -> tuple[Node | None, ...]:
        items = self.items
        if isinstance(items, Node):
            budget.require_operations(self.length)
        return tuple(items[index] for index in range(int(self.length))) if isinstance(items, Node) else items

    def stacked(self) -> Node:
        if isinstance(self.items, Node):
            return self.items
        if all(item is None for item in self.items):
            return self._zeros(self.length)
        budget.require_operations(len(self.items))
        return ir.stack([self._zeros() if item is None else item for item in self.items])

    def get(self, index: Node) -> Node:
        position = ir.scalar_of(index)
        if position is None and self.item_shape is not None:
            return ir.take(self.stacked(), ir.reshape(index, ()))
        position = self._checked(index)
        item = self.items[position]
        return self._zeros() if item is None else item

    def put(self, index: Node, item: Node) -> TensorList:
        alike = self.expecting(item.shape)
        if ir.scalar_of(index) is None and not self.grows and alike.item_shape == item.shape:
            return self.holding(ir.scatter_nd(alike.stacked(), ir.reshape(index, (1, 1)), item[None]))
        grown = self.resized(max(int(self.length), _position(index) + 1)) if self.grows else self
        position, items = grown._checked(index), grown.apart()
        return self.holding((*items[:position], item, *items[position + 1 :]))

    def resized(self, length: int) -> TensorList:
        if length < 0:
            raise InputError(f"a list cannot have {length} items.")
        limits.require_items(length)
        return self.expecting(self.item_shape).holding((self.apart() + (None,) * length)[:length])

    def _checked(self, index: Node) -> int:
        position = _position(index)
        if not 0 <= position < self.length:
            raise InputError(f"index {position} is out of range for a list of {self.length} items.")
        return position

    def _zeros(self, *leading: Dim) -> Node:
        if self.item_shape is None:
            raise InputError("an item was never written, and the list has no one shape to give it.")
        return ir.full((*leading, *self.item_shape), 0, self.dtype)


def _position(index: Node) -> int:
    return int(ir.sizes_of(ir.reshape(index, ()))[0])


@dataclass(frozen=True)
class OpenList:
    """A list that is reserved for a symbolic number of items. It stays open only for a loop that writes one a trip.

    In that loop, `trip` is the tensor that counts the trips, and `item` is what the trip has written.
    """

    length: Dim
    blank: TensorList
    trip: Node | None = None
    item: Node | None = None

    @property
    def tensors(self) -> list[Node]:
        return [] if self.item is None else [self.item]

    def settled(self) -> TensorList:
        """This fixes the length."""
        if self.trip is not None:
            raise InputError(_NOT_IN_ORDER)
        return self.blank.resized(int(self.length))

    def put(self, index: Node, item: Node) -> OpenList:
        if index is not self.trip or self.item is not None:
            raise InputError(_NOT_IN_ORDER)
        return replace(self, item=item)


Value: TypeAlias = Node | Complex | TensorList | OpenList
