"""Keeps a GPU fed with a series of runs: the caller's thread uploads and submits, and others wait and download."""

import functools
import time
from collections import deque
from typing import Any

from anygpu.plan.pacing import SUBMISSION_MICROSECONDS
from anygpu.runtime.bindings import Symbols
from anygpu.runtime.executor import STAGED_BYTES, Executor, Feeds
from anygpu.runtime.stack import Stack, Submission, layers_for
from anygpu.support.pools import Future, Pool

_MOST_SUBMISSIONS = 4
# A stack has shaders of its own, so it is made only after this many alike runs that came this close together.
_RUNS_BEFORE_STACKING, _BRISK_SECONDS = 32, 0.005


class Stream:
    """`ahead` is the most runs that the caller will have started and not finished."""

    def __init__(self, ahead: int) -> None:
        self._ahead = ahead
        self._finishers, self._builder = Pool(_MOST_SUBMISSIONS - 1), Pool(1)
        self._submissions: deque[Future[Any]] = deque()
        self._alike: tuple[Executor, Symbols] | None = None
        self._brisk_runs, self._last_start = 0, 0.0
        self._building: Future[Stack] | None = None
        self._stack: Stack | None = None
        self._open: tuple[Stack, Submission] | None = None

    def start(self, executor: Executor, feeds: Feeds, symbols: Symbols) -> Future[dict[str, Any]]:
        """The feeds have been copied when this returns."""
        last, self._last_start = self._last_start, time.perf_counter()
        is_brisk = self._last_start - last < _BRISK_SECONDS
        if (stack := self._stack_for(executor, symbols, is_brisk)) is None:
            self._make_room(executor)
            result = self._finishers.submit(executor.start(feeds, symbols, is_urgent=False))
            self._submissions.append(result)
            return result
        if self._open is None:
            self._make_room(executor)
            self._open = stack, stack.new_submission()
        result = stack.add(self._open[1], feeds)
        if len(self._open[1].results) == stack.layers or not is_brisk:
            self._submit()
        return result

    def finish(self, result: Future[dict[str, Any]]) -> dict[str, Any]:
        if self._open is not None and result in self._open[1].results:
            self._submit()
        return result.result()

    def close(self) -> None:
        """Leave the stack for the next stream. Runs in it that were not submitted are dropped."""
        if self._alike is not None and self._stack is not None:
            self._alike[0].spare_stack = self._stack
        self._alike, self._brisk_runs, self._building, self._stack, self._open = None, 0, None, None, None

    def _stack_for(self, executor: Executor, symbols: Symbols, is_brisk: bool) -> Stack | None:
        if (executor, symbols) != self._alike:
            self._submit()
            self.close()
            self._alike = executor, symbols
        self._brisk_runs += is_brisk
        if is_brisk and self._stack is None:
            spare, most = executor.spare_stack, self._ahead // 2
            if spare is not None and spare.symbols == symbols and spare.layers <= most:
                self._stack, executor.spare_stack = spare, None
            elif self._brisk_runs == _RUNS_BEFORE_STACKING:
                can_stack = executor.is_straight and executor.is_whole
                most = min(most, SUBMISSION_MICROSECONDS // max(executor.pacer.total(symbols), 1)) if can_stack else 1
                if most > 1 and (layers := layers_for(executor.plan, symbols, most)) > 1:
                    build = functools.partial(Stack, executor.gpu, executor.plan, executor.weights, symbols, layers)
                    self._building = self._builder.submit(build)
        # Runs go singly until it is ready, and for good if there is no memory for it.
        if (building := self._building) is not None and building.done() and building.exception() is None:
            self._stack, self._building = building.result(), None
        return self._stack

    def _submit(self) -> None:
        if self._open is None:
            return
        (stack, submission), self._open = self._open, None
        try:
            stack.submit(submission)
        except Exception as error:
            for result in submission.results:
                result.set_exception(error)
        else:
            self._submissions.append(self._finishers.submit(functools.partial(stack.finish, submission)))

    def _make_room(self, executor: Executor) -> None:
        room = min(max(STAGED_BYTES // max(executor.staging_bytes, 1), 2), _MOST_SUBMISSIONS)
        while self._submissions and (len(self._submissions) >= room or self._submissions[0].done()):
            self._submissions.popleft().exception()
