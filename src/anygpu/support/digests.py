"""Hashes of large data, on several threads."""

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from anygpu.support.pools import Pool

_Part = TypeVar("_Part")

_PART_BYTES = 1 << 20
_THREADS = min(os.cpu_count() or 1, 8)
_hashing = Pool(_THREADS)


def digest_of(data: Any) -> str:
    """SHA-256 of bytes, or of a flat array of them."""
    view = memoryview(data)
    return digest_in_parts(len(view), lambda start, count: view[start : start + count])


def digest_in_parts(size: int, read: Callable[[int, int], Any]) -> str:
    """`read` gives so many bytes from an offset. The result is the digest of the parts' digests."""

    def digest(start: int) -> bytes:
        return hashlib.sha256(read(start, min(_PART_BYTES, size - start))).digest()

    starts = range(0, size, _PART_BYTES)
    return hashlib.sha256(b"".join(digests_of(starts, digest, len(starts)))).hexdigest()


def digests_of(parts: Sequence[_Part], digest: Callable[[_Part], bytes], most_threads: int) -> list[bytes]:
    """Parts may differ in length, so each thread takes the next that is left. This one works too."""
    found, unclaimed = [b""] * len(parts), iter(list(enumerate(parts)))

    def work() -> None:
        for place, part in unclaimed:
            found[place] = digest(part)

    others = [_hashing.submit(work) for _ in range(min(most_threads, _THREADS) - 1)]
    work()
    for job in others:
        job.result()
    return found
