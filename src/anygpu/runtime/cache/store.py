"""The cache's folder: files that are whole or absent, and are checked whenever they are read.

A name says what a file holds, so writers need no lock, and any process may delete any file.
"""

import contextlib
import os
import re
import uuid
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from anygpu.errors import InputError, quoted
from anygpu.frontends.disk import open_regular
from anygpu.support.files import cache_folder

VERSION = 1
_START = b"anygpu plans" + VERSION.to_bytes(4, "little")
# The checksum is padded, so that weights are aligned.
_HEADER_BYTES = 32
_VARIABLE, _DEFAULT_MEGABYTES = "ANYGPU_PLAN_CACHE_MB", 4000
_OWN_NAME = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.anygpu-(files|source|plan|note|weight|part)")


class Entry(NamedTuple):
    used: float
    name: str
    kind: str
    bytes: int


def file_name(key: str, kind: str) -> str:
    return f"{key}.anygpu-{kind}"


class Store:
    """`limit` is in bytes, and is 0 if the cache is off."""

    def __init__(self) -> None:
        self.folder = (cache_folder() / "plans").absolute()
        given = os.environ.get(_VARIABLE, "").strip() or str(_DEFAULT_MEGABYTES)
        if not re.fullmatch(r"[0-9]{1,12}", given):
            raise InputError(
                f"{_VARIABLE} must be a whole number of megabytes, or 0 for no cache, not {quoted(given)}."
            )
        self.limit = int(given) * 10**6

    def read(self, name: str) -> memoryview | None:
        """A damaged file is deleted, so that it is written again."""
        path = self.folder / name
        try:
            with open_regular(path) as file:
                status = os.fstat(file.fileno())
                data = memoryview(file.readall() if _is_private(status) and status.st_size <= self.limit else b"")
            if data[:_HEADER_BYTES] != _header(name, [content := data[_HEADER_BYTES:]]):
                path.unlink()
                return None
        except OSError:
            return None
        self.touch(name)
        return content

    def touch(self, name: str) -> bool:
        """Count a file as used now. False if it is not there, or cannot be changed."""
        try:
            os.utime(self.folder / name)
        except OSError:
            return False
        return True

    def names(self, prefix: str = "") -> list[str]:
        try:
            with os.scandir(self.folder) as files:
                return [x.name for x in files if x.name.startswith(prefix) and _OWN_NAME.fullmatch(x.name)]
        except OSError:
            return []

    def entries(self, prefix: str = "") -> list[Entry]:
        """The one used longest ago comes first."""
        found = []
        for name in self.names(prefix):
            with contextlib.suppress(OSError):
                status = (self.folder / name).lstat()
                found.append(Entry(status.st_mtime, name, name.rpartition("-")[2], status.st_size))
        return sorted(found)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self.folder / name).unlink()

    def trim(self) -> None:
        entries = self.entries()
        excess = sum(entry.bytes for entry in entries) - self.limit
        for entry in entries:
            if excess <= 0:
                break
            self.remove([entry.name])
            excess -= entry.bytes


class Batch:
    """Files that any thread may add, and that appear only at `commit`. After a failure, none does."""

    def __init__(self, store: Store) -> None:
        self._store, self.has_failed = store, False
        # Each one's name, and its name until then.
        self.added: dict[str, str] = {}

    def add(self, name: str, *parts: Any) -> None:
        if self.has_failed or name in self.added:
            return
        self.added[name] = partial = file_name(uuid.uuid4().hex, "part")
        try:
            self._store.folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(self._store.folder / partial, "xb", opener=lambda x, flags: os.open(x, flags, 0o600)) as file:
                file.writelines([_header(name, parts), *parts])
        except OSError:
            self.has_failed = True

    def commit(self) -> None:
        """In the order of adding."""
        if not self.has_failed:
            with contextlib.suppress(OSError):
                for name, partial in list(self.added.items()):
                    (self._store.folder / partial).replace(self._store.folder / name)
                    del self.added[name]
        self.discard()
        self._store.trim()

    def discard(self) -> None:
        self.has_failed = True
        self._store.remove(list(self.added.values()))


def _header(name: str, parts: Iterable[Any]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return _START + checksum.to_bytes(_HEADER_BYTES - len(_START), "little")


def _is_private(status: os.stat_result) -> bool:
    """A plan is a program, so one that another user could have written is not run. Windows has no such bits."""
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
