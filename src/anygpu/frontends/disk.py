"""Reads a model's files, in ways that can neither hang nor kill the process.

Nothing is mapped into memory: touching a mapped page of a file that has been cut short raises SIGBUS.
"""

import contextlib
import errno
import io
import os
import stat
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anygpu.errors import ModelError, quoted
from anygpu.graph.dtypes import UINT8, Array
from anygpu.support.digests import digest_in_parts, digest_of

# Opening a pipe would otherwise wait for a writer.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
# Windows lets nobody replace a file that is open, however it is shared. So there a file is opened for each read.
HOLDS_FILES = os.name != "nt"


def open_regular(path: Path) -> io.FileIO:
    """Raises OSError for a pipe, a device or a folder. Looking first spares a device from being opened at all."""
    _require_regular(path.stat())
    file = io.FileIO(os.open(path, _FLAGS))
    try:
        _require_regular(os.fstat(file.fileno()))
    except OSError:
        file.close()
        raise
    return file


def read_whole(path: Path) -> bytes:
    if (files := held.get()) is not None and isinstance(files.model, Path) and files.model == path:
        return files.data
    with open_regular(path) as file:
        return file.readall()


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")


class OpenFile:
    """It may be deleted, or replaced by renaming another over it. Any other change is an error.

    It then stays as it was, but on Windows, where what is not yet read can no longer be.
    """

    def __init__(self, path: Path, shown: Path) -> None:
        self._file, self._path, self._shown = open_regular(path), path.absolute(), shown
        self.close = weakref.finalize(self, self._file.close)
        self._first = os.fstat(self._file.fileno())
        self.size = self._first.st_size
        self._is_held = HOLDS_FILES
        if not self._is_held:
            self._file.close()
        self._copy: Array | None = None
        # Of its content, once that has been hashed.
        self.digest = ""

    def require_unchanged(self) -> None:
        if (status := self._status()) is not None:
            self._require_as_first(status)

    def keep_copy(self) -> None:
        """Reads are served from memory from now on, and nothing that happens to the file matters."""
        if self.close.alive:
            self._copy = self.read(0, self.size)
            self.close()

    def present_digest(self) -> str:
        return digest_in_parts(self.size, self.read) if self._copy is None else digest_of(self._copy)

    def require_as_hashed(self) -> None:
        """This also finds a change that kept the size and the time."""
        if self.present_digest() != self.digest:
            raise self._changed()

    @property
    def was_touched(self) -> bool:
        """True also if it was changed and then changed back, or only renamed."""
        return (status := self._status()) is None or status.st_ctime_ns != self._first.st_ctime_ns

    def read(self, offset: int, count: int) -> Array:
        if self._copy is not None:
            return self._copy[offset : offset + count].copy()
        data = np.empty(count, UINT8)
        rest = data.data
        try:
            with contextlib.nullcontext(self._file) if self._is_held else open_regular(self._path) as file:
                while rest and (got := self._read_into(file, rest, offset + count - len(rest))):
                    rest = rest[got:]
                self._require_as_first(os.fstat(file.fileno()))
        except FileNotFoundError:
            raise self._changed() from None
        except OSError as error:
            raise ModelError(f"{quoted(self._shown)} cannot be read: {error.strerror}.") from error
        if rest:
            raise self._changed()
        return data

    def _read_into(self, file: io.FileIO, buffer: memoryview, offset: int) -> int:
        # Threads and forked processes share the position of a file that is held.
        if self._is_held:
            return os.preadv(file.fileno(), [buffer], offset)
        file.seek(offset)
        return file.readinto(buffer) or 0

    def _status(self) -> os.stat_result | None:
        """None if the file is not held, and its name is no longer its own."""
        if self._is_held:
            return os.fstat(self._file.fileno())
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status if os.path.samestat(status, self._first) else None

    def _require_as_first(self, status: os.stat_result) -> None:
        first = self._first
        if not os.path.samestat(status, first) or (status.st_size, status.st_mtime_ns) != (
            self.size,
            first.st_mtime_ns,
        ):
            raise self._changed()

    def _changed(self) -> ModelError:
        return ModelError(f"{quoted(self._shown)} has changed since its model was loaded. Load the model again.")


@dataclass(frozen=True)
class Span:
    """Where a tensor begins that is read only when its bytes are needed."""

    file: OpenFile
    offset: int

    def read(self, start: int, count: int) -> Array:
        return self.file.read(self.offset + start, count)


@dataclass
class Held:
    """A model's file, and those `beside` it by their location. Readers get these in place of what is on disk.

    A file that they open is added, while the sizes of all leave `room`.
    """

    model: Path | bytes
    data: bytes
    room: int
    beside: dict[str, tuple[Path, OpenFile]] = field(default_factory=dict)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = held.set(self)
        try:
            yield
        finally:
            held.reset(token)


held: ContextVar[Held | None] = ContextVar("held", default=None)
