"""Large files of weights, which are mapped into memory and not read into it.

Touching a page of a file that has been truncated kills the process, so the file is checked before each use. One that
was deleted, or replaced by renaming another over it, stays as it was for as long as it is mapped.
"""

import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from anygpu.dtypes import Array
from anygpu.errors import ModelError, quoted
from anygpu.ir import Node


class MappedFile(mmap.mmap):
    _path: Path
    _descriptor: int
    _version: tuple[int, int]

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("rb") as file:
            version = _version(file.fileno())
            mapped = cls(file.fileno(), version[0], access=mmap.ACCESS_READ)
            mapped._path, mapped._descriptor, mapped._version = path, os.dup(file.fileno()), version
        weakref.finalize(mapped, os.close, mapped._descriptor)
        return mapped

    def require_unchanged(self) -> None:
        if _version(self._descriptor) != self._version:
            raise ModelError(f"{quoted(self._path)} has changed since its model was loaded. Load the model again.")

    def release_pages(self) -> None:
        """They stay in the system's cache, but no longer count as this process's."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED)


def files_of(nodes: Iterable[Node]) -> set[MappedFile]:
    """The files that these nodes' constants are views of."""
    return {file for node in nodes if node.op == "constant" and (file := _file_of(node.attrs["value"])) is not None}


def _file_of(array: Array) -> MappedFile | None:
    owner: object = array
    while owner is not None and not isinstance(owner, MappedFile):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
