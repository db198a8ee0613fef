import hashlib

import numpy as np
import pytest

from anygpu.support import digests


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_a_digest_covers_every_part_however_many_threads_there_are(monkeypatch, threads):
    monkeypatch.setattr(digests, "_PART_BYTES", 16)
    monkeypatch.setattr(digests, "_THREADS", threads)
    for size in (0, 1, 16, 17, 100, 1000):
        data = np.random.default_rng(size).bytes(size)
        parts = b"".join(hashlib.sha256(data[at : at + 16]).digest() for at in range(0, size, 16))
        assert digests.digest_of(data) == hashlib.sha256(parts).hexdigest()
