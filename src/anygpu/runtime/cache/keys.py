"""What goes into the cache's keys, apart from the model."""

import functools
import hashlib
import os
import sys
import time
from pathlib import Path

import numpy as np

from anygpu import limits
from anygpu.runtime.cache.store import VERSION
from anygpu.version import IMPORTED_AT, __version__

_PACKAGE = Path(__file__).parents[2]


def key_of(*parts: object) -> str:
    """The parts are plain data, with no sets."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def present_limits() -> list[tuple[str, object]]:
    return [(name, value) for name, value in vars(limits).items() if name.isupper()]


@functools.cache
def code_key() -> str:
    """An editable install changes while its version does not."""
    digest = hashlib.sha256()
    for path in _source_files():
        digest.update(path.read_bytes() + b"\0")
    return key_of(VERSION, __version__, digest.hexdigest(), np.__version__, sys.version_info[:2], sys.byteorder)


def is_code_edited() -> bool:
    """Whether this process may be running other code than the files hold."""
    try:
        return any(IMPORTED_AT <= path.stat().st_mtime <= time.time() for path in _source_files())
    except OSError:
        return True


@functools.cache
def _source_files() -> list[Path]:
    found = []
    for folder, folders, names in os.walk(_PACKAGE):
        folders[:] = [name for name in sorted(folders) if name not in ("__pycache__", "tools", "export", "profiling")]
        found += [Path(folder, x) for x in sorted(names) if x.endswith((".py", ".wgsl")) and not x.startswith(".")]
    return found
