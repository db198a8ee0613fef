"""`emit`, which makes every node and folds what is already known."""

from collections.abc import Iterable, Sequence
from typing import Any

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph.budget import charge, require_foldable
from anygpu.graph.dtypes import Array, DType, format_of
from anygpu.graph.expr import Dim, Int, Shape, example, product
from anygpu.graph.node import Node, Primitive
from anygpu.graph.primitives.constants import Empty, Literal, Sizes, constant, empty, fit, sizes
from anygpu.graph.reference import evaluate, evaluate_node

__all__ = ["emit", "rebuild"]

# Results up to this many elements are folded at once, so that passes see them as plain constants.
_FOLD_NOW = 4096
# So is the end of a chain of this many larger ones, as each link that is used is computed from the chain's start.
_LONGEST_UNFOLDED = 64
# A broadcast larger than this costs less to compute on the GPU than to store.
_FOLD_EXPANSION = 65536


def emit(primitive: Primitive, inputs: Sequence[Node], shape: Iterable[Dim], dtype: DType) -> Node:
    """Make a node, or whatever simpler thing it comes to."""
    shape = tuple(size if isinstance(size, Int) else int(size) for size in shape)
    charge(shape, primitive.numpy_cost)
    if not all(size > 0 for size in shape):
        if any(size < 0 for size in shape):
            raise InputError(f"{primitive.name}: the result would have a negative size, in shape {shape}.")
        return empty(shape, dtype)
    if any(x.is_a(Empty) for x in inputs):
        # Such as a product of no depth, which is folded, since kernels take no empty operands.
        inputs = [constant(evaluate([x], {})[0]) if x.is_a(Empty) else x for x in inputs]
        shape = tuple(map(int, shape)) if all(x.is_constant for x in inputs) else shape
    if format_of(dtype) is not None and primitive.is_arithmetic and primitive.label != "where":
        raise UnsupportedError(f"{primitive.label} cannot compute in {dtype}. Cast to float32 first.")
    if (simpler := primitive.simplified(inputs, shape)) is not None:
        return simpler
    static = not any(isinstance(size, Int) for size in (*shape, *_flat(vars(primitive).values())))
    count = product(shape)
    expands = primitive.may_expand and static and count > max([_FOLD_EXPANSION, *(example(x.size) for x in inputs)])
    is_constant = static and not expands and primitive.is_foldable and all(x.is_constant for x in inputs)
    node = Node(primitive, inputs, shape, dtype, is_constant)
    if is_constant and count > _FOLD_NOW:
        require_foldable(shape)
    elif static and count <= _FOLD_NOW and all(x.is_a(Literal) for x in inputs):
        values = [Literal.of(x).value for x in inputs]
        if is_constant:
            return constant(evaluate_node(node, values))
        if (folded := _fold_sizes(node, values)) is not None and not _would_wrap(folded):
            return folded
    is_due = node.unfolded > _LONGEST_UNFOLDED and (primitive.is_arithmetic or primitive.is_view)
    return constant(evaluate([node], {})[0]) if is_due else node


def rebuild(node: Node, inputs: Sequence[Node], shape: Shape | None = None, primitive: Primitive | None = None) -> Node:
    """The same operation on other inputs."""
    return emit(primitive or node.primitive, inputs, node.shape if shape is None else shape, node.dtype)


def _flat(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, tuple) else (value,))]


def _would_wrap(x: Node) -> bool:
    return isinstance(x.primitive, Sizes) and not fit(x.primitive.value.flat, x.dtype)


def _fold_sizes(node: Node, values: Sequence[Array]) -> Node | None:
    """Shape arithmetic, carried out on expressions."""
    if node.dtype.kind not in "iub" or any(x.dtype.kind == "f" for x in node.inputs):
        return None
    result = node.primitive.on_sizes(node, values)
    return None if result is None else sizes(result, node.dtype)
