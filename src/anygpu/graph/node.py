"""The graph's nodes. Each computes one tensor; docs/architecture.md lists the operations."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anygpu.graph.dtypes import DType
from anygpu.graph.expr import Dim, Shape, product

_serials = itertools.count()
# A node that a pass moves down a long chain would gather the names of all of it.
_MOST_SOURCES = 128
# The model's own node that is being traced.
current_source: ContextVar[str] = ContextVar("current_source", default="")
# `ir` fills these, as its functions need this file.
OPERATORS: dict[str, Callable[..., Node]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Node]] = {}


def _operator(function: str, swapped: bool = False) -> Callable[[Node, Any], Node]:
    def method(self: Node, other: Any) -> Node:
        return OPERATORS["elementwise"](function, *((other, self) if swapped else (self, other)))

    return method


class Node:
    """Immutable, apart from its sources. A node is always made after its inputs, so serials order a graph.

    It has NumPy's operators, but `==` stays identity, and `/` on integers rounds towards zero.
    """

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
        self, op: str, inputs: Iterable[Node], shape: Shape, dtype: DType, attrs: dict[str, Any], is_constant: bool
    ) -> None:
        self.op, self.shape, self.dtype, self.attrs = op, shape, dtype, attrs
        self.inputs: tuple[Node, ...] = tuple(inputs)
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

    def decomposition(self, inputs: list[Node]) -> Node:
        """A composite's meaning, in simpler operations on the given inputs."""
        return DECOMPOSITIONS[self.op](self, *inputs)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __mod__, __and__, __or__, __xor__ = _operator("mod"), _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __array_ufunc__ = None

    def __neg__(self) -> Node:
        return OPERATORS["elementwise"]("negative", self)

    def __invert__(self) -> Node:
        return OPERATORS["elementwise"]("not", self)

    def __getitem__(self, key: Any) -> Node:
        return OPERATORS["subscript"](self, key)

    def __repr__(self) -> str:
        return f"{self.attrs.get('function', self.op)}#{self.serial}:{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Graph:
    outputs: dict[str, Node]

    def nodes(self) -> list[Node]:
        """The nodes that the outputs need, inputs first. Dead code is simply not reached."""
        return ancestors(self.outputs.values())


@dataclass(frozen=True, eq=False)
class Body:
    """A branch, or the inside of a loop: a graph that reads nothing but its parameters and constants."""

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and all that they read, inputs first. A node where `stop` holds is listed, but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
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
