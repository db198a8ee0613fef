"""A checkpoint's tensors, which stay in their files until the GPU needs them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.disk import OpenFile, Span
from anygpu.frontends.reading import first_few
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32, UINT8, Array

FLOATS = {"f32": FLOAT32, "f16": FLOAT16, "bf16": np.dtype(ml_dtypes.bfloat16)}

_POINTER = b"version https://git-lfs"


def refuse_pointer(file: OpenFile, subject: str) -> None:
    if file.read(0, min(file.size, len(_POINTER))).tobytes() == _POINTER:
        raise ModelError(f"{subject} is a git-LFS pointer, which `git lfs pull` replaces with the real file.")


def block_of(layout: str) -> tuple[int, int]:
    """How many values a block holds, and in how many bytes."""
    if layout in FLOATS:
        return 1, FLOATS[layout].itemsize
    return ir.GGUF_LAYOUTS[layout].values, ir.GGUF_LAYOUTS[layout].length


@dataclass(frozen=True)
class StoredTensor:
    span: Span
    layout: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        values, length = block_of(self.layout)
        return math.prod(self.shape) // values * length

    def rows(self, start: int, count: int) -> "StoredTensor":
        span = Span(self.span.file, self.span.offset + self.bytes // self.shape[0] * start)
        return StoredTensor(span, self.layout, (count, *self.shape[1:]))

    def row(self, number: int) -> "StoredTensor":
        return replace(self.rows(number, 1), shape=self.shape[1:])

    def node(self) -> Node:
        return ir.packed_weights(self.span, self.layout, self.shape)


@dataclass(frozen=True)
class _Joined:
    """Spans of one length, read as if each followed the last."""

    spans: tuple[Span, ...]
    length: int

    def read(self, start: int, count: int) -> Array:
        data, done = np.empty(count, UINT8), 0
        while done < count:
            number, offset = divmod(start + done, self.length)
            taken = min(count - done, self.length - offset)
            data[done : done + taken] = self.spans[number].read(offset, taken)
            done += taken
        return data


@dataclass
class Weights:
    """Builders ask by transformers' names, without "model.". `spelling` gives the name that the file has."""

    tensors: Mapping[str, StoredTensor]
    subject: str
    spelling: Callable[[str], str] = str
    # llama.cpp's converter reorders Llama's queries and keys, so that neighbouring features turn together.
    interleaved: bool = False
    # It also adds the 1 that Gemma's norms add to their weights.
    has_whole_norms: bool = False
    used: set[str] = field(default_factory=set)

    def has(self, name: str) -> bool:
        return self.spelling(name) in self.tensors

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        stored = self.spelling(name)
        if stored not in self.tensors:
            raise ModelError(f"{self.subject} lacks the tensor {quoted(stored)}.")
        if (tensor := self.tensors[stored]).shape != shape:
            found = f"the tensor {quoted(stored)} with shape {tensor.shape}"
            raise ModelError(f"{self.subject} has {found}, but its settings need {shape}.")
        self.used.add(stored)
        return tensor

    def vector(self, name: str, length: int) -> Array:
        """Norms and biases are small, and are read at once."""
        tensor = self.tensor(name, length)
        if tensor.layout not in FLOATS:
            found = f"the vector {quoted(self.spelling(name))} as {tensor.layout.upper()}"
            raise UnsupportedError(f"{self.subject} has {found}, but anygpu reads vectors only as F32, F16 or BF16.")
        return np.asarray(tensor.span.read(0, tensor.bytes).view(FLOATS[tensor.layout]), FLOAT32)

    def stacked(self, parts: Sequence[StoredTensor]) -> Node:
        """One node for all of a layer's experts, since a model may have tens of thousands."""
        first = parts[0]
        if len(layouts := {part.layout.upper() for part in parts}) > 1:
            raise UnsupportedError(f"{self.subject} mixes {' and '.join(sorted(layouts))} among one layer's experts.")
        joined = _Joined(tuple(part.span for part in parts), first.bytes)
        return ir.packed_weights(joined, first.layout, (len(parts), *first.shape))

    def require_all_used(self) -> None:
        if unused := [name for name in self.tensors if name not in self.used]:
            raise UnsupportedError(
                f"{self.subject} has tensors that its architecture does not use: {first_few(unused)}."
            )
