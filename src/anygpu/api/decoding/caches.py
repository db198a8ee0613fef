"""Finds a decoder's caches, and lays them out so that appending leaves what is there in place."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from anygpu.api.feeds import unknown_name
from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.frontends import Source, TensorInfo
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim

_PAST = re.compile(r"^past(_key_values)?")
# Keys and values in a buffer of fixed size would need a mask and positions to match.
_ATTENDED = re.compile(r"(?<!key_)(key|value)s?([._]\d+)?$")


@dataclass(frozen=True)
class Cache:
    """An input that takes the last step's `output`. It is stored as (1, positions, the other axes).

    A state of fixed size has no `axis` of positions. It is stored as it is, and begins as zeros.
    """

    past: TensorInfo
    output: str
    axis: int | None

    def empty(self, batch: Dim) -> Node:
        assert self.past.shape is not None and self.past.dtype is not None
        shape = [size if isinstance(size, int) else batch for size in self.past.shape]
        if self.axis is not None:
            shape[self.axis] = 0
        return ir.full(shape, 0, self.past.dtype)

    def stored(self, x: Node) -> Node:
        return x if self.axis is None else ir.expand_dims(ir.moveaxis(x, self.axis, 0), 0)

    def viewed(self, stored: Node) -> Node:
        return stored if self.axis is None else ir.moveaxis(ir.reshape(stored, stored.shape[1:]), 0, self.axis)


def find_caches(source: Source, pairs: Mapping[str, str] | None) -> list[Cache]:
    inputs, outputs = {info.name: info for info in source.inputs}, [info.name for info in source.outputs]
    if pairs is None:
        pairs = {name: _PAST.sub("present", name) for name in inputs if _PAST.match(name)}
    if not pairs:
        raise InputError(
            'the model has no cache: no input is named "past...". Pass caches={input: output} if they have other names.'
        )
    for past, present in pairs.items():
        if past not in inputs:
            raise InputError(unknown_name("input", past, list(inputs)))
        if present not in outputs:
            raise InputError(unknown_name("output", present, outputs))
    return [Cache(inputs[past], present, _growing_axis(inputs[past])) for past, present in pairs.items()]


def _growing_axis(past: TensorInfo) -> int | None:
    open_axes = [axis for axis, size in enumerate(past.shape or ()) if isinstance(size, str)]
    if past.dtype is not None and past.shape and open_axes in ([], [0]) and not _ATTENDED.search(past.name):
        return None
    if past.dtype is None or not 1 <= len(open_axes) <= 2 or open_axes == [0]:
        raise UnsupportedError(
            f"cache {quoted(past.name)} has shape {past.shape}. "
            "A decoder needs one open size for the positions, and at most one before it for the batch."
        )
    return open_axes[-1]
