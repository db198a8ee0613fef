"""Cuts the large weights out of a serialised model, so that protobuf does not copy them twice."""

from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

# The numbers of Model.graph, Graph.initializer and Tensor.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_LARGE = 1 << 16
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def without_weights(data: bytes) -> tuple[bytes, list[memoryview | None]]:
    """The rest of the model, and for each initializer of its main graph in turn, the raw data that was cut out."""
    cut: list[memoryview | None] = []

    def initializer(tensor: memoryview) -> bytes | memoryview:
        cut.append(None)
        return tensor if len(tensor) < _LARGE else _edited(tensor, _RAW_DATA, raw_data)

    def raw_data(content: memoryview) -> bytes | memoryview:
        cut[-1] = None if len(content) < _LARGE else content
        return content if cut[-1] is None else b""

    if len(data) >= _LARGE:
        data = _edited(memoryview(data), _GRAPH, lambda graph: _edited(graph, _INITIALIZER, initializer))
    return data, cut


def _edited(message: memoryview, number: int, edit: Callable[[memoryview], bytes | memoryview]) -> bytes:
    """The message, with the content of each field of this number passed through `edit`."""
    parts: list[bytes | memoryview] = []
    kept, wanted = 0, number << 3 | _DELIMITED
    for key, first, body, last in _fields(message):
        if key == wanted and (content := edit(old := message[body:last])) is not old:
            parts += [message[kept:first], _encoded(key), _encoded(len(content)), content]
            kept = last
    return b"".join([*parts, message[kept:]])


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each one's key, its start, the start of its content, and its end."""
    at = 0
    while at < len(message):
        key, body = _decoded(message, at)
        if key & 7 == _DELIMITED:
            length, body = _decoded(message, body)
        elif key & 7 == _VARINT:
            length = _decoded(message, body)[1] - body
        elif key & 7 in (_FIXED32, _FIXED64):
            length = 4 if key & 7 == _FIXED32 else 8
        else:
            raise DecodeError
        if body + length > len(message):
            raise DecodeError
        yield key, at, body, body + length
        at = body + length


def _decoded(data: memoryview, at: int) -> tuple[int, int]:
    if at < len(data) and (value := data[at]) < 128:
        return value, at + 1
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise DecodeError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
