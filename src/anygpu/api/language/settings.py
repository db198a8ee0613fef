"""Checked reading of the keys in a model's JSON files and in GGUF's metadata."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from anygpu.errors import ModelError, printable, quoted
from anygpu.frontends.disk import read_whole

_Value = TypeVar("_Value")
_Default = TypeVar("_Default")
_KINDS = {str: "text", int: "an integer", float: "a number", bool: "true or false", dict: "an object", list: "a list"}
# GGUF has room for one EOS, and converters often leave out the token that ends a turn.
_END_TEXTS = frozenset(
    ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
)


@dataclass(frozen=True)
class Settings:
    """`origin` names the file in errors. A null counts as absent."""

    origin: str
    values: Mapping[str, Any]

    def get(self, key: str, kind: type[_Value], default: _Default) -> _Value | _Default:
        if (value := self.values.get(key)) is None:
            return default
        if type(value) not in _types(kind):
            self.refuse(key, _KINDS[kind])
        return cast(_Value, value)

    def items(self, key: str, kind: type[_Value], count: int | None = None) -> list[_Value]:
        """A list, or one value that stands for a list of one."""
        if (value := self.values.get(key)) is None:
            return []
        items = value if isinstance(value, list) else [value]
        if not _types(kind) >= set(map(type, items)) or count not in (None, len(items)):
            self.refuse(key, f"a list{'' if count is None else f' of {count:,}'} in which each is {_KINDS[kind]}")
        return items

    def section(self, key: str) -> "Settings":
        return Settings(self.origin, self.get(key, dict, {}))

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = printable(reprlib.repr(self.values[key]))
        raise ModelError(f"{printable(key)} in {self.origin} must be {wanted}, but is {found}.")


def _types(kind: type) -> set[type]:
    return {int, float} if kind is float else {kind}


def read_text(path: Path) -> str:
    try:
        data = read_whole(path)
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ModelError(f"cannot read {quoted(path)}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{quoted(path)} is not UTF-8 text: {error}") from error


def read_settings(path: Path) -> Settings:
    """Empty if there is no such file."""
    try:
        values = json.loads(read_text(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{quoted(path)} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ModelError(f"{quoted(path)} must hold a JSON object.")
    return Settings(path.name, values)


def named_token(metadata: Settings, name: str) -> int | None:
    """The id of a GGUF file's "bos", "eos" and so on."""
    key, count = f"tokenizer.ggml.{name}_token_id", len(metadata.get("tokenizer.ggml.tokens", list, ()))
    is_sentencepiece = metadata.get("tokenizer.ggml.model", str, "") == "llama"
    token = metadata.get(key, int, {"unknown": 0, "bos": 1, "eos": 2}.get(name) if is_sentencepiece else None)
    # An id outside the vocabulary, usually -1, is how converters say that there is none.
    return None if token is None or token < 0 or 0 < count <= token else token


def end_tokens(metadata: Settings) -> frozenset[int]:
    """The tokens that end a text, for a GGUF file."""
    named = (named_token(metadata, name) for name in ("eos", "eot", "eom"))
    spelled = (id for id, token in enumerate(metadata.items("tokenizer.ggml.tokens", str)) if token in _END_TEXTS)
    return frozenset(token for token in (*named, *spelled) if token is not None)
