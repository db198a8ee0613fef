"""Brings a plan's weights to the GPU. Reading, rearranging and uploading overlap, since each may take seconds."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from anygpu.graph.dtypes import Array
from anygpu.runtime.drivers.base import Buffer, Copy
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.staging import Staging
from anygpu.support.copies import copy_into
from anygpu.support.pools import Future, Pool

# The host holds no more of the weights at once than this, or else one.
_PREPARED_BYTES, _PREPARED_SHARE = 384 << 20, 0.1
_WORTH_A_THREAD = 1 << 20
_preparing = Pool(min(os.cpu_count() or 1, 8))
# A driver's own writes each take new memory from the system, which costs more than the copy. So from so many bytes on,
# two buffers take turns instead, each of a share of the weights.
MANY_BYTES, STAGED_BYTES, _STAGED_SHARES = 4 << 20, 32 << 20, 32

# What gives a weight's data, and the size of its buffer.
_Jobs = Sequence[tuple[Callable[[], Array], int]]


def uploaded(gpu: Gpu, jobs: _Jobs) -> Iterator[Buffer]:
    """A buffer is given only once its copy is submitted, so an interruption leaves none empty."""
    prepared, total = _ahead(jobs), sum(size for _, size in jobs)
    if total < MANY_BYTES:
        yield from (gpu.upload(next(prepared), size) for _, size in jobs)
        return
    with gpu.in_use():
        belt = _Belt(gpu, min(max(total // _STAGED_SHARES, _WORTH_A_THREAD), STAGED_BYTES) // 4 * 4)
    waiting: list[Buffer] = []
    for _, size in jobs:
        data = next(prepared)
        with gpu.in_use():
            has_submitted = belt.add(data, buffer := gpu.allocate(size))
        del data  # Before the next one is read.
        if has_submitted:
            yield from waiting
            waiting = []
        waiting.append(buffer)
    with gpu.in_use():
        belt.submit()
    yield from waiting


class _Belt:
    """Fills one staging buffer, with as many weights or parts as fit, while the GPU empties the other."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._driver, self._turns = gpu.driver, itertools.cycle([Staging(gpu, size, upload=True) for _ in range(2)])
        self._staging, self._copies, self._used = next(self._turns), list[Copy](), 0

    def add(self, data: Array, buffer: Buffer) -> bool:
        """Gives whether the weights before this one have now been submitted."""
        raw, start, has_submitted = data.reshape(-1).view("u1"), 0, False
        while start < raw.size:
            if self._used == self._staging.size:
                self.submit()
                has_submitted = True
            staged = self._staging.wait()[self._used :]
            part = raw[start : start + staged.size]
            padded = part.size + -part.size % 4
            copy_into(staged[: part.size], part, self._staging)
            staged[part.size : padded] = 0
            self._copies.append(Copy(self._staging.buffer, self._used, buffer, start, padded))
            start, self._used = start + padded, self._used + padded
        return has_submitted

    def submit(self) -> None:
        if self._copies:
            self._staging.release()
            self._driver.submit(self._driver.record(self._copies))
            self._staging.request()
            self._staging, self._copies, self._used = next(self._turns), [], 0


def _ahead(jobs: _Jobs) -> Iterator[Array]:
    """The data of weights of these sizes, in order. Other threads read and rearrange the next few large ones."""
    started, following, held = dict[int, Future[Array]](), 0, 0
    room = min(_PREPARED_BYTES, _PREPARED_SHARE * sum(size for _, size in jobs))
    for place, (make, size) in enumerate(jobs):
        while following < len(jobs) and held + jobs[following][1] <= room:
            if jobs[following][1] >= _WORTH_A_THREAD:
                started[following] = _preparing.submit(jobs[following][0])
            held, following = held + jobs[following][1], following + 1
        yield started.pop(place).result() if place in started else make()
        held, following = (held - size, following) if place < following else (0, place + 1)
