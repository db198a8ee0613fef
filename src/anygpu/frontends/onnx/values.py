"""What a name in a graph stands for while tracing: a tensor, a sequence of them, or None for an empty optional.

An optional that holds a value is that value.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType
from anygpu.graph.expr import Dim


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """Items lie in blocks, each a stack of like items, so that a long sequence need not be many nodes.

    In a loop that is a step of the plan, the items of earlier trips are hidden, and only appending works.
    `hidden` then is the sequence that the loop began with.
    """

    dtype: DType
    known_blocks: tuple[Node, ...] = ()
    hidden: TensorSequence | None = None

    @property
    def blocks(self) -> tuple[Node, ...]:
        if self.hidden is not None:
            raise UnsupportedError("a loop reads the sequence that it builds.")
        return self.known_blocks

    @property
    def tensors(self) -> tuple[Node, ...]:
        return self.known_blocks

    @property
    def length(self) -> Dim:
        return sum(block.shape[0] for block in self.blocks)

    @property
    def is_uniform(self) -> bool:
        """Whether there are items, and all have one shape."""
        return bool(self.blocks) and all(block.shape[1:] == self.blocks[0].shape[1:] for block in self.blocks)

    def extended(self, blocks: Iterable[Node]) -> TensorSequence:
        added = tuple(block for block in blocks if block.shape[0] != 0)
        for block in added:
            if block.dtype != self.dtype:
                raise InputError(f"a sequence of {self.dtype} cannot hold {block.dtype}.")
        return replace(self, known_blocks=self.known_blocks + added)

    def appended(self, *items: Node) -> TensorSequence:
        return self.extended(item[None] for item in items)

    def part(self, start: Dim, stop: Dim) -> TensorSequence:
        kept = []
        for block in self.blocks:
            count = block.shape[0]
            if start < count and stop > 0:
                kept.append(block[start if start > 0 else 0 : stop])
            start, stop = start - count, stop - count
        return TensorSequence(self.dtype).extended(kept)

    def at(self, position: Node) -> Node:
        """Among like items the GPU picks, so that the position may vary."""
        if not position.is_constant and self.is_uniform:
            return ir.take(ir.concat(self.blocks), position)
        place = self.place_of(position, self.length - 1)
        return self.part(place, place + 1).blocks[0][0]

    def place_of(self, position: Node, last: Dim) -> Dim:
        """A position from the front, which may be at most `last`."""
        (place,) = ir.sizes_of(position)
        if not -self.length <= place <= last:
            raise InputError(f"position {place} is out of range for a sequence of {self.length} tensors.")
        return place + self.length if place < 0 else place


Value: TypeAlias = Node | TensorSequence | None


def described(value: Value) -> str:
    return "an empty optional" if value is None else "a tensor" if isinstance(value, Node) else "a sequence"


def require_tensor(value: Value) -> Node:
    if not isinstance(value, Node):
        raise InputError(f"needs a tensor, but got {described(value)}.")
    return value


def require_sequence(value: Value) -> TensorSequence:
    if not isinstance(value, TensorSequence):
        raise InputError(f"needs a sequence, but got {described(value)}.")
    return value
