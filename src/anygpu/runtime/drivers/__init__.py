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

LIBRARIES = ("dawn", "wgpu")

_listing = new_lock()


@functools.cache
def import_library(name: str) -> ModuleType:
    with importing:
        return importlib.import_module(f"{__name__}.{name}")


def adapters(library: str | None = None) -> Iterator[tuple[int, Adapter]]:
    """Each card once for each backend, best first, with its index. Dawn drives those that it lists.

    Given a library, it yields that library's adapters, under the same indices. wgpu is slow to import, so that is put
    off until Dawn's hardware has been passed over.
    """
    leading = [adapter for adapter in _listed("dawn") if adapter.is_hardware]
    if library != "wgpu":
        yield from enumerate(leading)
    for index, drivers in enumerate(_paired()):
        chosen = next((adapter for adapter in drivers if library in (None, adapter.library)), None)
        if chosen is not None and (library == "wgpu" or index >= len(leading)):
            yield index, chosen


def _paired() -> list[list[Adapter]]:
    """For each index, Dawn's adapter and then wgpu's, or one of them. Both list namesakes in the system's order."""
    cards = [[adapter] for adapter in _listed("dawn")]
    unpaired = cards.copy()
    for adapter in _listed("wgpu"):
        card = next((x for x in unpaired if (x[0].name, x[0].backend) == (adapter.name, adapter.backend)), None)
        if card is None:
            cards.append([adapter])
        else:
            unpaired.remove(card)
            card.append(adapter)
    return sorted(cards, key=lambda card: (card[0].library != "dawn" or not card[0].is_hardware, card[0].rank))


def _listed(library: str) -> list[Adapter]:
    module = import_library(library)
    with _listing:
        return _sorted_adapters(module)


@functools.cache
def _sorted_adapters(library: ModuleType) -> list[Adapter]:
    with _starting_mesa():
        return sorted(library.adapters(), key=lambda adapter: adapter.rank)


@contextlib.contextmanager
def _starting_mesa() -> Iterator[None]:
    """Mesa lists its devices with XDG_RUNTIME_DIR, which servers and containers lack. Old versions then print errors,
    and new ones crash. So C code sees an empty folder there during the block. `os.environ` is not touched.
    """
    given = os.environ.get("XDG_RUNTIME_DIR")
    if sys.platform != "linux" or (given and Path(given).is_dir()):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="anygpu-") as folder:
        try:
            os.putenv("XDG_RUNTIME_DIR", folder)
            yield
        finally:
            if given is None:
                os.unsetenv("XDG_RUNTIME_DIR")
            else:
                os.putenv("XDG_RUNTIME_DIR", given)
