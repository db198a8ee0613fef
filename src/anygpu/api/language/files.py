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
