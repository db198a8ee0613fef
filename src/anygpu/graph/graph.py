"""Whole graphs: walking them, and naming the model's own nodes that each node stands for."""

import contextlib
import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from anygpu.graph.dtypes import DType
from anygpu.graph.expr.core import post_order
from anygpu.graph.node import Node, Primitive

# A node that a pass moves down a long chain would gather the names of all of it.
_MOST_SOURCES = 128
# The model's own node that is being traced.
current_source: ContextVar[str] = ContextVar("current_source", default="")
_inputs = operator.attrgetter("inputs")


@dataclass(frozen=True)
class Graph:
    outputs: dict[str, Node]

    def nodes(self) -> list[Node]:
        """The nodes that the outputs need, inputs first. Dead code is simply not reached."""
        return ancestors(self.outputs.values())

    @functools.cached_property
    def live(self) -> list[Node]:
        """The nodes that a run computes or is given, inputs first. Most passes change nothing, and share this list."""
        return [x for x in post_order(self.outputs.values(), _live_inputs) if not x.is_constant]

    @functools.cached_property
    def readers(self) -> Counter[Node]:
        """How often each node is an operand or an output."""
        return Counter(itertools.chain(self.outputs.values(), *map(_inputs, self.live)))

    def has(self, *primitives: type[Primitive]) -> bool:
        """Whether a run computes one of these."""
        return any(issubclass(kind, primitives) for kind in self._kinds)

    @functools.cached_property
    def labels(self) -> set[str]:
        """Those of the primitives that a run computes."""
        return {node.primitive.label for node in self.live}

    @functools.cached_property
    def dtypes(self) -> set[DType]:
        """Of all that a run computes or reads."""
        return {node.dtype for node in self.readers}

    @functools.cached_property
    def _kinds(self) -> set[type[Primitive]]:
        return {type(node.primitive) for node in self.live}


@dataclass(frozen=True, eq=False)
class Body:
    """A branch, or the inside of a loop: a graph that reads nothing but its parameters and constants."""

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they read, inputs first. A node where `stop` holds is listed, but not entered."""
    return post_order(roots, _inputs if stop is None else lambda node: () if stop(node) else node.inputs)


def _live_inputs(node: Node) -> tuple[Node, ...]:
    return () if node.is_constant else node.inputs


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
    if not (pending := [node for node in roots if node.sources is None]):
        return
    names = tuple(dict.fromkeys(sources))
    if len(names) > _MOST_SOURCES:
        names = names[: _MOST_SOURCES // 2] + names[-_MOST_SOURCES // 2 :]
    for node in pending:
        if node.sources is None:
            node.sources, node._principal = ((), "") if node.is_constant else (names, principal)
            pending += node.inputs


def inherit(roots: Iterable[Node], original: Node) -> None:
    """The new nodes under the roots do the work of `original`."""
    attribute(roots, original.sources or (), original.principal)
