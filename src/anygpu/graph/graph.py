"""Whole graphs: walking them, and naming the model's own nodes that each node stands for."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from anygpu.graph.expr.core import post_order
from anygpu.graph.node import Node

# A node that a pass moves down a long chain would gather the names of all of it.
_MOST_SOURCES = 128
# The model's own node that is being traced.
current_source: ContextVar[str] = ContextVar("current_source", default="")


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
    return post_order(roots, lambda node: () if stop(node) else node.inputs)


def readers_of(nodes: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.inputs:
            readers[operand].append(node)
    return readers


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
