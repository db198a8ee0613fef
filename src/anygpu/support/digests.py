"""SHA-256 of large data, on several threads."""

import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

from anygpu.support.pools import Pool

_PART_BYTES = 1 << 20
_THREADS = min(os.cpu_count() or 1, 8)
_hashing = Pool(_THREADS)


def digest_of(data: Any) -> str:
    """Of bytes, or of a flat array of them."""
    view = memoryview(data)
    return digest_in_parts(len(view), lambda start, count: view[start : start + count])


def digest_in_parts(size: int, read: Callable[[int, int], Any]) -> str:
    """`read` gives so many bytes from an offset. The result is the digest of the parts' digests."""

    def digests(starts: range) -> bytes:
        return b"".join(hashlib.sha256(read(start, min(_PART_BYTES, size - start))).digest() for start in starts)

    starts = range(0, size, _PART_BYTES)
    share = max(-(-len(starts) // _THREADS), 1)
    others = [
        _hashing.submit(functools.partial(digests, starts[at : at + share])) for at in range(share, len(starts), share)
    ]
    return hashlib.sha256(b"".join([digests(starts[:share]), *(job.result() for job in others)])).hexdigest()
