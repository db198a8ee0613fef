"""What a TFLite file holds, as plain data. Tensors and subgraphs refer to each other by position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.graph.dtypes import Array


@dataclass(frozen=True, eq=False)
class Quantisation:
    """A stored integer q means (q - zero point) * scale. With several scales, they lie along `axis`."""

    scales: Array
    zero_points: Array
    axis: int


@dataclass(frozen=True, eq=False)
class Level:
    """One level of a sparse tensor: `size` entries under each parent, or the compressed rows of them."""

    size: int
    segments: Array | None
    indices: Array | None


@dataclass(frozen=True)
class Sparsity:
    order: Sequence[int]
    blocked_axes: Sequence[int]
    levels: Sequence[Level]


@dataclass(frozen=True, eq=False)
class Declaration:
    """A tensor. Its name is unique in its subgraph."""

    name: str
    type: str
    shape: tuple[int, ...]
    # The shape with -1 for each size that may change, or None if even the rank may.
    signature: tuple[int, ...] | None
    data: Array | None
    quantisation: Quantisation | None
    sparsity: Sparsity | None
    is_variable: bool
    # The file has no shape signature for it, and so does not say which sizes are fixed.
    is_resizable: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    operator: str
    is_custom: bool
    # -1 stands for an input left out.
    inputs: Sequence[int]
    outputs: Sequence[int]
    options: Mapping[str, Any]
    custom_options: bytes


@dataclass(frozen=True)
class Graph:
    name: str
    tensors: Sequence[Declaration]
    calls: Sequence[Call]
    inputs: Sequence[int]
    outputs: Sequence[int]


@dataclass(frozen=True)
class Signature:
    key: str
    graph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class File:
    version: int
    description: str
    graphs: Sequence[Graph]
    signatures: Sequence[Signature]
    size: int
