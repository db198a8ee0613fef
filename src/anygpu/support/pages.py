"""Has Linux tell whether pages of memory have been written to, which is far quicker than reading them.

The pages are write-protected through a userfaultfd in its asynchronous mode, in which the kernel itself lifts the
protection at a write. PAGEMAP_SCAN then finds the pages that lack it. Both came with Linux 6.7.
"""

import ctypes
import functools
import mmap
import os
import platform
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path

from anygpu.support.threads import new_lock

# The first address and the end.
Span = tuple[int, int]

# From linux/userfaultfd.h and linux/fs.h.
_SYSTEM_CALLS = {"x86_64": 323, "aarch64": 282}
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT, _SCAN = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06, 0xC0606610
_USER_MODE_ONLY, _VERSION, _WP_UNPOPULATED, _WP_ASYNC = 1, 0xAA, 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP, _CHECK_WPASYNC, _IS_WRITTEN = 2, 1, 2, 2


class Watch:
    """Of whole pages. It sees this process's writes, but not a device's."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._process, self._spans = os.getpid(), _merged(spans)
        self._tracker = _tracker(self._process) if spans else None
        self._files: list[Path] = []
        if self._tracker is not None:
            weakref.finalize(self, self._tracker.release, self._spans)
            mappings = _mappings(self._spans)
            self._files = sorted({Path(name) for _, name in mappings if name.startswith("/")})
            # Other processes can write to a shared mapping.
            if any(is_shared for is_shared, _ in mappings):
                self._tracker = None

    def mark(self) -> object:
        """Two marks are equal only if nothing was written between them. None where the system cannot tell."""
        if self._tracker is None or os.getpid() != self._process or (count := self._tracker.count(self._spans)) is None:
            return None
        # A private mapping shows changes to its file, in the pages that have never been written to.
        return count, list(map(_modified, self._files))


def whole_pages(start: int, end: int) -> Span:
    """Those within a span. Its first and last page may also hold data that changes all the time."""
    return start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE


class _Tracker:
    """A page can be registered only once, so all watches share this."""

    def __init__(self) -> None:
        # These calls keep the interpreter's lock. Beside a busy thread, taking it back costs 5 ms each time.
        library = ctypes.PyDLL(None)
        self._ioctl = library.ioctl
        self._ioctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p
        self._faults = library.syscall(_SYSTEM_CALLS[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
        if self._faults < 0:
            raise OSError("no userfaultfd")
        weakref.finalize(self, os.close, self._faults).atexit = False
        if not self._ask(_API, _VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0):
            raise OSError("no asynchronous write protection")
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        self._process, self._lock, self._count = os.getpid(), new_lock(), 0
        self._region = (ctypes.c_uint64 * 3)()
        self._scan = (ctypes.c_uint64 * 12)(96, _CHECK_WPASYNC, 0, 0, 0, ctypes.addressof(self._region), 1, 1)
        self._scan[9] = self._scan[11] = _IS_WRITTEN

    def count(self, spans: Sequence[Span]) -> int | None:
        """Protects the spans, and gives how often that was needed. Any watch's count, as their pages may overlap."""
        scan = self._scan
        with self._lock:
            for start, end in spans:
                scan[2], scan[3] = start, end
                # It gives the number of regions that it found, or -1 if part of the span is not registered.
                if self._ioctl(self._pagemap, _SCAN, scan):
                    self._count += 1
                    is_registered = self._ask(_REGISTER, start, end - start, _REGISTER_MODE_WP, 0)
                    if not (is_registered and self._ask(_WRITEPROTECT, start, end - start, _WRITEPROTECT_MODE_WP)):
                        return None
            return self._count

    def release(self, spans: Sequence[Span]) -> None:
        """Another watch of these pages registers them again. In a forked child, the descriptors are the parent's."""
        for start, end in spans if os.getpid() == self._process else ():
            self._ask(_UNREGISTER, start, end - start)

    def _ask(self, request: int, *fields: int) -> bool:
        return not self._ioctl(self._faults, request, (ctypes.c_uint64 * len(fields))(*fields))


_lock = new_lock()


def _tracker(process: int) -> _Tracker | None:
    with _lock:
        return _opened(process)


@functools.cache
def _opened(process: int) -> _Tracker | None:
    """Docker's default profile forbids a userfaultfd."""
    try:
        return _Tracker() if sys.platform == "linux" and platform.machine() in _SYSTEM_CALLS else None
    except OSError:
        return None


def _merged(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(merged.pop()[1], end)
        merged.append((start, end))
    return merged


def _mappings(spans: Sequence[Span]) -> list[tuple[bool, str]]:
    """For each mapping that the spans meet: whether it is shared, and its file."""
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, modes, _, _, _, *name = line.split(maxsplit=5)
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        if any(start < high and low < end for start, end in spans):
            found.append((modes.endswith(b"s"), os.fsdecode(b"".join(name))))
    return found


def _modified(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return None
