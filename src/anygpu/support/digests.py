"""SHA-256 of large data, on several threads."""

import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

from anygpu.support.pools import Pool

_PART_BYTES = 4 << 20
_hashing = Pool(min(os.cpu_count() or 1, 8))


def digest_of(data: Any) -> str:
    """Of bytes, or of a flat array of them."""
    view = memoryview(data)
    return digest_in_parts(len(view), lambda start, count: view[start : start + count])


def digest_in_parts(size: int, read: Callable[[int, int], Any]) -> str:
    """`read` gives so many bytes from an offset. The result is the digest of the parts' digests."""

    def part(start: int) -> bytes:
        return hashlib.sha256(read(start, min(_PART_BYTES, size - start))).digest()

    others = [_hashing.submit(functools.partial(part, start)) for start in range(_PART_BYTES, size, _PART_BYTES)]
    return hashlib.sha256(b"".join([part(0), *(job.result() for job in others)])).hexdigest()
