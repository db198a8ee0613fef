"""A model that is known by its content. If the cache describes it, it is parsed only once it has to be traced."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from anygpu import frontends, sources
from anygpu.errors import ModelError
from anygpu.frontends import Source, TensorInfo
from anygpu.frontends.contents import Contents
from anygpu.frontends.folder import Fetch
from anygpu.graph import Node
from anygpu.plan.encoding import Json, compact
from anygpu.runtime.cache.keys import code_key, is_code_edited, key_of, present_limits
from anygpu.runtime.cache.store import Batch, Store, file_name
from anygpu.support.pools import Pool
from anygpu.support.threads import importing, new_lock

# No model may take more of the cache than one part in so many. Beyond the bytes, it might hold too many files open.
_SHARES, _MOST_BYTES = 4, 2 * 10**9
_INFOS = ("inputs", "outputs", "signature", "unused_inputs", "optional_inputs")
_PLAIN = ("aliases", "short_context", "format", "operators", "metadata", "summary")


@dataclass(eq=False, kw_only=True)
class CachedSource(Source):
    """`key` stands for the content of all its files, the chosen outputs, and anygpu's own code."""

    store: Store
    key: str
    contents: Contents
    chosen_outputs: Sequence[str] | None
    parsed: Source | None = None
    # What the next process needs to know the model by, which is stored with each plan.
    records: Mapping[str, bytes]
    _lock: Any = field(default_factory=new_lock)

    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        with self._lock:
            if self.parsed is None:
                self.contents.require_as_hashed()
                with importing:
                    self.parsed = self.contents.parse(self.chosen_outputs)
                self.contents.release()
        return self.parsed.trace(inputs)

    def commit(self, batch: Batch) -> None:
        """Publish what was made from this model, unless its files or anygpu's have changed under it."""
        if not batch.has_failed and self.contents.are_untouched() and not is_code_edited():
            for name, record in self.records.items():
                if not self.store.touch(name):
                    batch.add(name, record)
            batch.commit()


def read_cached(
    source: str | os.PathLike[str] | bytes,
    outputs: Sequence[str] | None,
    is_wanted: bool,
    meanwhile: Callable[[], None],
) -> Source:
    """Fetch a model. The result is a CachedSource if its plans may be kept. `meanwhile` runs while it is hashed."""
    store = Store() if is_wanted else None

    def read(model: Path | bytes, fetch: Fetch) -> Source:
        if store is None or not store.limit or is_code_edited():
            meanwhile()
            return frontends.read(model, outputs, fetch)
        hashing = Pool(1).submit(lambda: Contents.of(model, fetch, min(store.limit // _SHARES, _MOST_BYTES)))
        meanwhile()
        if (contents := hashing.result()) is None:
            return frontends.read(model, outputs, fetch)
        return _source(store, contents, outputs)

    return sources.read(frontends.find_model(source), read)


def _source(store: Store, contents: Contents, outputs: Sequence[str] | None) -> Source:
    outputs = None if outputs is None else list(outputs)
    own_key = key_of(code_key(), contents.format, contents.digest, outputs, present_limits())
    listing = file_name(own_key, "files")

    def cached(digests: Mapping[str, str], description: bytes | None, **fields: Any) -> Source:
        key = key_of(own_key, digests)
        records = {listing: compact(list(digests)), file_name(key, "source"): description} if description else {}
        return CachedSource(store=store, key=key, contents=contents, chosen_outputs=outputs, records=records, **fields)

    if (locations := store.read(listing)) is not None:
        try:
            contents.take(json.loads(bytes(locations)))
            digests = contents.digests()
        except ModelError:
            # The reader says which weight is in that file.
            digests = None
        if digests is not None and (found := store.read(file_name(key_of(own_key, digests), "source"))):
            return cached(digests, bytes(found), **_decoded(json.loads(bytes(found))))
    parsed = contents.parse(outputs)
    digests = None if parsed.unsupported else contents.digests()
    contents.release()
    if digests is None:
        return parsed
    declared = {field.name: getattr(parsed, field.name) for field in dataclasses.fields(Source)}
    return cached(digests, _description(declared), parsed=parsed, **declared)


def _description(declared: Mapping[str, Any]) -> bytes | None:
    """None for a model that is parsed each time: one with state, or with a dtype that NumPy itself lacks."""
    dtypes = [info.dtype for name in _INFOS for info in declared[name] if info.dtype is not None]
    if declared["state"] or any(dtype.isbuiltin == 2 for dtype in dtypes):
        return None
    infos = {
        name: [vars(x) | {"dtype": x.dtype is not None and x.dtype.name} for x in declared[name]] for name in _INFOS
    }
    try:
        return compact(infos | {name: declared[name] for name in _PLAIN})
    except (TypeError, ValueError):
        # Protobuf gives bytes for a name that is not UTF-8.
        return None


def _decoded(description: Json) -> dict[str, Any]:
    def info(fields: Json) -> TensorInfo:
        dtype, shape = fields.pop("dtype"), fields.pop("shape")
        return TensorInfo(
            dtype=np.dtype(dtype) if dtype else None, shape=None if shape is None else tuple(shape), **fields
        )

    return description | {name: tuple(map(info, description[name])) for name in _INFOS}
