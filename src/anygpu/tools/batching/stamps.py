"""What each result says of its origin. That is the comment of its archive, so that both are written in one step."""

import dataclasses
import hashlib
import json
import stat
import zipfile
from dataclasses import dataclass
from pathlib import Path

from anygpu.errors import InputError, quoted
from anygpu.tools.batching.items import Item
from anygpu.tools.batching.job import Job

_VERSION = 1


@dataclass(frozen=True)
class Stamp:
    """`status` is the input's size and times. While those stay the same, it need not be read again."""

    job: str
    source: str
    status: list[int]
    sha256: str

    def encoded(self) -> bytes:
        return json.dumps({"anygpu_result": _VERSION, **dataclasses.asdict(self)}).encode()


def stamp_of(result: Path) -> Stamp | None:
    """None for a file that is missing, damaged or not a batch's."""
    try:
        if not result.is_file():
            return None
        with zipfile.ZipFile(result) as archive:
            fields = json.loads(archive.comment)
        return Stamp(**fields) if fields.pop("anygpu_result") == _VERSION else None
    # As for inputs, damage raises a dozen unrelated classes.
    except Exception:
        return None


def read_input(job: Job, item: Item) -> tuple[bytes, Stamp]:
    path = job.inputs_folder / item.source
    try:
        # Taken first, so that a change during the reading shows next time.
        status = _status(path)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {quoted(item.source)}: {error.strerror or error}.") from error
    return data, Stamp(job.digest, item.source, status, hashlib.sha256(data).hexdigest())


def is_current(job: Job, item: Item, stamp: Stamp) -> bool | None:
    """Whether a result with this stamp is right for the input as it is now. None if the input cannot be read."""
    if (stamp.job, stamp.source) != (job.digest, item.source):
        return False
    path = job.inputs_folder / item.source
    try:
        if _status(path) == stamp.status:
            return True
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == stamp.sha256
    except OSError:
        return None


def is_done(job: Job, item: Item) -> bool:
    stamp = stamp_of(job.results_folder / item.result)
    return stamp is not None and bool(is_current(job, item, stamp))


def _status(path: Path) -> list[int]:
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        # Reading a pipe would wait for ever.
        raise OSError("it is not a regular file")
    # Copying tools restore the time of modification, but cannot restore the other.
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
