"""The WebGPU libraries, each behind the interface in `base`. None is imported before it is needed."""

import contextlib
import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from anygpu.runtime.drivers.base import Adapter
from anygpu.support.threads import importing, new_lock

# Modules of this package that have a function `adapters`. Of equally good adapters, an earlier one's comes first.
_LIBRARIES = ("wgpu",)

_listing = new_lock()


def libraries() -> list[ModuleType]:
    with importing:
        return [importlib.import_module(f"{__name__}.{name}") for name in _LIBRARIES]


def adapters() -> list[Adapter]:
    """The adapters of all libraries, best first."""
    with _listing:
        return _adapters()


@functools.cache
def _adapters() -> list[Adapter]:
    with starting_mesa():
        found = [adapter for library in libraries() for adapter in library.adapters()]
    return sorted(found, key=lambda adapter: adapter.rank)


@contextlib.contextmanager
def starting_mesa() -> Iterator[None]:
    """Mesa lists its devices with XDG_RUNTIME_DIR, which servers and containers lack. Old versions then print errors,
    and new ones crash. So C code sees an empty folder there during the block. `os.environ` is not touched.
    """
    given = os.environ.get("XDG_RUNTIME_DIR")
    if sys.platform != "linux" or (given and Path(given).is_dir()):
        yield
        return
    with _listing, tempfile.TemporaryDirectory(prefix="anygpu-") as folder:
        try:
            os.putenv("XDG_RUNTIME_DIR", folder)
            yield
        finally:
            if given is None:
                os.unsetenv("XDG_RUNTIME_DIR")
            else:
                os.putenv("XDG_RUNTIME_DIR", given)
