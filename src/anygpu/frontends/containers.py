"""How sequences and optionals pass through an engine, which knows only named tensors.

A sequence is fed as an empty tensor under its own name, and each item under `item_name`. An optional that holds nothing
is not fed. Either comes out as its items' elements in one vector, and a layout that says how to cut that up.
The names that are made here end in a word that ends none of the model's own.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.errors import UnsupportedError, quoted
from anygpu.frontends.source import TensorInfo
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32


def require_tensors(infos: Iterable[TensorInfo], user: str) -> None:
    for info in infos:
        if not info.is_tensor:
            kind = "a sequence" if info.is_sequence else "an optional"
            raise UnsupportedError(f"{quoted(info.name)} is {kind}, but {user} takes and gives only tensors.")


def spare_suffix(names: Iterable[str]) -> str:
    """A `part_suffix` for a model with these inputs and outputs."""
    taken = {name.rpartition(" ")[2] for name in names}
    return next(f" #{number}" for number in itertools.count() if f"#{number}" not in taken)


def item_name(info: TensorInfo, position: int) -> str:
    return f"{info.name}[{position}]{info.part_suffix}"


def output_names(info: TensorInfo) -> tuple[str, ...]:
    """The tensors that make up an output."""
    return (info.name,) if info.is_tensor else (info.name, f"{info.name} layout{info.part_suffix}")


def packed_output(blocks: Sequence[Node] | None) -> list[Node]:
    """A block is a stack of items. The layout says whether there is a value, and then each block's rank and shape."""
    vectors = [ir.reshape(block, (block.size,)) for block in blocks or ()]
    elements = ir.concat(vectors) if vectors else ir.full((0,), 0, FLOAT32)
    layout = [int(blocks is not None), *(size for block in blocks or () for size in (block.ndim, *block.shape))]
    return [elements, ir.sizes(layout)]


def unpacked_output(info: TensorInfo, results: Mapping[str, Any]) -> Any:
    """The caller's form of an output: an array, a list of them, or None."""
    if info.is_tensor:
        return results[info.name]
    elements, layout = (results[name] for name in output_names(info))
    words = iter(np.asarray(layout).tolist())
    if not next(words):
        return None
    items, start = [], 0
    for rank in words:
        count, *shape = (next(words) for _ in range(rank))
        size = math.prod(shape)
        items += [elements[start + row * size : start + (row + 1) * size].reshape(shape) for row in range(count)]
        start += count * size
    return items if info.is_sequence else items[0]
