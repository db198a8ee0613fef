"""A TensorFlow.js model in a zip archive, as Teachable Machine hands it out. Nothing is unpacked to disk."""

import io
import lzma
import posixpath
import zipfile
import zlib
from pathlib import Path

import numpy as np

from anygpu import limits
from anygpu.errors import ModelError
from anygpu.graph.dtypes import UINT8, Array

ZIP_MAGIC = b"PK\x03\x04"

# zipfile has no one error for a damaged or encrypted archive.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)


def holds_tfjs(archive: Path | bytes) -> bool:
    try:
        with zipfile.ZipFile(archive if isinstance(archive, Path) else io.BytesIO(archive)) as opened:
            return bool(_models_in(opened))
    except _DAMAGE:
        return False


class Archive:
    """It stands in for the model's folder."""

    def __init__(self, data: bytes) -> None:
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        except _DAMAGE as error:
            raise ModelError(f"the archive is damaged: {error}.") from None
        if len(models := _models_in(self._zip)) != 1:
            raise ModelError(f'the archive holds {len(models)} files named "model.json". Unpack it, and load one.')
        self._folder, self._size, self.stored_bytes = posixpath.dirname(models[0]), len(data), 0

    def read(self, location: str, stored: str) -> Array:
        """As `Folder.read`."""
        name = posixpath.normpath(posixpath.join(self._folder, location))
        try:
            self.stored_bytes += self._zip.getinfo(name).file_size
            if self.stored_bytes > (most := max(limits.FOLDED_ELEMENTS, limits.FOLDED_PER_BYTE * self._size)):
                what = f"an archive of {self._size:,} bytes unpacks to {self.stored_bytes:,} or more"
                limits.refuse(what, most, "FOLDED_ELEMENTS")
            return np.frombuffer(self._zip.read(name), UINT8)
        except KeyError:
            raise ModelError(f"{stored}, which is missing from the archive.") from None
        except _DAMAGE as error:
            raise ModelError(f"{stored}, which cannot be unpacked: {error}.") from None


def _models_in(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in archive.namelist() if posixpath.basename(name) == "model.json"]
