"""Gives each stored tensor a buffer. Whole buffers are reused, as one cannot be bound to read and write at once."""

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from anygpu.graph import Node
from anygpu.graph.dtypes import DType
from anygpu.graph.expr import Dim, ceil_div, maximum, typical


@dataclass(eq=False)
class Slot:
    """`largest` is the tensor that decides the size, for error messages."""

    bytes: Dim
    largest: Node


def byte_size(node: Node, stored: DType) -> Dim:
    """Rounded up to a whole vector."""
    return ceil_div(node.size * stored.itemsize, 16) * 16


def assign_slots(
    steps: Sequence[Sequence[Node] | None], kept: Iterable[Node], size_of: Callable[[Node], Dim]
) -> dict[Node, Slot]:
    """`steps` lists the tensors that each step touches; those in `kept` live to the end.

    None is a read-back. No slot is reused across one, since its size must be known when it is first written.
    """
    last_use = {node: number for number, nodes in enumerate(steps) for node in nodes or ()}
    last_use.update(dict.fromkeys(kept, len(steps)))
    slots: dict[Node, Slot] = {}
    free = _Free()
    reusable: set[Node] = set()
    for number, nodes in enumerate(steps):
        if nodes is None:
            free, reusable = _Free(), set()
            continue
        for node in nodes:
            if node not in slots:
                slots[node] = free.take(node, size_of(node))
                reusable.add(node)
        for node in dict.fromkeys(nodes):
            if last_use[node] == number and node in reusable:
                free.add(slots[node])
    return slots


class _Free:
    """Slots by their typical size, since a wide graph frees thousands at once."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._slots: dict[int, deque[Slot]] = {}

    def add(self, slot: Slot) -> None:
        if (size := typical(slot.bytes)) not in self._slots:
            bisect.insort(self._sizes, size)
        self._slots.setdefault(size, deque()).append(slot)

    def take(self, node: Node, needed: Dim) -> Slot:
        """The smallest slot that is large enough, or else the largest, grown."""
        if not self._sizes:
            return Slot(needed, node)
        place = min(bisect.bisect_left(self._sizes, typical(needed)), len(self._sizes) - 1)
        slot = self._slots[size := self._sizes[place]].popleft()
        if not self._slots[size]:
            del self._slots[size], self._sizes[place]
        if size < typical(needed):
            slot.largest = node
        slot.bytes = maximum(slot.bytes, needed)
        return slot
