"""Gives each stored tensor a buffer. Whole buffers are reused, as one cannot be bound to read and write at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from anygpu.dtypes import DType
from anygpu.expr import Dim, ceil_div, maximum, typical
from anygpu.ir import Node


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
    free: list[Slot] = []
    reusable: set[Node] = set()
    for number, nodes in enumerate(steps):
        if nodes is None:
            free, reusable = [], set()
            continue
        for node in nodes:
            if node not in slots:
                slots[node] = _take(free, node, size_of(node))
                reusable.add(node)
        free += [slots[node] for node in dict.fromkeys(nodes) if last_use[node] == number and node in reusable]
    return slots


def _take(free: list[Slot], node: Node, needed: Dim) -> Slot:
    """The smallest free slot that is large enough, or else the largest, grown."""
    if not free:
        return Slot(needed, node)
    wanted = typical(needed)
    slot = min(free, key=lambda slot: (typical(slot.bytes) < wanted, abs(typical(slot.bytes) - wanted)))
    free.remove(slot)
    if typical(slot.bytes) < wanted:
        slot.largest = node
    slot.bytes = maximum(slot.bytes, needed)
    return slot
