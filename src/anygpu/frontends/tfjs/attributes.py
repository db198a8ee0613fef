"""Decodes protobuf's JSON: strings are base64, and 64-bit integers are strings."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32, DType

# TensorFlow.js has one type for each kind of number.
_DTYPES = {
    **dict.fromkeys(("float", "double", "half", "bfloat16"), FLOAT32),
    **{f"{sign}int{bits}": INT32 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": BOOL,
}
_NUMBERED = ("invalid", "float", "double", "int32", "uint8", "int16", "int8", "string", "complex64", "int64", "bool")


@dataclass(frozen=True)
class DataType:
    name: str

    @property
    def dtype(self) -> DType:
        if self.name not in _DTYPES:
            raise UnsupportedError(f"type {self.name if self.name.isalnum() else quoted(self.name)}")
        return _DTYPES[self.name]


@dataclass(frozen=True)
class DeclaredShape:
    """A size that is not known is -1, and `sizes` is None if the rank is not."""

    sizes: tuple[int, ...] | None = None


def data_type(value: str | int) -> DataType:
    if isinstance(value, int):
        return DataType(dict(enumerate(_NUMBERED)).get(value, str(value)))
    return DataType(value.removeprefix("DT_").removesuffix("_REF").lower())


def declared_shape(value: Mapping[str, Any]) -> DeclaredShape:
    return DeclaredShape(
        None if value.get("unknownRank") else tuple(int(d.get("size", 0)) for d in value.get("dim", ()))
    )


def _text(value: str | list[int]) -> str:
    try:
        return (base64.b64decode(value) if isinstance(value, str) else bytes(iter(value))).decode(errors="replace")
    except (TypeError, ValueError):
        raise ModelError(f"the attribute value {quoted(str(value)[:40])} is neither base64 nor bytes.") from None


_DECODERS: dict[str, Callable[[Any], object]] = {
    "s": _text,
    "i": int,
    "f": float,
    "b": bool,
    "type": data_type,
    "shape": declared_shape,
    "func": lambda value: str(value["name"]),
}


def decode(value: Mapping[str, Any]) -> object:
    """An attribute's value. None for one that is empty, or that holds a tensor: those are in the manifest."""
    if "list" in value:
        return tuple(decoder(item) for kind, decoder in _DECODERS.items() for item in value["list"].get(kind) or ())
    return next((decoder(value[kind]) for kind, decoder in _DECODERS.items() if kind in value), None)
