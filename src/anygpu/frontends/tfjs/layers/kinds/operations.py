"""Arithmetic on a model's tensors outside any layer, and the masks that Keras 3 spells out.

Keras 3 saves such a step under a class of its own, and Keras 2 as a `TFOpLambda` that names a function.
"""

from collections.abc import Callable, Sequence

from anygpu.frontends import common
from anygpu.frontends.tfjs.layers.registry import OPERATIONS, Sizes
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, FLOAT32


def _operation(*names: str) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    return OPERATIONS.register(*names, keeps_dtype=True)


def _binary(function: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    def apply(x: Node, y: Node) -> Node:
        is_mixed = x.dtype != y.dtype and "f" in (x.dtype.kind, y.dtype.kind)
        return function(ir.cast(x, FLOAT32), ir.cast(y, FLOAT32)) if is_mixed else function(x, y)

    return apply


def _reduction(kind: str, is_logical: bool = False) -> Callable[..., Node]:
    def apply(x: Node, *, axis: Sizes | None = None, keepdims: bool = False) -> Node:
        return ir.reduce(kind, ir.cast(x, BOOL) if is_logical else x, axis, keepdims)

    return apply


_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "Add __operators__.add math.add": Node.__add__,
    "Subtract math.subtract": Node.__sub__,
    "Multiply math.multiply": Node.__mul__,
    "Divide TrueDivide math.divide math.truediv": lambda x, y: ir.cast(x, FLOAT32) / ir.cast(y, FLOAT32),
    "Maximum math.maximum": ir.maximum,
    "Minimum math.minimum": ir.minimum,
    "Equal math.equal": ir.equal,
    "NotEqual math.not_equal": common.not_equal,
    "LogicalAnd math.logical_and": lambda x, y: ir.cast(x, BOOL) & ir.cast(y, BOOL),
    "LogicalOr math.logical_or": lambda x, y: ir.cast(x, BOOL) | ir.cast(y, BOOL),
}
for _names, _function in _BINARY.items():
    _operation(*_names.split())(_binary(_function))

_operation("Any", "math.reduce_any")(_reduction("max", is_logical=True))
_operation("All", "math.reduce_all")(_reduction("min", is_logical=True))
for _name in ("Sum", "Mean", "Max", "Min"):
    _operation(_name, f"math.reduce_{_name.lower()}")(_reduction(_name.lower()))


@_operation("ExpandDims")
def expand_dims(x: Node, *, axis: Sizes) -> Node:
    return ir.expand_dims(x, axis)


@_operation("BroadcastTo")
def broadcast_to(x: Node, *, shape: Sequence[int | None]) -> Node:
    own = ir.with_rank(x, len(shape)).shape
    return ir.broadcast_to(x, [before if size is None else size for before, size in zip(own, shape)])


@_operation("ZerosLike")
def zeros_like(x: Node, *, dtype: str | None = None) -> Node:
    return ir.full(x.shape, 0, BOOL if dtype == "bool" else x.dtype)


@_operation("OnesLike")
def ones_like(x: Node, *, dtype: str | None = None) -> Node:
    return ir.full(x.shape, 1, BOOL if dtype == "bool" else x.dtype)
