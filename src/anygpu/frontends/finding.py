"""Tells a model's format, and picks the file that holds a language model out of a folder or a repository."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

from anygpu import sources
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.archives import ZIP_MAGIC, holds_tfjs
from anygpu.frontends.disk import open_regular

SHARD_INDEX = ".safetensors.index.json"
# One part of a model that is in several files.
PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.(?:gguf|safetensors)")

_Source = TypeVar("_Source", bound=str | os.PathLike[str] | bytes)

_HEAD_BYTES = 4096
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
_FORMATS = {".onnx": "onnx", ".tflite": "tflite", ".json": "tfjs", ".gguf": "gguf", ".safetensors": "safetensors"}
_SAFETENSORS = ("model.safetensors", f"model{SHARD_INDEX}")
_ONNX = ("model.onnx", "decoder_model_merged.onnx")
_CONFIGS = {"config.json", "genai_config.json"}
_MOST_LISTED = 40


def find_model(source: _Source) -> _Source | str:
    """The path or address of the model's file, if `source` is a folder of a language model. Else `source` itself."""
    if not isinstance(source, str | os.PathLike):
        return source
    name = os.fsdecode(source)
    is_remote = isinstance(source, str) and sources.is_on_hub(name)
    if is_remote and name.lower().endswith(tuple(_FORMATS)) and name.count("/") > 3:
        return source
    files = sources.files_in(source)
    # The other readers say what is wrong with a folder of theirs.
    is_language = any(file in (*_CONFIGS, *_SAFETENSORS, *_ONNX) or _is_gguf(file) for file in files)
    if not files or (not is_remote and ("model.json" in files or not is_language)):
        return source
    chosen = _chosen(name, files)
    if chosen is None and not is_remote and any(file.endswith(".json") for file in set(files) - _CONFIGS):
        return source
    if chosen is None:
        raise ModelError(f"{quoted(name)} holds no GGUF, safetensors or ONNX model.")
    return f"{name.rstrip('/')}/{chosen}"


def format_of(model: Path | bytes) -> str:
    """By content, and else by suffix. ONNX has no magic number, so its reader gets the rest and says what that is."""
    if isinstance(model, bytes):
        head, suffix = model[:_HEAD_BYTES], ""
    else:
        try:
            if model.is_dir():
                only_json = any(model.glob("*.json")) and not any(model.glob("*.onnx"))
                return "tfjs" if only_json or (model / "model.json").exists() else "onnx"
            with open_regular(model) as file:
                head, suffix = file.read(_HEAD_BYTES), model.suffix.lower()
        except OSError:
            return "onnx"
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"GGUF"):
        return "gguf"
    if isinstance(model, Path) and model.name.endswith(SHARD_INDEX):
        return "safetensors"
    if head.startswith(ZIP_MAGIC) and holds_tfjs(model):
        return "tfjs"
    return "tfjs" if _JSON_START.match(head) and suffix != ".safetensors" else _FORMATS.get(suffix, "onnx")


def _chosen(folder: str, files: Sequence[str]) -> str | None:
    if "genai_config.json" not in files and "config.json" in files:
        for usual in _SAFETENSORS:
            if usual in files:
                return usual
    candidates = [file for file in files if _is_gguf(file) and _is_first_part(file)]
    if not candidates or "genai_config.json" in files:
        candidates = [file for file in files if file.endswith(".onnx")]
        usual_ones = (place + usual for place in ("", "onnx/") for usual in _ONNX)
        candidates = [file for file in usual_ones if file in candidates][:1] or candidates
    if not candidates:
        candidates = [file for file in files if file.endswith(SHARD_INDEX)]
        candidates = candidates or [file for file in files if file.endswith(".safetensors") and _is_first_part(file)]
    if len(candidates) > 1:
        more = len(candidates) - _MOST_LISTED
        listed = "".join(f"\n  {quoted(file)}" for file in candidates[:_MOST_LISTED])
        raise ModelError(
            f"{quoted(folder)} holds {len(candidates)} models. Add the name of one to its path:{listed}"
            + (f"\n  and {more} more" if more > 0 else "")
        )
    if not candidates and any(file.startswith("pytorch_model") for file in files):
        raise UnsupportedError(
            f"{quoted(folder)} has its weights in pytorch_model.bin, a Python pickle, which anygpu does not read. "
            "Save them as safetensors."
        )
    return candidates[0] if candidates else None


def _is_gguf(file: str) -> bool:
    """A projector for pictures, or an importance matrix, may lie beside the model."""
    name = PurePosixPath(file).name.lower()
    return name.endswith(".gguf") and "mmproj" not in name and not name.endswith("imatrix.gguf")


def _is_first_part(file: str) -> bool:
    part = PART.fullmatch(file)
    return part is None or int(part["number"]) == 1
