"""Cuts the large weights out of a serialised model, so that protobuf does not copy them twice."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import StringStringEntryProto, TensorProto

# The external "file" of a weight that was cut out. Its offset is into the model's own bytes.
OWN_BYTES = "\0"

# Model.graph, Graph.initializer, Tensor.raw_data.
_PATH = (7, 5, 9)
_LARGE = 1 << 16
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def without_weights(data: bytes) -> bytes:
    return _cut(data, 0, len(data), _PATH)


def _cut(data: bytes, start: int, end: int, path: tuple[int, ...]) -> bytes:
    parts, kept = [], start
    for number, first, body, last in _large_fields(data, start, end):
        if number != path[0]:
            continue
        if len(path) == 1:
            entries = {"location": OWN_BYTES, "offset": str(body), "length": str(last - body)}
            external = [StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
            parts.append(data[kept:first])
            suffix = TensorProto(data_location=TensorProto.EXTERNAL, external_data=external).SerializeToString()
            # Last, since a later `data_location` of the file's own would override it.
            return b"".join([*parts, data[last:end], suffix])
        inner = _cut(data, body, last, path[1:])
        parts += [data[kept:first], _encoded(number << 3 | _DELIMITED), _encoded(len(inner)), inner]
        kept = last
    return b"".join([*parts, data[kept:end]])


def _large_fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, its start, the start of its content, and its end."""
    while at < end:
        key, body = _decoded(data, at)
        if key & 7 == _DELIMITED:
            length, body = _decoded(data, body)
        elif key & 7 == _VARINT:
            length = _decoded(data, body)[1] - body
        elif key & 7 in (_FIXED32, _FIXED64):
            length = 4 if key & 7 == _FIXED32 else 8
        else:
            raise DecodeError
        if body + length > end:
            raise DecodeError
        if length >= _LARGE:
            yield key >> 3, at, body, body + length
        at = body + length


def _decoded(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise DecodeError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
