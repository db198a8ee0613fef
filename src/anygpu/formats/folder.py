"""The files that lie beside a model and hold its weights."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anygpu.dtypes import Array
from anygpu.errors import ModelError, quoted
from anygpu.formats.mapped import MappedFile

# Given a relative path, downloads that file of a remote model.
Fetch = Callable[[str], None]

# A model does not depend on smaller files once it is loaded, and smaller tensors are not worth a page fault.
_MAPPED_FILE_BYTES = 16 << 20
_MAPPED_TENSOR_BYTES = 1 << 16
# Each mapping holds two descriptors, and a process may be allowed only 256.
_MOST_MAPPINGS = 64


@dataclass
class Folder:
    """`path` is None for a model given as bytes. `own` is the model's file, if that holds weights too."""

    path: Path | None
    fetch: Fetch | None = None
    own: bytes = b""
    _fetched: set[Path] = field(default_factory=set)
    _mapped: dict[Path, MappedFile] = field(default_factory=dict)

    def require_unchanged(self) -> None:
        for file in self._mapped.values():
            file.require_unchanged()

    def read(self, location: str, stored: str, offset: int = 0, count: int | None = None) -> Array:
        """Bytes of a file, or all of them. `stored` begins each error's message, and ends with the file's name."""
        if self.path is None:
            raise ModelError(
                f"{stored}, which cannot be found for a model given as bytes. Load the model from its path."
            )
        # Links are not resolved: in the Hugging Face cache, every file is one that leaves its folder.
        relative = Path(os.path.normpath(location))
        if relative.anchor or not relative.parts or relative.parts[0] == ".." or "\0" in location:
            raise ModelError(f"{stored}, which is not inside the model's folder.")
        if self.fetch is not None and relative not in self._fetched:
            self.fetch(relative.as_posix())
            self._fetched.add(relative)
        path, end = self.path / relative, offset + (count or 0)
        try:
            if not path.is_file():
                raise ModelError(f"{stored}, which is missing from {quoted(self.path)}.")
            if (size := path.stat().st_size) < end:
                raise ModelError(f"{stored}, which is truncated: it has {size:,} bytes, and needs at least {end:,}.")
            is_large = count is not None and count >= _MAPPED_TENSOR_BYTES and size >= _MAPPED_FILE_BYTES
            if is_large and (file := self._mapping(path)) is not None:
                file.require_unchanged()
                return np.frombuffer(file, np.uint8, end - offset, offset)
            return np.fromfile(path, np.uint8, -1 if count is None else count, offset=offset)
        except OSError as error:
            raise ModelError(f"{stored}, which cannot be read: {error.strerror}.") from None

    def _mapping(self, path: Path) -> MappedFile | None:
        if path not in self._mapped and len(self._mapped) < _MOST_MAPPINGS:
            # Some file systems cannot map.
            with contextlib.suppress(OSError):
                self._mapped[path] = MappedFile.open(path)
        return self._mapped.get(path)
