"""Where anygpu keeps files, and how it writes one that is either complete or absent."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from anygpu.errors import InputError, quoted

# ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION.
_IN_USE = (5, 32)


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
        raise InputError(f"cannot save to {quoted(path)}: {reason_for(error)}.") from error


def reason_for(error: OSError) -> str:
    """Windows says only "Access is denied" of a file that cannot be replaced because it is open."""
    if getattr(error, "winerror", None) in _IN_USE and error.filename2 and Path(error.filename2).is_file():
        return "a program has it open, or it is read-only"
    return str(error.strerror or error)
