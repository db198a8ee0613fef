"""The files that lie beside a model and hold its weights."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from anygpu.errors import ModelError, quoted
from anygpu.frontends.disk import Held, OpenFile, Span, held
from anygpu.graph.dtypes import Array

# Given a relative path, downloads that file of a remote model.
Fetch = Callable[[str], None]

# A model does not depend on smaller files once it is loaded, and smaller tensors cost little to hold.
_LARGE_FILE_BYTES = 16 << 20
_LARGE_TENSOR_BYTES = 1 << 16
# A process may be allowed only 256 descriptors.
_MOST_OPEN = 128
_HUB_REPOSITORY = re.compile(r"(models|datasets|spaces|kernels)--.+")


@dataclass
class Folder:
    """`model` is None for a model given as bytes. `own_bytes` is its own size, if it holds weights too."""

    model: Path | None
    fetch: Fetch | None = None
    own_bytes: int = 0
    _paths: dict[str, tuple[Path, Path]] = field(default_factory=dict)
    _sizes: dict[Path, int] = field(default_factory=dict)
    _open: dict[Path, OpenFile] = field(default_factory=dict)
    _held: Held | None = field(default_factory=held.get)

    @property
    def stored_bytes(self) -> int:
        return self.own_bytes + sum(self._sizes.values())

    def require_unchanged(self) -> None:
        for file in self._open.values():
            file.require_unchanged()

    def read(self, location: str, stored: str) -> Array:
        """A file's bytes. `stored` begins each error's message, and ends with the file's name."""
        file = self._opened(location, stored, is_whole=True)[1]
        return file.read(0, file.size)

    def hold(self, location: str, is_whole: bool) -> None:
        """Only add a file to those that are held, as `read` would if it `is_whole`, and else as `part` would."""
        self._opened(location, f"weights are stored in {quoted(location)}", is_whole)

    def part(self, location: str, stored: str, offset: int, count: int) -> Array | Span:
        """Some of a file's bytes, or where to find them if they are many."""
        path, file = self._opened(location, stored)
        if file.size < (end := offset + count):
            raise ModelError(f"{stored}, which is truncated: it has {file.size:,} bytes, and needs at least {end:,}.")
        is_large = count >= _LARGE_TENSOR_BYTES and file.size >= _LARGE_FILE_BYTES
        if is_large and (path in self._open or len(self._open) < _MOST_OPEN):
            return Span(self._open.setdefault(path, file), offset)
        return file.read(offset, count)

    def held_open(self, location: str, stored: str) -> tuple[Path, OpenFile]:
        """A file that is read later, whatever its size, and its path. It may be the model's own."""
        if self.model is not None and location == self.model.name:
            self._paths[location] = _real(self.model), self.model
        path, file = self._opened(location, stored)
        return path, self._open.setdefault(path, file)

    def _opened(self, location: str, stored: str, is_whole: bool = False) -> tuple[Path, OpenFile]:
        if self._held is None:
            return self._from_disk(location, stored)
        if location not in self._held.beside:
            path, file = self._from_disk(location, stored)
            self._held.room -= file.size
            if self._held.room < 0:
                return path, file
            if is_whole or file.size < _LARGE_FILE_BYTES:
                file.keep_copy()
            self._held.beside[location] = path, file
        path, file = self._held.beside[location]
        self._sizes[path] = file.size
        return path, file

    def _from_disk(self, location: str, stored: str) -> tuple[Path, OpenFile]:
        if self.model is None:
            raise ModelError(
                f"{stored}, which cannot be found for a model given as bytes. Load the model from its path."
            )
        try:
            if location not in self._paths:
                self._paths[location] = self._located(self.model, location, stored)
            path, shown = self._paths[location]
            file = self._open.get(path) or OpenFile(path, shown)
        except (FileNotFoundError, NotADirectoryError):
            raise ModelError(f"{stored}, which is missing from {quoted(self.model.parent)}.") from None
        except OSError as error:
            raise ModelError(f"{stored}, which cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise ModelError(f"{stored}, which cannot be the name of a file.") from None
        self._sizes[path] = file.size
        return path, file

    def _located(self, model: Path, location: str, stored: str) -> tuple[Path, Path]:
        """The file's path with no link in it, and its path as the user knows it."""
        relative = Path(os.path.normpath(location))
        if relative.anchor or not relative.parts or relative.parts[0] == ".." or "\0" in location:
            raise ModelError(f"{stored}, which is not inside the model's folder.")
        if self.fetch is not None:
            self.fetch(relative.as_posix())
        # A model that is a link has two folders: the link's, and its own.
        folder, own_folder = _real(model.parent), _real(model).parent
        shown = model.parent / relative if os.path.lexists(folder / relative) else own_folder / relative
        path = _real(shown)
        if not any(map(path.is_relative_to, (folder, own_folder, *_hub_stores(folder)))):
            raise ModelError(f"{stored}, which is not inside the model's folder: a link leads out of it.")
        return path, shown


def _real(path: Path) -> Path:
    """`Path.resolve` raises on a cycle of links in some versions of Python, and not in others."""
    return Path(os.path.realpath(path))


def _hub_stores(folder: Path) -> list[Path]:
    """Every file of a snapshot in Hugging Face's cache is a link into the blobs of its repository, or of the cache."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and _HUB_REPOSITORY.fullmatch(snapshots.parent.name):
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return []
