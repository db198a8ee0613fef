"""Reads the small files that lie beside a model's weights."""

import json
from pathlib import Path

from anygpu.errors import ModelError, quoted
from anygpu.frontends.disk import read_whole
from anygpu.frontends.language.settings import Settings, json_settings


def read_text(path: Path) -> str:
    try:
        data = read_whole(path)
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ModelError(f"{quoted(path)} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{quoted(path)} is not UTF-8 text: {error}.") from error


def read_settings(path: Path) -> Settings:
    """Empty if there is no such file."""
    return json_settings(read_text(path).encode() if path.exists() else b"{}", quoted(path))


def named_tokens(folder: Path) -> dict[str, str]:
    """The text of "bos_token", "eos_token" and so on."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in read_settings(folder / file).values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens
