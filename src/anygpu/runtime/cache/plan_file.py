"""One plan in the cache: two lengths, JSON for what it serves, JSON for the plan, and then its small weights."""

import functools
import json
import os
from collections.abc import Callable, Container, Mapping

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

Weights = Mapping[str, Callable[[], Array]]


class MissingError(Exception):
    """A file that a plan needs is gone, or was damaged."""


class Writer:
    """Takes in the weights as they pass on their way to the GPU, while the driver is busy with the shaders."""

    def __init__(self, source: CachedSource, plan: Plan, weights: Weights) -> None:
        self.batch, self._source, self._plan = Batch(source.store), source, plan
        self._sizes = {x.name: resolve(x.bytes, {}) for x in plan.buffers if x.role == "weight"}
        self._small: dict[str, bytes] = {}
        self.weights = {key: functools.partial(self._passed, key, make) for key, make in weights.items()}

    def finish(self, name: str, terms: Json) -> None:
        # Those that an earlier plan brought to the GPU have not passed.
        for key in self._sizes:
            if not self.batch.has_failed and not self._has(key):
                self.weights[key]()
        body = {"plan": encode_whole(self._plan), "small": {key: len(data) for key, data in self._small.items()}}
        documents = [compact(terms), compact(body)]
        lengths = [len(document).to_bytes(_LENGTH_BYTES, "little") for document in documents]
        self.batch.add(name, *lengths, *documents, *self._small.values())
        self._source.commit(self.batch)

    def _is_small(self, key: str) -> bool:
        return self._sizes[key] < _SHARED_BYTES

    def _has(self, key: str) -> bool:
        if self._is_small(key):
            return key in self._small
        return (name := _weight_file(self._source, key)) in self.batch.added or self._source.store.touch(name)

    def _passed(self, key: str, make: Callable[[], Array]) -> Array:
        data = make()
        if self._is_small(key):
            self._small[key] = data.tobytes()
        elif self._source.store.read(name := _weight_file(self._source, key)) is None:
            self.batch.add(name, data.reshape(-1).view(UINT8).data)
        return data


class Reader:
    """Raises MissingError."""

    def __init__(self, source: CachedSource, name: str) -> None:
        data = _required(source, name)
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
        room = _AHEAD_BYTES
        for buffer in body["plan"]["buffers"]:
            if buffer["role"] == "weight" and (key := buffer["name"]) not in weights:
                weights[key] = functools.partial(_weight, self._source, key)
                if key not in uploaded and (room := room - resolve(buffer["bytes"], {})) >= 0:
                    weights[key] = _reading.submit(weights[key]).result
        return body["plan"], weights


def _weight(source: CachedSource, key: str) -> Array:
    return np.frombuffer(_required(source, _weight_file(source, key)), UINT8)


def _weight_file(source: CachedSource, key: str) -> str:
    return file_name(key_of(source.key, key), "weight")


def _required(source: CachedSource, name: str) -> memoryview:
    if (data := source.store.read(name)) is None:
        raise MissingError(name)
    return data
