"""The storage layer: loads and writes keep an index for each axis until here they become buffer offsets."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from anygpu.graph.dtypes import FLOAT16, INT32_MAX, INT32_MIN, DType, Kind, is_signed, is_wide, kind_of
from anygpu.graph.expr import Dim, Expr, Shape, as_dim, as_expr, const, convert, intern, ravel, remembered, same


@dataclass(frozen=True, eq=False)
class Storage:
    """A tensor in a buffer. `key` is the compiler's name for it, and `stored` the dtype of its bytes."""

    key: Hashable
    shape: Shape
    dtype: DType
    stored: DType

    @property
    def per_word(self) -> int:
        return max(4 // self.stored.itemsize, 1)

    @property
    def word(self) -> Kind:
        """The type of the entries that a shader sees: words, or pairs of them."""
        if self.per_word == 1:
            return kind_of(self.stored)
        return "i32" if is_signed(self.stored) else "u32"

    def load(self, index: Sequence[Dim]) -> Expr:
        # A 64-bit tensor is stored in 32 bits where those are known to hold it.
        kind = kind_of(self.stored if is_wide(self.dtype) else self.dtype)
        return convert(intern("load", kind, map(as_expr, index), self, (INT32_MIN, INT32_MAX)), kind_of(self.dtype))


@dataclass(frozen=True, eq=False)
class Gathering:
    """Where a kernel leaves the peaks of what it stores, and the peaks that it clears for a later one."""

    peaks: Storage
    cleared: Storage
    has_subgroups: bool


@dataclass(frozen=True, eq=False)
class Write:
    """Happens where `when` holds. `merge` names a scalar operation that joins the value atomically to what is there.

    `branches` are the writes of the same element to a kernel's other destinations.
    """

    storage: Storage
    index: Shape
    value: Expr
    when: Expr = field(default_factory=lambda: const(True, "bool"))
    merge: str | None = None
    gathering: Gathering | None = None
    branches: tuple["Write", ...] = ()

    @functools.cached_property
    def offset(self) -> Dim:
        return ravel(self.index, self.storage.shape)


@remembered
def load_offset(load: Expr) -> Dim:
    return ravel([as_dim(position) for position in load.args], load.payload.shape)


def is_copy(load: Expr) -> bool:
    """Whether a load gives a word of two float16s as it is stored."""
    return load.kind == "u32" and load.payload.stored == FLOAT16


def is_one_vector(writes: Sequence[Write]) -> bool:
    """Whether four writes fill one aligned vec4."""
    if len(writes) != 4 or writes[0].merge or not same(writes[0].offset % 4, 0):
        return False
    first = writes[0]
    return all(
        write.storage is first.storage and write.when is first.when and same(write.offset, first.offset + lane)
        for lane, write in enumerate(writes)
    )
