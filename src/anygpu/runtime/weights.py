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
# A driver's own writes each take new memory from the system. From so many bytes on, two buffers take turns instead.
MANY_BYTES, STAGED_BYTES = 256 << 20, 32 << 20

# What gives a weight's data, and the size of its buffer.
_Jobs = Sequence[tuple[Callable[[], Array], int]]


def uploaded(gpu: Gpu, jobs: _Jobs) -> Iterator[Buffer]:
    prepared, is_large = _ahead(jobs), sum(size for _, size in jobs) >= MANY_BYTES
    with gpu.in_use():
        turns = itertools.cycle([Staging(gpu, STAGED_BYTES, upload=True) for _ in range(2 * is_large)])
    for _, size in jobs:
        is_staged = is_large and size >= _WORTH_A_THREAD
        yield _through(turns, gpu, next(prepared), size) if is_staged else gpu.upload(next(prepared), size)


def _through(turns: Iterator[Staging], gpu: Gpu, data: Array, size: int) -> Buffer:
    buffer, raw = gpu.allocate(size), data.reshape(-1).view("u1")
    with gpu.in_use():
        for start, staging in zip(range(0, raw.size, STAGED_BYTES), turns):
            part, staged = raw[start : start + STAGED_BYTES], staging.wait()
            padded = part.size + -part.size % 4
            copy_into(staged[: part.size], part, staging)
            staged[part.size : padded] = 0
            staging.release()
            gpu.driver.submit(gpu.driver.record([Copy(staging.buffer, 0, buffer, start, padded)]))
            staging.request()
    return buffer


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
