"""Finds the inputs in a folder, and names the result of each."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from anygpu.errors import InputError, quoted

# It marks a folder of results, which is never searched for inputs.
RECORD_NAME = ".anygpu-batch.json"

_MOST_NAME_BYTES = 255
_KEPT_NAME_BYTES = 200


@dataclass(frozen=True)
class Item:
    """Paths within the folders of inputs and of results, with forward slashes."""

    source: str
    result: str


@dataclass
class Listing:
    items: list[Item] = field(default_factory=list)
    ignored: int = 0
    # Why each subfolder could not be listed.
    unreadable: dict[str, str] = field(default_factory=dict)


def list_inputs(folder: Path, suffixes: Collection[str]) -> Listing:
    """Links are followed, except in circles. Hidden names are left out, such as the `._a.png` of macOS."""
    listing, sources = Listing(), []
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, above = pending.pop()
        path = folder / prefix
        try:
            entries = list(os.scandir(path))
        except OSError as error:
            message = f"cannot read the folder {quoted(path)}: {error.strerror}."
            if not prefix:
                raise InputError(message) from error
            listing.unreadable[prefix] = message
            continue
        if (real := os.path.realpath(path)) in above or (prefix and any(x.name == RECORD_NAME for x in entries)):
            continue
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if _is_folder(entry):
                pending.append((f"{prefix}{entry.name}/", (*above, real)))
            elif PurePosixPath(entry.name).suffix.lower() in suffixes:
                sources.append(prefix + entry.name)
            else:
                listing.ignored += 1
    listing.items = named(sorted(sources))
    return listing


def named(sources: Sequence[str]) -> list[Item]:
    """`cats/a.png` gives `cats/a.png.npz`, unless that is too long or could be another's on some file system."""
    keys = [_folded(f"{source}.npz") for source in sources]
    uses = Counter(keys)
    uses.update({str(parent) for folder in {key.rpartition("/")[0] for key in keys} for parent in _lineage(folder)})
    return [
        Item(source, f"{source}.npz" if uses[key] == 1 and _is_short(source) else _hashed(source))
        for source, key in zip(sources, keys)
    ]


def other_name(item: Item) -> str:
    """Where the result lay before a namesake came or went."""
    hashed = _hashed(item.source)
    return f"{item.source}.npz" if item.result == hashed else hashed


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _lineage(folder: str) -> list[PurePosixPath]:
    return [PurePosixPath(folder), *PurePosixPath(folder).parents]


def _folded(path: str) -> str:
    return unicodedata.normalize("NFD", path.upper().casefold())


def _is_short(source: str) -> bool:
    return len(os.fsencode(f"{source.rpartition('/')[2]}.npz")) <= _MOST_NAME_BYTES


def _hashed(source: str) -> str:
    """No plain name is like this, since those have an input's suffix before `.npz`."""
    folder, slash, name = source.rpartition("/")
    beginning = os.fsencode(name)[:_KEPT_NAME_BYTES].decode(errors="ignore")
    return f"{folder}{slash}{beginning}~{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}.npz"
