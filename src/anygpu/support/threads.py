"""Locks that survive a fork and Ctrl-C."""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any, cast


class _LockPerProcess:
    """`with` is given the built-in lock's own methods. Ctrl-C inside methods written in Python would leave it held."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = {}

    def _own(self) -> Any:
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())

    @property
    def __enter__(self) -> Any:
        return self._own().__enter__

    @property
    def __exit__(self) -> Any:
        return self._own().__exit__


def new_lock() -> AbstractContextManager[bool]:
    """A reentrant lock. A forked child finds it unlocked, since the thread that held it does not exist there."""
    return cast(AbstractContextManager[bool], _LockPerProcess())


# Held for imports that are put off until their first use. Threads that enter a package by different modules can
# otherwise be given one that is half made.
importing = new_lock()
