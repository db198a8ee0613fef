"""One plan in the cache: two lengths, JSON for what it serves, JSON for the plan, and then its small weights."""

import functools
import json
import os
from collections.abc import Callable, Container

import numpy as np

from anygpu.graph.dtypes import UINT8, Array
from anygpu.plan import Plan, resolve
from anygpu.plan.encoding import Json, compact, encode_whole
from anygpu.runtime.cache.keys import key_of
from anygpu.runtime.cache.source import CachedSource
from anygpu.runtime.cache.store import Batch, file_name
from anygpu.support.pools import Pool

# From this size on, a weight has a file of its own, which the model's plans share.
_SHARED_BYTES = 1 << 16
_LENGTH_BYTES = 8
# So much is read and checked while the device may still be opening.
_AHEAD_BYTES = 256 << 20
_reading = Pool(min(os.cpu_count() or 1, 8))

Weights = dict[str, Callable[[], Array]]


class MissingError(Exception):
    """A file that a plan needs is gone, or was damaged."""


class Writer:
    """Takes in weights as they pass on their way to the GPU, while the driver is busy with the shaders."""

    def __init__(self, source: CachedSource) -> None:
        self.batch, self._source = Batch(source.store), source
        self._weights: dict[str, Callable[[], Array]] = {}
        self._small: dict[str, bytes] = {}

    def passing(self, weights: Weights) -> Weights:
        self._weights |= weights
        return {key: functools.partial(self._passed, key) for key in weights}

    def add(self, name: str, plan: Plan, terms: Json) -> None:
        keys = [buffer.name for buffer in plan.buffers if buffer.role == "weight"]
        # Those that an earlier plan brought to the GPU have not passed.
        for key in keys:
            if not self.batch.has_failed and not self._has(key):
                self._passed(key)
        small = {key: self._small[key] for key in keys if key in self._small}
        body = {"plan": encode_whole(plan), "small": {key: len(data) for key, data in small.items()}}
        documents = [compact(terms), compact(body)]
        lengths = [len(document).to_bytes(_LENGTH_BYTES, "little") for document in documents]
        self.batch.add(name, *lengths, *documents, *small.values())

    def _has(self, key: str) -> bool:
        if key in self._small:
            return True
        return (name := _weight_file(self._source, key)) in self.batch.added or self._source.store.touch(name)

    def _passed(self, key: str) -> Array:
        data = self._weights[key]()
        if data.nbytes < _SHARED_BYTES:
            self._small[key] = data.tobytes()
        elif self._source.store.read(name := _weight_file(self._source, key)) is None:
            self.batch.add(name, data.reshape(-1).view(UINT8).data)
        return data


class Reader:
    """Raises MissingError."""

    def __init__(self, source: CachedSource, name: str) -> None:
        data = required(source, name)
        first, second = (int.from_bytes(data[at : at + _LENGTH_BYTES], "little") for at in (0, _LENGTH_BYTES))
        data = data[2 * _LENGTH_BYTES :]
        self.terms: Json = json.loads(bytes(data[:first]))
        self._source, self._body, self._small = source, data[first : first + second], data[first + second :]

    def contents(self, uploaded: Container[str]) -> tuple[Json, Weights]:
        """The plan, and what gives each weight's bytes. Those not yet `uploaded` are read from now on."""
        body, start = json.loads(bytes(self._body)), 0
        weights: dict[str, Callable[[], Array]] = {}
        for key, size in body["small"].items():
            weights[key] = functools.partial(np.frombuffer, self._small[start : start + size], UINT8)
            start += size
        room = 0 if self._source.contents.open_files else _AHEAD_BYTES
        for buffer in body["plan"]["buffers"]:
            if buffer["role"] == "weight" and (key := buffer["name"]) not in weights:
                weights[key] = functools.partial(_weight, self._source, key)
                if key not in uploaded and (room := room - resolve(buffer["bytes"], {})) >= 0:
                    weights[key] = _reading.submit(weights[key]).result
        return body["plan"], weights


def _weight(source: CachedSource, key: str) -> Array:
    return np.frombuffer(required(source, _weight_file(source, key)), UINT8)


def _weight_file(source: CachedSource, key: str) -> str:
    return file_name(key_of(source.key, key), "weight")


def required(source: CachedSource, name: str) -> memoryview:
    if (data := source.store.read(name)) is None:
        raise MissingError(name)
    return data
