"""Copies large arrays on several threads, since one core moves only a part of what the memory can.

A `Pool` would take longer to hand over a job than most of these copies take.
"""

import _thread
import contextlib
import functools
import os
import queue
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A share must take longer than waking a thread does.
LEAST_SHARE = 400_000
MOST_THREADS = 4

# What to copy where, a lock to release afterwards, a list for errors, and what keeps the memory alive.
_Share = tuple[NDArray[Any], NDArray[Any], threading.Lock, list[Exception], object]


def copy_into(destination: NDArray[Any], source: Any, owner: object) -> None:
    """Converts the dtype too. After Ctrl-C the other threads may go on for a moment, and hold `owner` until then."""
    count = min(destination.nbytes // LEAST_SHARE, MOST_THREADS)
    if count < 2 or np.shape(source) != destination.shape or not source.flags.c_contiguous:
        np.copyto(destination, source, "unsafe")
        return
    into, values, errors = destination.reshape(-1), source.reshape(-1), list[Exception]()
    parts = [slice(into.size * number // count, into.size * (number + 1) // count) for number in range(count)]
    shares = [(into[part], values[part], threading.Lock(), errors, owner) for part in parts]
    locks, jobs = [share[2] for share in shares], _jobs(os.getpid())
    for lock in locks:
        lock.acquire()
    for _ in range(count - 1):
        jobs.put(shares)
    # This thread takes shares too, so it never waits for one that has not woken.
    _take(shares)
    for lock in locks:
        lock.acquire()
    if errors:
        raise errors[0]


def _take(shares: list[_Share]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            destination, source, done, errors, _ = shares.pop()
            try:
                np.copyto(destination, source, "unsafe")
            except Exception as error:
                errors.append(error)
            done.release()


def _serve(jobs: queue.SimpleQueue[list[_Share]]) -> None:
    while True:
        _take(jobs.get())


@functools.cache
def _jobs(process: int) -> queue.SimpleQueue[list[_Share]]:
    """A forked child has none of its parent's threads."""
    jobs = queue.SimpleQueue[list[_Share]]()
    for _ in range(MOST_THREADS - 1):
        _thread.start_new_thread(_serve, (jobs,))
    return jobs
