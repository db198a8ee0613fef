"""The elements of a small tensor as formulas, where `emit` has left it to the GPU: it is made with floats or from data.

Nothing is worked out until a shape needs it, since a formula for a float holds only under guards.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu.graph.dtypes import FLOAT32, FLOAT64, Array, format_of
from anygpu.graph.expr import Dim, Int, offset_variable, reals
from anygpu.graph.expr.index import is_size
from anygpu.graph.graph import ancestors
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import Sizes, fit
from anygpu.graph.reference import evaluate

__all__ = ["formulas_of", "is_known"]

_MOST_ELEMENTS = 64
_MOVES = ("reshape", "transpose", "broadcast", "slice", "concat", "gather")
# These never compare their operands, which may therefore be unknown.
_LINEAR = ("add", "subtract", "negative", "multiply")


def formulas_of(x: Node) -> list[Any] | None:
    """A float is a `reals.Float`. An integer is a `Dim`, in which a variable stands for each number that is unknown."""
    values: dict[Node, Array] = {}
    for node in ancestors([x], stop=lambda node: node.is_constant or not _is_followed(node)):
        if _is_small(node):
            found = _elements(node, values)
            values[node] = _unknown(node) if found is None else np.asarray(found, object).reshape(_shape(node))
    return list(values[x].flat) if x in values else None


def is_known(size: Dim | None) -> bool:
    return size is not None and (not isinstance(size, Int) or is_size(size))


def _shape(x: Node) -> tuple[int, ...]:
    return tuple(map(int, x.shape))


def _is_small(x: Node) -> bool:
    is_plain = (x.dtype.kind in "iub" or x.dtype in (FLOAT32, FLOAT64)) and format_of(x.dtype) is None
    return is_plain and not any(isinstance(size, Int) for size in x.shape) and 0 < x.size <= _MOST_ELEMENTS


def _is_followed(x: Node) -> bool:
    return bool(x.inputs) and x.primitive.is_pinnable and all(map(_is_small, (x, *x.inputs)))


def _unknown(x: Node) -> Array:
    elements = [None if x.dtype.kind == "f" else offset_variable(f"{x.serial}_{at}") for at in range(x.size)]
    return np.array(elements, object).reshape(_shape(x))


def _elements(node: Node, values: dict[Node, Array]) -> Any:
    if node.is_constant:
        (value,) = evaluate([node], {})
        return list(value.flat) if node.dtype.kind == "f" else [int(number) for number in value.flat]
    if isinstance(node.primitive, Sizes):
        return node.primitive.value
    if not _is_followed(node):
        return None
    operands = [values[x] for x in node.inputs]
    if node.primitive.name in _MOVES:
        if node.primitive.name == "gather":
            operands[1:] = evaluate(node.inputs[1:], {}) if all(x.is_constant for x in node.inputs[1:]) else []
        return node.primitive.on_sizes(node, operands) if len(operands) == len(node.inputs) else None
    if any(x.dtype.kind == "f" for x in (node, *node.inputs)):
        found = _with_floats(node, operands)
    elif node.primitive.label in _LINEAR or all(is_known(size) for x in operands for size in x.flat):
        found = node.primitive.on_sizes(node, operands)
    elif node.primitive.name == "cast" and node.dtype.kind != "b":
        # Unknown numbers may wrap. Sums in one dtype cancel all the same, but not across a cast.
        found = [size if is_known(size) else None for size in operands[0].flat]
    else:
        return None
    if found is None or node.dtype.kind == "f":
        return found
    return [
        unknown if size is None or (is_known(size) and not fit([size], node.dtype)) else size
        for size, unknown in zip(np.asarray(found, object).flat, _unknown(node).flat)
    ]


def _with_floats(node: Node, operands: Sequence[Array]) -> Any:
    if (function := _function(node)) is None:
        return None
    with np.errstate(all="ignore"):
        return [function(*items) for items in zip(*(np.broadcast_to(x, _shape(node)).flat for x in operands))]


def _function(node: Node) -> Callable[..., Any] | None:
    """What a node that takes or gives floats does to each element."""
    name, dtype = node.primitive.label, node.dtype
    if name == "cast" and node.inputs[0].dtype.kind != "f":
        return lambda size: reals.as_float(size, dtype) if is_known(size) else None
    if name == "cast" and dtype.kind != "b":
        return lambda x: reals.converted(x, dtype) if dtype.kind == "f" else reals.as_integer("truncate", x)
    if name == "where":
        return lambda condition, a, b: (a if condition else b) if is_known(condition) else None
    if name in ("equal", "less", "less_equal"):
        return lambda a, b: reals.compared(name, a, b)
    if node.primitive.name == "elementwise" and dtype == node.inputs[0].dtype:
        return lambda *items: reals.computed(name, dtype, *items)
    return None
