"""The graph's nodes. Each computes one tensor; docs/architecture.md lists the operations."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from anygpu.dtypes import DType
from anygpu.expr import Dim, Shape, product

_serials = itertools.count()
# A node that a pass moves down a long chain would gather the names of all of it.
_MOST_SOURCES = 128
# The model's own node that is being traced.
current_source: ContextVar[str] = ContextVar("current_source", default="")


class Node:
    """Immutable, apart from its sources. A node is always made after its inputs, so serials order a graph."""

    __slots__ = (
        "__weakref__",
        "_principal",
        "attrs",
        "dtype",
        "inputs",
        "is_constant",
        "op",
        "serial",
        "shape",
        "sources",
        "unfolded",
    )

    def __init__(
        self, op: str, inputs: Iterable[Self], shape: Shape, dtype: DType, attrs: dict[str, Any], is_constant: bool
    ) -> None:
        self.op, self.shape, self.dtype, self.attrs = op, shape, dtype, attrs
        self.inputs: tuple[Self, ...] = tuple(inputs)
        # Large constants are folded only when their bytes are needed, which on a second trace they are not.
        self.is_constant = is_constant
        # The longest chain of operations that folding it takes.
        self.unfolded: int = 1 + max(x.unfolded for x in self.inputs) if is_constant and self.inputs else 0
        # The model's own nodes that this one stands for; None until a reader or a pass has said.
        self.sources: tuple[str, ...] | None = None
        self._principal = ""
        self.serial = next(_serials)

    @property
    def principal(self) -> str:
        """The source whose work this is. A convolution with a batch norm folded in is still the convolution's."""
        return self._principal or (self.sources[-1] if self.sources else "")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def decomposition(self, inputs: list[Self]) -> Self:
        """A composite's meaning, in simpler operations on the given inputs."""
        raise NotImplementedError(self.op)

    def __repr__(self) -> str:
        return f"{self.attrs.get('function', self.op)}#{self.serial}:{self.dtype}{list(self.shape)}"


N = TypeVar("N", bound=Node)


@dataclass(frozen=True)
class Graph(Generic[N]):
    outputs: dict[str, N]

    def nodes(self) -> list[N]:
        """The nodes that the outputs need, inputs first. Dead code is simply not reached."""
        return ancestors(self.outputs.values())


@dataclass(frozen=True, eq=False)
class Body(Generic[N]):
    """A branch, or the inside of a loop: a graph that reads nothing but its parameters and constants."""

    parameters: tuple[N, ...]
    results: tuple[N, ...]


def ancestors(roots: Iterable[N], stop: Callable[[N], bool] = lambda node: False) -> list[N]:
    """The roots and all that they read, inputs first. A node where `stop` holds is listed, but not entered."""
    order: list[N] = []
    seen: set[N] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((operand, False) for operand in reversed(node.inputs))
    return order


@contextlib.contextmanager
def tracing(source: str) -> Iterator[None]:
    token = current_source.set(source)
    try:
        yield
    finally:
        current_source.reset(token)


def attribute(roots: Iterable[Node], sources: Iterable[str], principal: str = "") -> None:
    """Name the sources of every node under the roots that has none yet."""
    names = tuple(dict.fromkeys(sources))
    if len(names) > _MOST_SOURCES:
        names = names[: _MOST_SOURCES // 2] + names[-_MOST_SOURCES // 2 :]
    for node in ancestors(roots, stop=lambda node: node.sources is not None):
        if node.sources is None:
            node.sources, node._principal = ((), "") if node.is_constant else (names, principal)


def inherit(roots: Iterable[Node], original: Node) -> None:
    """The new nodes under the roots do the work of `original`."""
    attribute(roots, original.sources or (), original.principal)
