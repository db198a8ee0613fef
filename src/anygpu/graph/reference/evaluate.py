"""Evaluates a graph, one node at a time."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.graph import Node, ancestors, current_source
from anygpu.graph.dtypes import Array
from anygpu.graph.expr import example
from anygpu.graph.reference.primitives import PRIMITIVES
from anygpu.limits import Trips

# Is shown a node with its operands and its value, and returns the value to go on with.
Observer = Callable[[Node, Sequence[Array], Array], Array]


def evaluate(roots: Iterable[Node], known: Mapping[Node, Array], observe: Observer | None = None) -> list[Array]:
    """The roots' values, given those of the inputs. Symbolic sizes are specialised."""
    schedule = _Schedule(list(roots), known)
    return schedule.run(known, Trips(lambda: _given_bytes(schedule.order)), observe)


def _given_bytes(nodes: Sequence[Node]) -> int:
    inner = ancestors(result for node in nodes for body in node.attrs.get("bodies", ()) for result in body.results)
    return sum(
        example(x.size) * x.dtype.itemsize for x in {*nodes, *inner} if x.op in ("input", "constant", "external")
    )


class _Schedule:
    """The nodes in order, and after each the values that nothing more reads."""

    def __init__(self, roots: Sequence[Node], known: Container[Node]) -> None:
        self.roots, self.order = roots, ancestors(roots, stop=known.__contains__)
        last_readers = {operand: node for node in self.order if node not in known for operand in node.inputs}
        for root in roots:
            last_readers.pop(root, None)
        self._spent: dict[Node, list[Node]] = {}
        for operand, reader in last_readers.items():
            self._spent.setdefault(reader, []).append(operand)

    def run(self, known: Mapping[Node, Array], trips: Trips, observe: Observer | None = None) -> list[Array]:
        values: dict[Node, Any] = {}
        for node in self.order:
            if node in known:
                values[node] = known[node]
                continue
            operands = [values[operand] for operand in node.inputs]
            control = _CONTROL.get(node.op)
            values[node] = evaluate_node(node, operands) if control is None else control(node, operands, trips)
            if observe is not None:
                values[node] = observe(node, operands, values[node])
            for operand in self._spent.get(node, ()):
                del values[operand]
        return [values[root] for root in self.roots]


def _branch(node: Node, operands: Sequence[Array], trips: Trips) -> list[Array]:
    body = node.attrs["bodies"][0 if operands[0] else 1]
    known = dict(zip(body.parameters, operands[1:]))
    return _Schedule(body.results, known).run(known, trips)


def _loop(node: Node, operands: Sequence[Array], trips: Trips) -> list[Array]:
    (body,) = node.attrs["bodies"]
    constants = [x for x in ancestors(body.results, stop=lambda x: x.is_constant) if x.is_constant]
    known = dict(zip([*body.parameters, *constants], [*operands, *evaluate(constants, {})]))
    schedule, state = _Schedule(body.results, known), list(operands[: len(body.results)])
    while state[0]:
        trips.add(_named(node), node.attrs["is_counted"])
        state = schedule.run(known, trips)
        known.update(zip(body.parameters, state))
    return state


# The value of a branch or a loop is a list, from which `result` picks.
_CONTROL: dict[str, Callable[[Node, Any, Trips], Any]] = {
    "if": _branch,
    "loop": _loop,
    "result": lambda node, operands, trips: operands[0][node.attrs["place"]],
    "copy": lambda node, operands, trips: operands[0],
}


def _named(node: Node) -> str:
    return node.sources[-1] if node.sources else current_source.get() or node.op


def evaluate_node(node: Node, operands: Sequence[Array]) -> Array:
    if node.op not in PRIMITIVES:
        stand_ins = [type(node)("input", (), value.shape, value.dtype, {}, False) for value in operands]
        body = node.decomposition(stand_ins)
        for part in ancestors([body]):
            part.sources = node.sources
        return evaluate([body], dict(zip(stand_ins, operands)))[0]
    symbolic = any(operand.dtype == object for operand in operands)
    try:
        with np.errstate(all="ignore"):
            result = PRIMITIVES[node.op](node, tuple(map(int, node.shape)), *operands)
            return np.asarray(result, object if symbolic else node.dtype)
    except MemoryError as error:
        raise UnsupportedError(f"node {quoted(_named(node))} needs more memory than there is.") from error
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        # Operations check their operands as a node is made. This is for what a damaged file gets past them.
        shapes = ", ".join(f"{x.dtype} {x.shape}" for x in operands)
        subject = f"node {quoted(_named(node))}"
        raise InputError(f"{subject}: its attributes and inputs ({shapes}) do not fit: {error}.") from error
