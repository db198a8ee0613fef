"""Runs functions in another process, so that a crash or a hang in a driver costs one call."""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


class WorkerError(Exception):
    """A call raised, crashed its process or ran out of time."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


_PAUSED = "paused"
_parent: Connection | None = None


def pause() -> None:
    """From inside a call, wait while the parent runs the `on_pause` that it gave to `finish`."""
    assert _parent is not None
    _parent.send(_PAUSED)
    _parent.recv()


def _serve(connection: Connection, log: Path) -> None:
    global _parent
    _parent = connection
    # Drivers write warnings straight to the descriptors.
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((function(*arguments), None))
            except Exception as error:
                summary = " ".join(f"{type(error).__name__}: {error}".split())
                connection.send((None, (summary, traceback.format_exc(limit=-4))))


class Worker:
    """A process that starts when first needed, and again after it has died or been stopped."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._process: BaseProcess | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        result: Result = self.begin(function, *arguments).finish()
        return result

    def begin(self, function: Callable[..., object], *arguments: object) -> "Worker":
        """Start a call without waiting for it."""
        if self._process is None:
            # A forked child hangs once its parent has a GPU device.
            context = multiprocessing.get_context("spawn")
            self._scratch = tempfile.TemporaryDirectory()
            self._log = Path(self._scratch.name, "log")
            self._log.touch()
            self._connection, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end, self._log), daemon=True)
            self._process.start()
            other_end.close()
        # If the process has died, `finish` says so.
        with suppress(OSError):
            self._connection.send((function, arguments))
        return self

    def finish(self, on_pause: Callable[[], None] = lambda: None) -> Any:
        """Wait for the call that `begin` started."""
        assert self._process is not None
        try:
            while (message := self._receive()) == _PAUSED:
                on_pause()
                self._connection.send(None)
            result, failure = message
        except (EOFError, OSError):
            self._process.join(5)
            raise self._abandon(f"the process died with status {self._process.exitcode}") from None
        if failure:
            raise WorkerError(*failure)
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._scratch.cleanup()
            self._process = None

    def _receive(self) -> Any:
        if not self._connection.poll(self._timeout_seconds):
            raise self._abandon(f"no answer within {self._timeout_seconds:g} s")
        return self._connection.recv()

    def _abandon(self, reason: str) -> WorkerError:
        last_words = self._log.read_text(encoding="utf-8", errors="replace")[-1000:]
        self.stop()
        return WorkerError(reason, last_words)


def stop_all(*workers: Worker) -> None:
    """At once, since a process that holds a device is slow to end."""
    with ThreadPoolExecutor() as threads:
        threads.map(Worker.stop, workers)
