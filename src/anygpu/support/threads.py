"""Locks and worker threads that survive Ctrl-C, a fork and the interpreter's exit.

The standard library's pools and futures take their locks in Python code. Ctrl-C there can leave one held for ever, or
report as refused a job that has been queued. These take locks only in `with` statements on the built-in kind.
"""

import _thread
import atexit
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_started: weakref.WeakSet["Outcome[Any]"] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """A forked child gets it unlocked, since the thread that held it does not exist there."""
    _locks.add(lock := threading.RLock())
    return lock


# Held for imports that are put off until their first use. Threads that enter a package by different modules can
# otherwise be given one that is half made.
importing = new_lock()


def after_fork(action: Callable[[], None]) -> None:
    """Have each forked child begin with this."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class Outcome(Generic[_Result]):
    """A result or an error that another thread will have."""

    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._gate = threading.Lock()
        self._gate.acquire()

    def settle(self, work: Callable[[], _Result]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self.fail(error)
        else:
            self.is_done = True
            self._gate.release()

    def fail(self, error: BaseException) -> None:
        self.error, self.is_done = error, True
        self._gate.release()

    def wait(self) -> None:
        with self._gate:
            pass

    def result(self) -> _Result:
        self.wait()
        if self.error is not None:
            raise self.error
        return self._value


_Jobs = queue.SimpleQueue[tuple[Outcome[Any], Callable[[], Any]] | None]


class Workers:
    """Up to `count` threads, which start when they are needed and end with this object."""

    def __init__(self, count: int) -> None:
        self._count, self._process, self._lock = count, 0, new_lock()

    def start(self, work: Callable[[], _Result]) -> Outcome[_Result]:
        """Where there can be no thread, the work is done at once."""
        outcome: Outcome[_Result] = Outcome()
        with self._lock:
            if self._process != os.getpid():
                self._jobs, self._threads, self._given = _Jobs(), 0, list[weakref.ref[Outcome[Any]]]()
                weakref.finalize(self, self._jobs.put, None).atexit = False
                self._process = os.getpid()
            if self._threads < self._count:
                self._add_thread_if_busy(outcome)
            if self._threads:
                self._jobs.put((outcome, work))
                _started.add(outcome)
                return outcome
        outcome.settle(work)
        return outcome

    async def awaited(self, work: Callable[[], _Result]) -> _Result:
        """If it is cancelled before it has begun, the work is not done."""
        # Slow to import, and already there for whoever awaits.
        import asyncio

        loop = asyncio.get_running_loop()
        ended, outcome = loop.create_future(), Outcome[_Result]()

        def job() -> None:
            if not ended.cancelled():
                outcome.settle(work)
                loop.call_soon_threadsafe(lambda: None if ended.cancelled() else ended.set_result(None))

        self.start(job)
        await ended
        return outcome.result()

    def _add_thread_if_busy(self, outcome: Outcome[Any]) -> None:
        # Weak, so that no result is kept alive here.
        self._given = [given for given in self._given if (earlier := given()) is not None and not earlier.is_done]
        if len(self._given) >= self._threads:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(_serve, (self._jobs,))
                self._threads += 1
        self._given = [*self._given, weakref.ref(outcome)]


def _serve(jobs: _Jobs) -> None:
    while _serve_one(jobs):
        pass
    jobs.put(None)


def _serve_one(jobs: _Jobs) -> bool:
    """A function of its own, so that an idle thread holds on to nothing."""
    if (job := jobs.get()) is None:
        return False
    outcome, work = job
    try:
        outcome.settle(work)
    except BaseException as error:
        outcome.fail(error)
    return True


@atexit.register
def _finish_work() -> None:
    """A driver that is unloaded under a thread that is in it crashes."""
    for outcome in _started.copy():
        outcome.wait()


def _forget_other_threads() -> None:
    _started.clear()
    for lock in _locks:
        lock._at_fork_reinit()


after_fork(_forget_other_threads)
