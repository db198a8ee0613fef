"""The files that lie beside a model and hold its weights."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anygpu.dtypes import Array
from anygpu.errors import ModelError, quoted

# Given a relative path, downloads that file of a remote model.
Fetch = Callable[[str], None]


@dataclass
class Folder:
    """`path` is None for a model given as bytes. `own` is the model's file, if that holds weights too."""

    path: Path | None
    fetch: Fetch | None = None
    own: bytes = b""
    _fetched: set[Path] = field(default_factory=set)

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
            return np.fromfile(path, np.uint8, -1 if count is None else count, offset=offset)
        except OSError as error:
            raise ModelError(f"{stored}, which cannot be read: {error.strerror}.") from None
