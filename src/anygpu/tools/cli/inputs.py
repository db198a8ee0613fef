"""Turns the files named on the command line into a model's feeds."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.frontends.source import TensorInfo
from anygpu.graph.dtypes import Array
from anygpu.support.display import bytes_text
from anygpu.tools.cli.console import say
from anygpu.tools.cli.pictures import PictureOptions
from anygpu.tools.cli.pictures.decoding import Picture, decode_picture
from anygpu.tools.cli.pictures.fitting import fit_picture, require_no_options

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"
# What `numpy.savez` calls arrays that it is given without names.
_UNNAMED_ARRAY = re.compile(r"arr_\d+")
# An archive that is past both is taken for a decompression bomb.
_HARMLESS_BYTES, _MOST_COMPRESSION = 1 << 29, 100

_MOST_ALIKE = 3


@dataclass
class Feeds:
    arrays: dict[str, Array] = field(default_factory=dict)
    # How each array came to be, for those that were not simply read.
    notes: dict[str, str] = field(default_factory=dict)

    def records(self) -> list[dict[str, object]]:
        return [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "note": self.notes.get(name)}
            for name, array in self.arrays.items()
        ]

    def note_lines(self) -> list[str]:
        """A language model has two caches for each layer, which share a line."""
        lines = []
        for note, alike in itertools.groupby(self.notes, self.notes.__getitem__):
            names = list(map(quoted, alike))
            if len(names) > _MOST_ALIKE:
                lines.append(f"Inputs {names[0]} and {len(names) - 1} more: {note}")
            else:
                lines += [f"Input {name}: {note}" for name in names]
        return lines

    def print_notes(self) -> None:
        for line in self.note_lines():
            say(line)


@dataclass(frozen=True)
class _Given:
    name: str | None
    file: str
    content: Array | Picture


def read_feeds(arguments: Sequence[str], inputs: Sequence[TensorInfo], options: PictureOptions) -> Feeds:
    """Names that are not among `inputs` are passed on, for the model to judge."""
    names = [info.name for info in inputs]
    given = []
    for argument in arguments:
        name, file = _split(argument, names)
        with reading(file):
            # Read whole, so that a pipe works too.
            data = Path(file).expanduser().read_bytes()
        given += _entries(name, file, data, names)
    feeds = _assigned(given, inputs, options)
    if not feeds.notes:
        require_no_options(options)
    return feeds


def decode_feeds(file: str, data: bytes, inputs: Sequence[TensorInfo], options: PictureOptions) -> dict[str, Array]:
    """The feeds in the bytes of one file."""
    return _assigned(_entries(None, file, data, [info.name for info in inputs]), inputs, options).arrays


def _assigned(given: Sequence[_Given], inputs: Sequence[TensorInfo], options: PictureOptions) -> Feeds:
    by_name = {info.name: info for info in inputs}
    named = {entry.name for entry in given}
    unfilled = (name for name in by_name if name not in named)
    feeds = Feeds()
    for entry in given:
        name = next(unfilled, None) if entry.name is None else entry.name
        if name is None:
            raise InputError(f"no input is left for {quoted(entry.file)}. {_listing(inputs)}")
        if name in feeds.arrays:
            raise InputError(f"input {quoted(name)} is given twice.")
        if isinstance(entry.content, np.ndarray):
            feeds.arrays[name] = entry.content
        elif name in by_name:
            feeds.arrays[name], steps = fit_picture(entry.content, by_name[name], options)
            feeds.notes[name] = f"{entry.file}, {steps}"
        else:
            raise InputError(f"the model has no input {quoted(name)} for {quoted(entry.file)}. {_listing(inputs)}")
    return feeds


def _listing(inputs: Sequence[TensorInfo]) -> str:
    return f"The model takes {', '.join(quoted(info.name) for info in inputs) or 'none'}."


def _split(argument: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Both a name and a path may hold an equals sign."""
    for name in sorted(names, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, argument[len(name) + 1 :]
    with reading(argument):
        if "=" not in argument or Path(argument).exists():
            return None, argument
    name, _, file = argument.partition("=")
    return name, file


def _entries(name: str | None, file: str, data: bytes, names: Sequence[str]) -> list[_Given]:
    with reading(file):
        if data.startswith(_NPY_MAGIC):
            return [_Given(name, file, np.load(BytesIO(data)))]
        if not data.startswith(_ZIP_MAGIC):
            return [_Given(name, file, decode_picture(data))]
        arrays = _archived(data)
    if not arrays:
        raise InputError(f"{quoted(file)} holds no arrays.")
    if name is None:
        return [
            _Given(None if _UNNAMED_ARRAY.fullmatch(key) and key not in names else key, file, array)
            for key, array in arrays.items()
        ]
    if name not in arrays and len(arrays) > 1:
        raise InputError(f"{quoted(file)} has no array {quoted(name)}. It holds {', '.join(map(quoted, arrays))}.")
    return [_Given(name, file, arrays.get(name, next(iter(arrays.values()))))]


def _archived(data: bytes) -> dict[str, Array]:
    with np.load(BytesIO(data)) as archive:
        size = sum(member.file_size for member in archive.zip.infolist())
        if size > max(_HARMLESS_BYTES, _MOST_COMPRESSION * len(data)):
            raise ValueError(f"its {bytes_text(len(data))} would unpack to {bytes_text(size)}. Save it uncompressed")
        return {key: array for key, array in archive.items() if isinstance(array, np.ndarray)}


@contextmanager
def reading(file: str) -> Iterator[None]:
    """Report a failure to read a user's file as one message."""
    try:
        yield
    # On damaged data, NumPy, zipfile and Pillow's decoders raise a dozen unrelated classes.
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot read {quoted(file)}: {cause.rstrip('.')}.") from error
