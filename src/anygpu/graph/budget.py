"""Holds the trace of a model's file to the limits. The user's own operations, and the passes, have no budget."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from anygpu import limits
from anygpu.graph.expr import Dim, Shape, example, is_fixed
from anygpu.graph.node import Node

# The limit on operations is enough for tensors up to this size.
_SMALL = 1 << 20
_ITEMS_AN_OPERATION = 64


@dataclass
class Budget:
    """`given` is the bytes of weights and inputs. `depth` is how many of the file's nodes are being traced."""

    given: int
    operations: int
    spent: int = 0
    elements: int = 0
    depth: int = 0
    # The small shapes that have passed. Layers repeat them.
    passed: set[Shape] = field(default_factory=set)

    def spend(self, count: int = 1) -> None:
        self.spent += count
        if self.spent > self.operations:
            limits.require_operations(self.spent, self.operations)


current: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextlib.contextmanager
def budgeted(nodes: int, stored_bytes: int, inputs: Iterable[Node]) -> Iterator[None]:
    given = stored_bytes
    for x in inputs:
        limits.require_axes(shape := _examples(x.shape), "an input")
        given += math.prod(shape) * x.dtype.itemsize
    token = current.set(Budget(given, limits.operations_allowed(nodes, given)))
    try:
        yield
    finally:
        current.reset(token)


def charge(shape: Shape, cost: int) -> None:
    """Count an operation that gives a tensor of this shape, at `cost` for each element."""
    if (budget := current.get()) is not None:
        budget.spend()
        if is_fixed(shape) and shape in budget.passed:
            return
        limits.require_size(sizes := tuple(_examples(shape)), budget.given)
        if (count := math.prod(sizes)) > _SMALL:
            budget.elements += count * cost
            limits.require_work(budget.elements, budget.given)
        else:
            budget.passed.add(sizes)


def charge_items(count: int) -> None:
    """Count the copying of a list."""
    if (budget := current.get()) is not None:
        budget.spend(count // _ITEMS_AN_OPERATION)


def require_foldable(shape: Sequence[Dim]) -> None:
    if (budget := current.get()) is not None:
        limits.require_foldable(_examples(shape), budget.given)


def require_table(*shape: Dim) -> None:
    """Call before NumPy makes a table whose size a file chooses."""
    if (budget := current.get()) is not None:
        # Tables are worked out in 64 bits, through several temporaries.
        limits.require_foldable(_examples(shape), budget.given, "a table", cost=4)


def require_size(shape: Sequence[Dim], subject: str) -> None:
    if (budget := current.get()) is not None:
        limits.require_size(_examples(shape), budget.given, subject)


def require_operations(count: Dim) -> None:
    """Call before a loop that makes an operation or more each time round."""
    if (budget := current.get()) is not None:
        limits.require_operations(budget.spent + example(count), budget.operations)


def require_trips(trips: int) -> None:
    if (budget := current.get()) is not None:
        limits.require_trips(trips, budget.given)


def is_running_out() -> bool:
    return (budget := current.get()) is not None and 2 * budget.spent > budget.operations


def _examples(shape: Sequence[Dim]) -> list[int]:
    return [example(size) for size in shape]
