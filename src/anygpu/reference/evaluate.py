"""Evaluates a graph, one node at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.dtypes import Array
from anygpu.ir import Body, Node, ancestors
from anygpu.reference.primitives import PRIMITIVES

# Is shown a node with its operands and its value, and returns the value to go on with.
Observer = Callable[[Node, Sequence[Array], Array], Array]


def evaluate(roots: Iterable[Node], known: Mapping[Node, Array], observe: Observer | None = None) -> list[Array]:
    """The roots' values, given those of the inputs. Symbolic sizes are specialised."""
    roots = list(roots)
    order = ancestors(roots, stop=known.__contains__)
    readers = Counter(roots) + Counter(operand for node in order for operand in node.inputs)
    values: dict[Node, Array] = {}
    for node in order:
        if node in known:
            values[node] = known[node]
            continue
        operands = [values[operand] for operand in node.inputs]
        values[node] = _CONTROL.get(node.op, evaluate_node)(node, operands)
        if observe is not None:
            values[node] = observe(node, operands, values[node])
        for operand in node.inputs:
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return [values[root] for root in roots]


def _run(body: Body[Node], arguments: Sequence[Array]) -> list[Array]:
    return evaluate(body.results, dict(zip(body.parameters, arguments)))


def _loop(node: Node, operands: Sequence[Array]) -> list[Array]:
    (body,) = node.attrs["bodies"]
    state, captured = list(operands[: len(body.results)]), operands[len(body.results) :]
    while state[0]:
        state = _run(body, [*state, *captured])
    return state


# The value of a branch or a loop is a list, from which `result` picks.
_CONTROL: dict[str, Callable[[Node, Any], Any]] = {
    "if": lambda node, operands: _run(node.attrs["bodies"][0 if operands[0] else 1], operands[1:]),
    "loop": _loop,
    "result": lambda node, operands: operands[0][node.attrs["place"]],
    "copy": lambda node, operands: operands[0],
}


def evaluate_node(node: Node, operands: Sequence[Array]) -> Array:
    if node.op not in PRIMITIVES:
        stand_ins = [type(node)("input", (), value.shape, value.dtype, {}, False) for value in operands]
        body = node.decomposition(stand_ins)
        for part in ancestors([body]):
            part.sources = node.sources
        return evaluate([body], dict(zip(stand_ins, operands)))[0]
    symbolic = any(operand.dtype == object for operand in operands)
    with np.errstate(all="ignore"):
        result = PRIMITIVES[node.op](node, tuple(map(int, node.shape)), *operands)
        return np.asarray(result, object if symbolic else node.dtype)
