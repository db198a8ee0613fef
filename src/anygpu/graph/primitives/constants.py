"""Tensors whose elements are known while tracing, as numbers or as expressions on sizes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT32, INT64, UINT64, Array, DType
from anygpu.graph.expr import Dim, Int, Shape, example
from anygpu.graph.expr.index import high, low
from anygpu.graph.node import Node, Primitive
from anygpu.graph.ranges import Range, hull, size_range

__all__ = [
    "Constant", "Empty", "External", "Literal", "Operand", "Sizes", "as_tensor", "constant", "empty", "scalar_of",
    "sizes",
]  # fmt: skip

Operand: TypeAlias = Node | Int | float | Array


class Literal(Primitive):
    value: Array


class Constant(Literal):
    is_data = True

    def evaluate(self, node: Node, shape: tuple[int, ...]) -> Array:
        return self.value


def constant(value: Any, dtype: DType | None = None) -> Node:
    try:
        array = np.asarray(value, dtype)
    except OverflowError:
        raise InputError(f"{dtype} cannot hold the value {value}.") from None
    return Node(Constant(array), (), array.shape, array.dtype, is_constant=True)


class Empty(Primitive):
    """A tensor with a size of 0, whose other sizes stay symbolic."""

    needs_kernel = False

    def evaluate(self, node: Node, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape, node.dtype)


def empty(shape: Shape, dtype: DType) -> Node:
    """One size must be 0."""
    shape = tuple(0 if size == 0 else size for size in shape)
    if any(isinstance(size, Int) for size in shape):
        return Node(Empty(), (), shape, dtype, is_constant=True)
    return constant(np.zeros(tuple(map(int, shape)), dtype))


class Sizes(Literal):
    is_light = is_pinnable = works_in_any_width = True

    def evaluate(self, node: Node, shape: tuple[int, ...]) -> Array:
        return np.reshape([int(size) for size in self.value.flat], shape)

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range:
        return hull(itertools.chain.from_iterable(map(size_range, self.value.flat)))


def sizes(values: Any, dtype: DType = INT64) -> Node:
    """A small integer tensor whose elements may be symbolic, such as a shape."""
    array = np.array(values, object)
    if not any(isinstance(size, Int) for size in array.flat):
        return constant(np.array([int(size) % 2**64 for size in array.flat], UINT64).reshape(array.shape).astype(dtype))
    return Node(Sizes(array), (), array.shape, dtype)


def fit(values: Iterable[Dim], dtype: DType) -> bool:
    """Sizes are exact integers, so arithmetic that leaves its dtype is left to the GPU."""
    if dtype.kind == "b":
        return True
    least, most, values = np.iinfo(dtype).min, np.iinfo(dtype).max, list(values)
    # The GPU is right for every size, so only the answer "yes" needs guards.
    if not all(least <= example(size) <= most for size in values):
        return False
    return all(least <= low(size) <= high(size) <= most or least <= size <= most for size in values)


class Stored(Protocol):
    def read(self, start: int, count: int) -> Array: ...


class External(Primitive):
    stored: Stored
    start: int = 0

    is_data = True

    def evaluate(self, node: Node, shape: tuple[int, ...]) -> Array:
        return self.stored.read(self.start, math.prod(shape) * node.dtype.itemsize).view(node.dtype).reshape(shape)


def external(stored: Stored, shape: Shape, dtype: DType) -> Node:
    """A constant that stays in its file, and is read each time that its bytes are needed."""
    return Node(External(stored, 0), (), shape, dtype, is_constant=True)


def as_tensor(value: Operand, like: DType | None = None) -> Node:
    """Python numbers take the dtype `like` where it can hold their kind."""
    if isinstance(value, Node):
        return value
    if isinstance(value, Int):
        return sizes(value, like if like is not None and like.kind in "iu" else INT64)
    if isinstance(value, np.ndarray | np.generic):
        return constant(value)
    if like is not None and (like.kind == "f" or (like.kind in "iu" and not isinstance(value, float))):
        return constant(value, like)
    return constant(value, FLOAT32 if isinstance(value, float) else None)


def scalar_of(x: Node) -> float | None:
    """The number in a constant of one element."""
    return x.primitive.value.item() if isinstance(x.primitive, Constant) and x.primitive.value.size == 1 else None
