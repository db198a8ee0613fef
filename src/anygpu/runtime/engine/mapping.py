"""Runs on each of a series of inputs, with several runs under way, and gives the results in order."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from anygpu.errors import DeviceError, Error, InputError
from anygpu.runtime.engine.gpu_engine import Feeds, Launch
from anygpu.runtime.executor import Executor, Finish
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
        self._stream: Stream | None = None
        self._launched: Future[Any] | None = None
        # How to finish each run, and what it waits for, if anything.
        self._pending: deque[tuple[Finish, Future[Any] | None]] = deque()

    def results(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from self._results(items)
        finally:
            if self._stream is not None:
                self._stream.close()

    def _results(self, items: Iterator[Any]) -> Iterator[Any]:
        pending = self._pending
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception:
                # As in a plain loop, the results before a failure are not lost.
                yield from self._rest()
                raise
            self._launched = None
            try:
                finish = self._start(item, self._launch)
            except Exception as error:
                if not self._is_returned(error):
                    yield from self._rest()
                    raise
                finish = functools.partial(_raise, error)
            pending.append((finish, self._launched))
            while pending and (len(pending) >= self._ahead or (run := pending[0][1]) is None or run.done()):
                yield self._next()
        yield from self._rest()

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

    def _is_returned(self, error: Exception) -> bool:
        return self._return_errors and isinstance(error, Error) and not isinstance(error, DeviceError)

    def _launch(self, executor: Executor, feeds: Feeds, symbols: Mapping[str, int]) -> Finish:
        if self._stream is None:
            self._stream = Stream(self._ahead)
        self._launched = self._stream.start(executor, feeds, symbols)
        return functools.partial(self._stream.finish, self._launched)


def _raise(error: Exception) -> NoReturn:
    raise error
