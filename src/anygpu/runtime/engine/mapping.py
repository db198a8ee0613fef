"""Runs on each of a series of inputs, with several runs under way, and gives the results in order."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from anygpu.errors import DeviceError, Error, InputError
from anygpu.runtime.engine.gpu_engine import Launch
from anygpu.runtime.executor import Executor, Feeds, Finish
from anygpu.runtime.stream import Stream
from anygpu.support.pools import Future

AHEAD = 16
# The threads behind `run_async`: enough for one run to upload and one to download while a third computes.
ASYNC_RUNS = 4

Start = Callable[[Any, Launch], Finish]


def mapped(start: Start, items: Iterable[Any], ahead: int, return_errors: bool) -> Iterator[Any]:
    """`start` begins one item's run. It goes through the second argument, if that run can overlap with others."""
    if isinstance(items, Mapping | str | bytes) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        raise InputError(f"map takes an iterable with one item for each run, not a {type(items).__name__}.")
    if isinstance(ahead, bool) or not isinstance(ahead, int) or ahead < 1:
        raise InputError(f"ahead must be a whole number of at least 1, not {ahead!r}.")
    return _Mapper(start, ahead, return_errors).results(iter(items))


class _Mapper:
    def __init__(self, start: Start, ahead: int, return_errors: bool) -> None:
        self._start, self._ahead, self._return_errors = start, ahead, return_errors
        self._stream = Stream(ahead)
        self._launched: Future[Any] | None = None
        # How to finish each run, and what it waits for, if anything.
        self._pending: deque[tuple[Finish, Future[Any] | None]] = deque()

    def results(self, items: Iterator[Any]) -> Iterator[Any]:
        pending, started = self._pending, (self._begin(item) for item in items)
        with contextlib.closing(self._stream):
            while True:
                try:
                    pending.append(next(started))
                except StopIteration:
                    break
                except Exception:
                    # As in a plain loop, the results before a failure are not lost.
                    yield from self._rest()
                    raise
                while pending and (len(pending) >= self._ahead or (run := pending[0][1]) is None or run.done()):
                    yield self._next()
            yield from self._rest()

    def _begin(self, item: Any) -> tuple[Finish, Future[Any] | None]:
        self._launched = None
        try:
            return self._start(item, self._launch), self._launched
        except Error as error:
            if not self._is_returned(error):
                raise
            return functools.partial(_raise, error), None

    def _rest(self) -> Iterator[Any]:
        while self._pending:
            yield self._next()

    def _next(self) -> Any:
        try:
            return self._pending.popleft()[0]()
        except Error as error:
            if not self._is_returned(error):
                raise
            return error

    def _is_returned(self, error: Error) -> bool:
        return self._return_errors and not isinstance(error, DeviceError)

    def _launch(self, executor: Executor, feeds: Feeds, symbols: Mapping[str, int]) -> Finish:
        self._launched = self._stream.start(executor, feeds, symbols)
        return functools.partial(self._stream.finish, self._launched)


def _raise(error: Exception) -> NoReturn:
    raise error
