"""Decodes the weights manifest. A group's weights are packed without alignment, over one or many shards."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.archives import Archive
from anygpu.frontends.folder import Folder
from anygpu.frontends.tfjs.values import Complex, Value
from anygpu.graph import ir
from anygpu.graph.dtypes import Array

_PLAIN = {"float32": "<f4", "int32": "<i4", "bool": "u1", "complex64": "<c8"}
_QUANTISED = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}
_LENGTH_BYTES = 4

Entry = Mapping[str, Any]


class Weights:
    """A group's shards are read when one of its weights is first needed."""

    def __init__(self, manifest: Sequence[Entry], folder: Folder | Archive) -> None:
        groups = [_Group(group["paths"], group["weights"], folder) for group in manifest]
        self._entries = {entry["name"]: (group, entry) for group in groups for entry in group.entries}
        self._decoded: dict[str, Value] = {}
        self._folder = folder

    @property
    def names(self) -> list[str]:
        """Less those of an optimiser that was saved with its model."""
        return [name for name, (_, entry) in self._entries.items() if entry.get("group") != "optimizer"]

    @property
    def stored_bytes(self) -> int:
        """Of the shards that have been read."""
        return self._folder.stored_bytes

    def __getitem__(self, name: str) -> Value:
        if name not in self._entries:
            raise ModelError(f"constant {quoted(name)} is not in the weights manifest.")
        if name not in self._decoded:
            group, entry = self._entries[name]
            if entry["dtype"] == "string":
                raise UnsupportedError("type string")
            array = _decode(entry, group.contents[name])
            is_complex = array.dtype.kind == "c"
            parts = [ir.constant(part.copy()) for part in (array.real, array.imag)] if is_complex else None
            self._decoded[name] = Complex(*parts) if parts else ir.constant(array)
        return self._decoded[name]


class _Group:
    def __init__(self, paths: Sequence[str], entries: Sequence[Entry], folder: Folder | Archive) -> None:
        if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
            raise ModelError('"paths" in the weights manifest is not a list of file names.')
        if len(set(paths)) < len(paths):
            raise ModelError('"paths" in the weights manifest lists a shard twice.')
        self.paths, self.entries, self.folder = paths, entries, folder

    @functools.cached_property
    def contents(self) -> dict[str, Array]:
        """Each weight's bytes."""
        shards = [self.folder.read(path, f"the weights are stored in {quoted(path)}") for path in self.paths]
        data = np.concatenate([np.empty(0, np.uint8), *shards])
        contents, start = {}, 0
        for entry in self.entries:
            end = _end_of(entry, data, start)
            contents[entry["name"]], start = data[start:end], end
        if start > data.size:
            if not shards:
                raise ModelError("the weights manifest lists weights, but no shard to hold them.")
            # The manifest has no sizes, but the converter fills every shard except the last alike.
            full = max(shard.size for shard in shards)
            short = next((path for path, shard in zip(self.paths, shards) if shard.size < full), self.paths[-1])
            raise ModelError(
                f"the weights in {quoted(short)} are truncated: the {len(shards)} shard(s) of its group "
                f"have {data.size:,} bytes, and need {start:,}."
            )
        return contents


def _end_of(entry: Entry, data: Array, start: int) -> int:
    if not all(type(size) is int and size >= 0 for size in entry["shape"]):
        raise ModelError(f"weight {quoted(entry['name'])} has the impossible shape {quoted(entry['shape'])}.")
    limits.require_axes(entry["shape"], f"weight {quoted(entry['name'])}")
    count: int = math.prod(entry["shape"])
    if entry["dtype"] != "string":
        return start + count * _stored_dtype(entry).itemsize
    for _ in range(count):
        start += _LENGTH_BYTES + int.from_bytes(data[start : start + _LENGTH_BYTES].tobytes(), "little")
        if start > data.size:
            break
    return start


def _stored_dtype(entry: Entry) -> np.dtype[Any]:
    name, table = (entry["quantization"]["dtype"], _QUANTISED) if "quantization" in entry else (entry["dtype"], _PLAIN)
    if name not in table or entry["dtype"] not in _PLAIN:
        raise ModelError(f"weight {quoted(entry['name'])} is stored as {quoted(name)}, which the format does not have.")
    return np.dtype(table[name])


def _decode(entry: Entry, data: Array) -> Array:
    array = data.view(_stored_dtype(entry))
    if "quantization" in entry and array.dtype.kind == "u":
        array = array * float(entry["quantization"]["scale"]) + float(entry["quantization"]["min"])
        if entry["dtype"] == "int32":
            array = np.floor(array + 0.5)
    return array.astype(entry["dtype"]).reshape(entry["shape"])
