"""What a batch computes. It can be pickled, for Ray's workers."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from anygpu import frontends, sources
from anygpu.api.loading import load
from anygpu.api.model import Model
from anygpu.errors import ModelError, quoted
from anygpu.frontends import Source, TensorInfo
from anygpu.graph.dtypes import Array
from anygpu.graph.precision import PrecisionName
from anygpu.runtime import DeviceChoice
from anygpu.tools.workers import cards

# Makes the feeds for these inputs from a file's name and bytes.
Decode = Callable[[str, bytes, Sequence[TensorInfo]], dict[str, Array]]


@dataclass(frozen=True)
class Job:
    """`settings` holds all that decides a result, apart from its input. The device is no part of that."""

    source: str
    device: DeviceChoice
    outputs: Sequence[str] | None
    precision: PrecisionName
    decode: Decode
    inputs_folder: Path
    results_folder: Path
    settings: Mapping[str, object]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()

    def load(self) -> Model:
        return load(self.source, cards.worker_device(self.device, cards.assigned_ids()), self.outputs, self.precision)


@dataclass(frozen=True)
class Outcome:
    """An input's result is written, unless there is an `error`."""

    source: str
    error: str | None = None


def read_and_hash(source: str, outputs: Sequence[str] | None) -> tuple[Source, str]:
    """The parsed model, and a digest of its file and of the files of weights that it reads."""

    def parse(model: Path | bytes, fetch: Callable[[str], None]) -> tuple[Source, Path, list[str]]:
        fetched = []

        def noting(relative: str) -> None:
            fetch(relative)
            fetched.append(relative)

        return frontends.read(model, outputs, noting), cast(Path, model), fetched

    parsed, path, siblings = sources.read(source, parse)
    if path.is_dir():
        from anygpu.frontends.tfjs.files import model_file

        path = model_file(path)
    digest = hashlib.sha256()
    for file in (path, *(path.parent / name for name in sorted(siblings))):
        try:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        except OSError as error:
            raise ModelError(f"cannot read {quoted(file)}: {error.strerror}.") from error
    return parsed, digest.hexdigest()
