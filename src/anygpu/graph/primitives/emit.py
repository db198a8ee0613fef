"""`emit`, which makes every node and folds what is already known."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence, Set
from contextvars import ContextVar

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph.budget import charge, require_foldable
from anygpu.graph.dtypes import Array, DType, format_of
from anygpu.graph.expr import Dim, Int, Shape, example, is_fixed, product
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

_with_recipes: ContextVar[Set[Node]] = ContextVar("with_recipes", default=frozenset())


@contextlib.contextmanager
def keeping_recipes(weights: Iterable[Node]) -> Iterator[None]:
    """What is made from these is folded later, however small, so that the same can be made from other weights."""
    token = _with_recipes.set({x for x in weights if x.is_constant and x.size != 1})
    try:
        yield
    finally:
        _with_recipes.reset(token)


def emit(primitive: Primitive, inputs: Sequence[Node], shape: Iterable[Dim], dtype: DType) -> Node:
    """Make a node, or whatever simpler thing it comes to."""
    if not is_fixed(shape := tuple(shape)):
        shape = tuple(size if isinstance(size, Int) else int(size) for size in shape)
    charge(shape, primitive.numpy_cost)
    for size in shape:
        if not size > 0:
            return _empty(primitive, shape, dtype)
    for operand in inputs:
        if isinstance(operand.primitive, Empty):
            # Such as a product of no depth, which is folded, since kernels take no empty operands.
            inputs = [constant(evaluate([x], {})[0]) if x.is_a(Empty) else x for x in inputs]
            shape = tuple(map(int, shape)) if all(x.is_constant for x in inputs) else shape
            break
    if primitive.is_arithmetic and format_of(dtype) is not None and primitive.label != "where":
        raise UnsupportedError(f"{primitive.label} cannot compute in {dtype}. Cast to float32 first.")
    if (simpler := primitive.simplified(inputs, shape)) is not None:
        return simpler
    for x in inputs:
        if not x.is_constant and not isinstance(x.primitive, Sizes):
            return Node(primitive, inputs, shape, dtype)
    return _folded(primitive, inputs, shape, dtype)


def _empty(primitive: Primitive, shape: Shape, dtype: DType) -> Node:
    if any(size < 0 for size in shape):
        raise InputError(f"{primitive.name}: the result would have a negative size, in shape {shape}.")
    return empty(shape, dtype)


def _folded(primitive: Primitive, inputs: Sequence[Node], shape: Shape, dtype: DType) -> Node:
    """A node whose inputs are constants or sizes."""
    if not is_fixed(shape) or _has_symbols(primitive):
        return Node(primitive, inputs, shape, dtype)
    count = product(shape)
    expands = primitive.may_expand and count > _FOLD_EXPANSION and all(count > example(x.size) for x in inputs)
    is_constant = not expands and primitive.is_foldable and all(x.is_constant for x in inputs)
    node = Node(primitive, inputs, shape, dtype, is_constant)
    if is_constant and count > _FOLD_NOW:
        require_foldable(shape)
    elif count <= _FOLD_NOW:
        values = [x.primitive.value for x in inputs if isinstance(x.primitive, Literal)]
        if len(values) == len(inputs) and (count == 1 or _with_recipes.get().isdisjoint(inputs)):
            if is_constant and primitive.is_layout:
                # The commonest fold by far, and one that cannot fail.
                return constant(primitive.evaluate(node, tuple(map(int, shape)), *values))
            if is_constant:
                return constant(evaluate_node(node, values))
            if (folded := _fold_sizes(node, values)) is not None and not _would_wrap(folded):
                return folded
    is_due = node.unfolded > _LONGEST_UNFOLDED and (primitive.is_arithmetic or primitive.is_view)
    return constant(evaluate([node], {})[0]) if is_due else node


def rebuild(node: Node, inputs: Sequence[Node], shape: Shape | None = None, primitive: Primitive | None = None) -> Node:
    """The same operation on other inputs."""
    return emit(primitive or node.primitive, inputs, node.shape if shape is None else shape, node.dtype)


def _has_symbols(primitive: Primitive) -> bool:
    for value in vars(primitive).values():
        if isinstance(value, Int) or (isinstance(value, tuple) and any(isinstance(item, Int) for item in value)):
            return True
    return False


def _would_wrap(x: Node) -> bool:
    return isinstance(x.primitive, Sizes) and not fit(x.primitive.value.flat, x.dtype)


def _fold_sizes(node: Node, values: Sequence[Array]) -> Node | None:
    """Shape arithmetic, carried out on expressions."""
    if node.dtype.kind not in "iub" or any(x.dtype.kind == "f" for x in node.inputs):
        return None
    result = node.primitive.on_sizes(node, values)
    return None if result is None else sizes(result, node.dtype)
