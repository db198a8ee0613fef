"""The folder of results: its lock, its record of the job, and what is left to do in it."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from anygpu.errors import InputError, quoted
from anygpu.support import files
from anygpu.tools.batching.items import RECORD_NAME, Item, other_name
from anygpu.tools.batching.job import Job
from anygpu.tools.batching.stamps import is_current, stamp_of

_VERSION = 1
_LOCK_NAME = ".anygpu-batch.lock"
# As `files.replacing` names them.
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.part")
_ADVICE = "Choose another folder, or delete those results with --restart."


@contextlib.contextmanager
def claimed(job: Job, items: Sequence[Item], restart: bool) -> Iterator[list[Item]]:
    """Takes the folder for this job alone, and gives the items that have no right result in it yet."""
    import filelock

    folder = job.results_folder
    _require_apart(job, items)
    # The system releases it when the process dies, however that happens.
    lock = filelock.FileLock(folder / _LOCK_NAME, blocking=False)
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)
            if not (folder / RECORD_NAME).exists():
                _require_free(job, items, restart)
            elif not restart:
                _require_same(job)
            clear_partial_files(folder)
            if restart:
                for path in _results_in(folder):
                    path.unlink()
            with files.replacing(folder / RECORD_NAME) as file:
                record = {"version": _VERSION, "inputs": str(job.inputs_folder), "settings": job.settings}
                file.write(json.dumps(record, indent=2).encode())
            pending = [item for item in items if not _kept(job, item)]
        except filelock.Timeout:
            raise InputError(f"another batch is writing to {quoted(folder)}. Wait for it to end.") from None
        except OSError as error:
            raise InputError(f"cannot keep results in {quoted(folder)}: {error.strerror or error}.") from error
        yield pending


def clear_partial_files(folder: Path) -> None:
    """A process that is killed leaves them behind."""
    for path in _files_in(folder):
        if _PARTIAL.fullmatch(path.name):
            path.unlink(missing_ok=True)


def recorded(folder: Path) -> dict[str, Any] | None:
    """None for a record that is missing, damaged, or of another version."""
    try:
        record = json.loads((folder / RECORD_NAME).read_bytes())
        is_sound = isinstance(record["settings"], dict) and isinstance(record["inputs"], str)
        return dict(record) if is_sound and record["version"] == _VERSION else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _require_apart(job: Job, items: Sequence[Item]) -> None:
    """Either folder may lie in the other, as long as no result can be taken for an input, nor an input be missed."""
    inputs, results = job.inputs_folder, job.results_folder
    if inputs.is_relative_to(results):
        mixed = any((results / item.result).is_relative_to(inputs) for item in items)
    else:
        mixed = results.is_relative_to(inputs) and any((inputs / x.source).is_relative_to(results) for x in items)
    if mixed:
        raise InputError(f"results in {quoted(results)} would lie among the inputs. Give them a folder of their own.")


def _require_free(job: Job, items: Sequence[Item], restart: bool) -> None:
    for item in items:
        if os.path.lexists(path := job.results_folder / item.result):
            stamp = stamp_of(path)
            if stamp is None or (stamp.job != job.digest and not restart):
                raise InputError(f"{quoted(path)} is in the way, and is not of this batch. Choose another folder.")


def _require_same(job: Job) -> None:
    folder, record = quoted(job.results_folder), recorded(job.results_folder)
    if record is None:
        raise InputError(f"the record in {folder} is damaged, or is of another version of anygpu. {_ADVICE}")
    if not any(_results_in(job.results_folder)):
        # The last try made nothing, perhaps for the very options that have now been mended.
        return
    if changed := [name for name, value in job.settings.items() if record["settings"].get(name) != value]:
        raise InputError(f"{folder} holds results of another {', '.join(changed)}. {_ADVICE}")
    # A folder that is gone was probably moved, and the stamps tell whether its files are the same.
    if (before := Path(record["inputs"])).is_dir() and not before.samefile(job.inputs_folder):
        raise InputError(f"{folder} holds results for the inputs in {quoted(before)}. {_ADVICE}")


def _results_in(folder: Path) -> Iterator[Path]:
    return (path for path in _files_in(folder) if path.suffix == ".npz" and stamp_of(path) is not None)


def _files_in(folder: Path) -> Iterator[Path]:
    """Without those of other batches, whose folders lie inside."""
    for place, subfolders, names in os.walk(folder):
        if place != str(folder) and RECORD_NAME in names:
            subfolders.clear()
        else:
            yield from (Path(place, name) for name in names)


def _kept(job: Job, item: Item) -> bool:
    """Whether the item's result is there. A stale one goes now, in case the new input turns out to be bad."""
    path, former = job.results_folder / item.result, job.results_folder / other_name(item)
    if (stamp := stamp_of(former)) is not None and stamp.source == item.source:
        former.replace(path)
    if (stamp := stamp_of(path)) is None:
        return False
    if (current := is_current(job, item, stamp)) is False:
        path.unlink()
    return bool(current)
