"""Locks and worker threads that survive a fork, and the interpreter's exit."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """A forked child gets it unlocked, since the thread that held it does not exist there."""
    _locks.add(lock := threading.RLock())
    return lock


def _unlock_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


def after_fork(action: Callable[[], None]) -> None:
    """Have each forked child begin with this."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


after_fork(_unlock_all)


class Workers:
    """Up to `count` threads, which start when they are needed and end with this object."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def start(self, work: Callable[[], _Result]) -> Future[_Result]:
        """With no threads, the work is done at once. So it is during the interpreter's exit, when pools take none."""
        if self._count:
            if (process := os.getpid()) not in self._pools:
                self._pools.setdefault(process, ThreadPoolExecutor(self._count, "anygpu"))
            with contextlib.suppress(RuntimeError):
                return self._pools[process].submit(work)
        done: Future[_Result] = Future()
        settle(done, work)
        return done

    async def awaited(self, work: Callable[[], _Result]) -> _Result:
        # Slow to import, and already there for whoever awaits.
        import asyncio

        return await asyncio.wrap_future(self.start(work))


def settle(future: Future[_Result], work: Callable[[], _Result]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
