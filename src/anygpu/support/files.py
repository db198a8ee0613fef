"""Where anygpu keeps files, and how it writes one that is either complete or absent."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from anygpu.errors import InputError, quoted


def cache_folder() -> Path:
    """All of it is safe to delete."""
    import platformdirs

    return Path(os.environ.get("ANYGPU_CACHE") or platformdirs.user_cache_path("anygpu", appauthor=False))


def require_folder(path: Path) -> None:
    """Find before long work what would fail after it."""
    try:
        path.absolute().parent.stat()
    except OSError as error:
        raise InputError(f"cannot save to {quoted(path)}, in {quoted(path.parent)}: {error.strerror}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an error."""
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        file = partial.open("xb")
        try:
            with file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot save to {quoted(path)}: {error.strerror or error}.") from error
