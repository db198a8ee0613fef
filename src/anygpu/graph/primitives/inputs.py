"""Inputs, and the values that decide shapes and branches where they are not constants.

A small input is pinned: the plan holds for that value alone. Anything else is read back in the middle of each run,
which binds symbols. Their examples come from NumPy, or from a run that an earlier plan did not hold for.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from anygpu import limits
from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.graph.dtypes import INT32, INT32_MAX, INT32_MIN, Array, DType, is_float, is_wide, widened
from anygpu.graph.expr import Dim, Guards, Int, Shape, example, symbol
from anygpu.graph.graph import ancestors, attribute, current_source
from anygpu.graph.node import Node, Parameter, Primitive
from anygpu.graph.primitives.constants import Constant, Sizes, constant
from anygpu.graph.primitives.formulas import formulas_of, is_known
from anygpu.graph.ranges import Range
from anygpu.graph.reference import evaluate

__all__ = [
    "PIN_LIMIT", "Input", "Pin", "Read", "Reads", "ValueNeededError", "number_of", "pairs_of", "placeholder",
    "sizes_of", "value_of",
]  # fmt: skip

# The most elements of a tensor that may decide shapes and branches.
PIN_LIMIT = 64
# Intermediate values up to this size are kept, so that a later read need not compute them again.
_REMEMBERED = 1 << 20


class ValueNeededError(UnsupportedError):
    """The trace cannot go on without the value of an input."""


@dataclass(eq=False)
class Pin:
    """An input's value in the run being traced, or else a way to `download` it. `used` means that it is pinned."""

    value: Array | None
    used: bool = False
    download: Callable[[], Array] | None = None
    reads: "Reads | None" = None


class Input(Primitive):
    """`stored` is the dtype on the GPU, for an input that is there already."""

    port: str
    pin: Pin
    stored: DType | None

    is_given = is_data = is_pinnable = True
    needs_kernel = False

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range | None:
        return None if self.stored is None else Range.of(self.stored)


def placeholder(name: str, shape: Shape, dtype: DType, pin: Pin, stored: DType | None = None) -> Node:
    if 0 in shape:
        limits.require_axes([example(size) for size in shape], f"input {quoted(name)}")
        return constant(np.zeros(tuple(map(int, shape)), dtype))
    return Node(Input(name, pin, stored), (), shape, dtype)


class Read(NamedTuple):
    """What a tensor's 32-bit words are expected to be, and the model's node that needs them.

    A 64-bit integer is read as one word, which is the lowest int32 if it does not fit. Then it is read as two.
    """

    words: Shape
    source: str


@dataclass(eq=False)
class Reads:
    """The read-backs of one trace."""

    guards: Guards
    observed: Sequence[Array] = ()
    taken: dict[Node, Read] = field(default_factory=dict)
    known: dict[Node, Array] = field(default_factory=dict)

    def words(self, x: Node) -> Shape:
        if x not in self.taken:
            if example(x.size) > PIN_LIMIT:
                raise UnsupportedError(f"a size or a branch depends on more than {PIN_LIMIT} computed values.")
            number = len(self.taken)
            seen = self.observed[number] if number < len(self.observed) else None
            words = (seen if seen is not None and _tells_value(seen, x) else _as_words(self._guess(x))).tolist()
            step = len(words) // int(x.size) if words else 1
            # Symbols are positive, so anything else is expected as it is.
            counts = {at for at in range(0, len(words), step) if words[at] > 0 and not any(words[at + 1 : at + step])}
            expected = tuple(
                symbol(f"r{number}_{at}", word, word, self.guards) if at in counts and x.dtype.kind in "iu" else word
                for at, word in enumerate(words)
            )
            self.taken[x] = Read(expected, current_source.get())
            attribute([x], [current_source.get()])
        return self.taken[x].words

    def _guess(self, x: Node) -> Array:
        pending = ancestors([x], stop=lambda node: node.is_constant or node in self.known)
        for node in pending:
            if node.is_a(Input) and node not in self.known:
                pin = Input.of(node).pin
                self.known[node] = pin.download() if pin.download else _given(node)
        kept = [node for node in pending if not node.is_constant and example(node.size) <= _REMEMBERED]
        # Evaluating specialises every size, which a guess must not.
        assumed = dict(self.guards.assumed)
        self.known.update(zip(kept, evaluate(kept, self.known)))
        self.guards.assumed = assumed
        return self.known[x]


def _as_words(value: Array) -> Array:
    is_short = value.dtype.kind in "iu" and is_wide(value.dtype) and ((value > INT32_MIN) & (value <= INT32_MAX)).all()
    return np.ravel(value).astype(INT32 if is_short else widened(value.dtype)).view(INT32)


