"""The standard library's thread pools and futures, for use from the main thread too.

They take their locks in Python code. Ctrl-C there leaves one held, which stops a worker, and the exit waits for that
worker for ever. Only the main thread gets Ctrl-C, so it is kept away from the locks that it would share.
"""

import _thread
import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Future(futures.Future[_Result]):
    """It is read from a copy of its outcome, and waited for on a built-in lock."""

    def __init__(self) -> None:
        super().__init__()
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._gate = threading.Lock()
        self._gate.acquire()
        self.add_done_callback(Future._open_gate)  # type: ignore[arg-type]

    def run(self, work: Callable[[], _Result]) -> None:
        """Do the work on this thread, unless it has been cancelled."""
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(work())
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and _is_main_thread():
                    raise
                self.set_exception(error)

    def done(self) -> bool:
        return self._outcome is not None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is not None:
            return super().exception(timeout)
        with self._gate:
            assert self._outcome is not None
            return self._outcome[1]

    def result(self, timeout: float | None = None) -> _Result:
        if (error := self.exception(timeout)) is not None:
            raise error
        return super().result() if self._outcome is None else self._outcome[0]

    def _open_gate(self) -> None:
        error = futures.CancelledError() if self.cancelled() else super().exception()
        self._outcome = (super().result() if error is None else None), error
        self._gate.release()


class Pool:
    """Up to `size` threads, which start when they are needed and end with this object. A forked child gets its own."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._executors: dict[int, futures.ThreadPoolExecutor] = {}

    def submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        """Where there can be no thread, as during the exit, the work is done at once."""
        future, unclaimed = Future[_Result](), [work]

        def run() -> None:
            # An executor that cannot start a thread raises, but keeps the job. So this may be called twice.
            with contextlib.suppress(IndexError):
                future.run(unclaimed.pop())

        if not (self._size and _off_main_thread(lambda: self._executor().submit(run))):
            run()
        return future

    async def awaited(self, work: Callable[[], _Result]) -> _Result:
        """If it is cancelled before it has begun, the work is not done."""
        # Slow to import, and already there for whoever awaits.
        import asyncio

        return await asyncio.wrap_future(self.submit(work))

    def shutdown(self) -> None:
        """Wait for all that has been submitted."""
        _off_main_thread(lambda: self._executor().shutdown())

    def _executor(self) -> futures.Executor:
        if (process := os.getpid()) not in self._executors:
            self._executors.setdefault(process, futures.ThreadPoolExecutor(self._size, "anygpu"))
        return self._executors[process]


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _off_main_thread(call: Callable[[], object]) -> bool:
    """Make a call that Ctrl-C must not cut short. False if it was refused, for want of threads."""
    answers = queue.SimpleQueue[bool]()

    def attempt() -> None:
        try:
            call()
        except Exception:
            answers.put(False)
        else:
            answers.put(True)

    if not _is_main_thread():
        attempt()
    else:
        try:
            # Starting a `threading.Thread` takes such locks too.
            _thread.start_new_thread(attempt, ())
        except RuntimeError:
            return False
    return answers.get()
