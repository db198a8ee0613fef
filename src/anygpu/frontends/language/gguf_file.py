"""Parses a GGUF file's header: its keys and values, and where its tensors lie.

The gguf library's reader maps the file and makes two arrays for each string, which takes seconds on a large vocabulary.

    | "GGUF" | version | tensor count | key count | keys, types, values | names, shapes, types, offsets | pad | data |
"""

import struct
from typing import Any, NamedTuple, NoReturn

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.disk import OpenFile, Span
from anygpu.frontends.language.settings import Settings
from anygpu.frontends.language.weights import FLOATS, StoredTensor, block_of, refuse_pointer
from anygpu.graph import ir

_VERSIONS = (2, 3)
# The struct module's letters, by GGUF's numbers for its types.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_AXES = 4
_READ_AHEAD = 1 << 20
# The largest vocabularies take a tenth of this.
_MOST_HEADER_BYTES = 1 << 27
# A vocabulary has tokens, scores, types and merges.
_LONG_LISTS = 4


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(file: OpenFile, subject: str) -> Header:
    reader = _Reader(file, subject)
    if file.size < 4 or reader.take(4) != b"GGUF":
        refuse_pointer(file, subject)
        raise ModelError(f'{subject} is not a GGUF file: it does not begin with "GGUF".')
    if (version := reader.number("I")) not in _VERSIONS:
        kind = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF of version {version}"
        raise UnsupportedError(f"{subject} is {kind}. anygpu reads little-endian files of versions 2 and 3.")
    tensor_count, key_count = reader.count(), reader.count()
    limits.require_nodes(tensor_count + key_count)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := reader.string()) in metadata:
            reader.fail(f"it has the key {quoted(key[:200])} twice")
        metadata[key] = reader.value()
    entries = [reader.entry() for _ in range(tensor_count)]
    alignment = Settings(metadata, subject).count("general.alignment", 32)
    end = start = -(-reader.place // alignment) * alignment
    tensors: dict[str, StoredTensor] = {}
    for offset, name, layout, shape in sorted(entries):
        if name in tensors or start + offset < end or offset % alignment:
            reader.fail(f"the tensor {quoted(name)} is repeated, misaligned, or overlaps another")
        tensors[name] = StoredTensor(Span(file, start + offset), layout, shape)
        end = start + offset + tensors[name].bytes
    if tensors and end > file.size:
        raise ModelError(f"{subject} is truncated: it has {file.size:,} bytes, and needs {end:,}.")
    return Header(metadata, tensors)


class _Reader:
    def __init__(self, file: OpenFile, subject: str) -> None:
        self._file, self._subject = file, subject
        self._data, self._items = b"", 0
        self.place = 0

    def fail(self, reason: str) -> NoReturn:
        raise ModelError(f"{self._subject} is truncated or damaged: {reason}.")

    def take(self, count: int) -> bytes:
        self.place += count
        self._reach(self.place)
        return self._data[self.place - count : self.place]

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{letter}", self.take(count * struct.calcsize(f"<{letter}")))

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def count(self) -> int:
        if (count := int(self.number("Q"))) > self._file.size:
            self.fail(f"its header counts {count:,} items in a file of {self._file.size:,} bytes")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self) -> Any:
        kind = self.number("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self.number("I"), self.count()
        self._items += count
        if self._items > (most := _LONG_LISTS * limits.ITEMS):
            limits.refuse(f"the lists in {self._subject} have {self._items:,} items or more", most, "ITEMS")
        return self._values(kind, count)

    def entry(self) -> tuple[int, str, str, tuple[int, ...]]:
        """A tensor's offset, name, layout and shape."""
        from gguf import GGMLQuantizationType

        name, rank = self.string(), self.number("I")
        if not 1 <= rank <= _MOST_AXES:
            self.fail(f"the tensor {quoted(name[:200])} has {rank} axes")
        shape, kind, offset = self.numbers("Q", rank)[::-1], self.number("I"), self.number("Q")
        try:
            layout = GGMLQuantizationType(kind).name.lower()
        except ValueError:
            layout = f"number {kind}"
        if layout not in FLOATS and layout not in ir.GGUF_LAYOUTS:
            known = ", ".join(map(str.upper, [*FLOATS, *ir.GGUF_LAYOUTS]))
            raise UnsupportedError(
                f"{self._subject} has the tensor {quoted(name[:200])} in the format {layout.upper()}, "
                f"which anygpu does not support. It has {known}."
            )
        if shape[-1] % block_of(layout)[0]:
            self.fail(f"the rows of the tensor {quoted(name[:200])} are not whole blocks of {layout.upper()}")
        return offset, name, layout, shape

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            self.fail("its header has a list of lists" if kind == _ARRAY else f"its header has a value of type {kind}")
        return list(self.numbers(_SCALARS[kind], count))

    def _strings(self, count: int) -> list[str]:
        """This loop is most of the time that opening takes, so it calls no method unless the data runs out."""
        strings, length_at, data, end = [], _LENGTH.unpack_from, self._data, self.place
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self._reach(start)
            end = start + length_at(data, end)[0]
            if end > len(data):
                data = self._reach(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.place = end
        return strings

    def _reach(self, end: int) -> bytes:
        if end > (held := len(self._data)):
            if end > (most := min(self._file.size, _MOST_HEADER_BYTES)):
                self.fail(f"its header does not end within {most:,} bytes")
            self._data += self._file.read(held, min(max(end, 2 * held, _READ_AHEAD), most) - held).tobytes()
        return self._data