def _tells_value(words: Array, x: Node) -> bool:
    if not is_wide(x.dtype):
        return words.size == int(x.size)
    return words.size == 2 * int(x.size) or (
        words.size == int(x.size) and x.dtype.kind != "f" and INT32_MIN not in words
    )


# What a node or anything before it is like, so that each branch of a long graph does not walk all of it again.
_traits: weakref.WeakKeyDictionary[Node, frozenset[str]] = weakref.WeakKeyDictionary()


def must_read(x: Node) -> bool:
    """Whether a value is one to read back. A float that is compared may differ in every run."""
    for node in ancestors([x], stop=lambda node: node.is_constant or node in _traits):
        if node not in _traits:
            own = frozenset() if node.is_constant else _own_traits(node).union(*map(_traits.__getitem__, node.inputs))
            _traits[node] = own
    found = _traits[x]
    return "unknown" in found or found >= {"compares", "float input"} or found >= {"input", "heavy"}


def _own_traits(node: Node) -> frozenset[str]:
    is_input = node.is_a(Input)
    holds = {
        "unknown": node.is_a(Parameter)
        or (is_input and (example(node.size) > PIN_LIMIT or Input.of(node).pin.download)),
        "input": is_input,
        "float input": is_input and node.dtype.kind == "f",
        "compares": node.dtype.kind == "b" and node.inputs and node.inputs[-1].dtype.kind == "f",
        "heavy": not node.primitive.is_pinnable,
    }
    return frozenset(trait for trait, has in holds.items() if has)


def value_of(x: Node) -> Array:
    """The value of a tensor that decides a shape or a branch. The plan is specialised on it."""
    if isinstance(x.primitive, Constant):
        return x.primitive.value
    if (found := _from_sizes(x)) is not None:
        return np.array([int(size) for size in found], x.dtype).reshape(tuple(map(int, x.shape)))
    if must_read(x):
        words = np.array([int(word) for word in _read(x)], INT32)
        is_short = is_wide(x.dtype) and words.size == int(x.size)
        return words.view(INT32 if is_short else widened(x.dtype)).astype(x.dtype).reshape(tuple(map(int, x.shape)))
    inputs = [node for node in ancestors([x], stop=lambda node: node.is_constant) if node.is_a(Input)]
    known = {node: _given(node) for node in inputs}
    for node in inputs:
        Input.of(node).pin.used = True
    return evaluate([x], known)[0]


def number_of(x: Node, name: str) -> Any:
    """The one element of a tensor that decides a shape or a setting, as a Python number."""
    if x.size != 1:
        raise InputError(f"{name} must have one element, but has shape {x.shape}.")
    return value_of(x).item()


def sizes_of(x: Node) -> list[Dim]:
    """An integer tensor's elements, symbolic where they can be."""
    limits.require_items(example(x.size))
    if isinstance(x.primitive, Sizes):
        return list(x.primitive.value.flat)
    if (known := _from_sizes(x)) is not None:
        return known
    if x.dtype.kind == "i" and must_read(x):
        if len(words := _read(x)) == int(x.size):
            return list(words)
        pairs = zip(words[::2], words[1::2])
        return [low if isinstance(low, Int) else low % 2**32 + high * 2**32 for low, high in pairs]
    values = value_of(x)
    if is_float(x.dtype) and not np.isfinite(values).all():
        raise InputError("sizes, axes and counts cannot be infinite or NaN.")
    return [int(size) for size in values.flat]


def _from_sizes(x: Node) -> list[Dim] | None:
    """An integer tensor's elements, if they depend on sizes alone."""
    found = None if x.is_constant or x.dtype.kind not in "iub" else formulas_of(x)
    return found if found is not None and all(map(is_known, found)) else None


def pairs_of(x: Node) -> list[tuple[Dim, Dim]]:
    """The rows of a tensor of paddings."""
    sizes = sizes_of(x)
    if len(sizes) % 2:
        raise InputError(f"paddings come in pairs, but have shape {x.shape}.")
    return list(zip(sizes[::2], sizes[1::2]))


def _read(x: Node) -> Shape:
    nodes = ancestors([x], stop=lambda node: node.is_constant)
    if any(node.is_a(Parameter) for node in nodes):
        raise UnsupportedError("a size inside a loop depends on the loop's state.")
    reads = next(Input.of(node).pin.reads for node in nodes if node.is_a(Input))
    if reads is None:
        raise ValueNeededError("a size or a branch depends on values that only a run can compute.")
    return reads.words(x)


def _given(node: Node) -> Array:
    value = Input.of(node).pin.value
    if value is None:
        raise ValueNeededError(f"a size or a branch depends on the value of input {quoted(Input.of(node).port)}.")
    return value
