"""Runs items through one model, while threads decode the next ones and write the last."""

import errno
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from anygpu.api.model import Model
from anygpu.errors import Error, InputError, quoted
from anygpu.frontends import TensorInfo
from anygpu.graph.dtypes import Array
from anygpu.support.pools import Future, Pool
from anygpu.tools import saving
from anygpu.tools.batching.items import Item
from anygpu.tools.batching.job import Job, Outcome
from anygpu.tools.batching.stamps import Stamp, read_input
from anygpu.tools.workers.rows import independent_results

_MOST_READERS, _WRITERS = 8, 2
# What may wait before the model, and again after it. Two items always may.
_MOST_WAITING, _WAITING_BYTES = 16, 256 << 20
# After these, no other result could be written either.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

_Arrays = Mapping[str, Array]


def run_items(model: Model, job: Job, items: Iterable[Item], report: Callable[[Outcome], None]) -> None:
    """`report` hears of each item once it is written or has failed, from one thread at a time."""
    reporting = threading.Lock()
    running: deque[tuple[Item, Stamp]] = deque()
    writing: deque[Future[None]] = deque()
    readers, writers = Pool(min(os.cpu_count() or 1, _MOST_READERS)), Pool(_WRITERS)

    def end(item: Item, error: Error | None = None) -> None:
        with reporting:
            report(Outcome(item.source, None if error is None else str(error)))

    def feeds() -> Iterator[_Arrays]:
        reading: deque[tuple[Item, Future[tuple[_Arrays, Stamp]]]] = deque()
        unread, room = iter(items), 2
        while True:
            while len(reading) < room and (item := next(unread, None)) is not None:
                reading.append((item, readers.submit(functools.partial(_read, job, item, model.inputs))))
            if not reading:
                return
            item, read = reading.popleft()
            try:
                arrays, stamp = read.result()
            except Error as error:
                end(item, error)
                continue
            room = _room(arrays)
            running.append((item, stamp))
            yield arrays

    def write(item: Item, stamp: Stamp, arrays: _Arrays) -> None:
        try:
            _write(job, item, stamp, arrays)
        except InputError as error:
            if getattr(error.__cause__, "errno", None) in _DISK_ERRORS:
                raise
            end(item, error)
        else:
            end(item)

    try:
        for result in independent_results(model, feeds()):
            item, stamp = running.popleft()
            if isinstance(result, Error):
                end(item, result)
                continue
            writing.append(writers.submit(functools.partial(write, item, stamp, result)))
            while writing and (writing[0].done() or len(writing) > _room(result)):
                writing.popleft().result()
        for written in writing:
            written.result()
    except BaseException:
        # What has been computed is still written. Ctrl-C may have kept a job out of `writing`.
        writers.shutdown()
        raise


def _room(arrays: _Arrays) -> int:
    """How many items of this size may wait."""
    return max(2, min(_MOST_WAITING, _WAITING_BYTES // (1 + sum(array.nbytes for array in arrays.values()))))


def _read(job: Job, item: Item, inputs: Sequence[TensorInfo]) -> tuple[_Arrays, Stamp]:
    ranks = {info.name: len(info.shape) for info in inputs if info.shape and _takes_one(info.shape[0])}
    try:
        data, stamp = read_input(job, item)
        arrays = job.decode(item.source, data, inputs)
        # A file often holds one example, with no batch axis.
        arrays = {name: array[None] if ranks.get(name) == array.ndim + 1 else array for name, array in arrays.items()}
        return {name: np.asarray(array, order="C") for name, array in arrays.items()}, stamp
    except MemoryError:
        raise InputError(f"this machine has too little memory for {quoted(item.source)}.") from None


def _takes_one(size: int | str) -> bool:
    return size == 1 or isinstance(size, str)


def _write(job: Job, item: Item, stamp: Stamp, arrays: _Arrays) -> None:
    path = job.results_folder / item.result
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {quoted(path.parent)}: {error.strerror}.") from error
    saving.save(path, arrays, stamp.encoded())
