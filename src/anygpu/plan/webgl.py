"""What a WebGL plan adds. There a dispatch is a draw call, and its `workgroups` are the texels of a layer."""

from dataclasses import dataclass
from typing import Any

from anygpu.plan.plan import Buffer, Dispatch, Port
from anygpu.plan.sizes import Size


@dataclass(frozen=True)
class Texture(Buffer):
    """`bytes` is the size of one layer."""

    width: int
    layers: int


@dataclass(frozen=True)
class FoldedPort(Port):
    """The tensor as (outer, rows, columns). Each row is whole texels, and rows take turns among the layers."""

    folded: tuple[Size, ...]


@dataclass(frozen=True)
class Check(Dispatch):
    """Unless the word that it reads is the lowest int32, that is an index outside an axis of this size.

    With no size, such a word tells of a float64 beyond float32's range.
    """

    size: Size | None


@dataclass(frozen=True)
class Host(Dispatch):
    """A step that runs in JavaScript."""

    operands: tuple[FoldedPort, ...]
    result: FoldedPort
    settings: dict[str, Any]
