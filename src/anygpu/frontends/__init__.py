"""Readers, one for each model format."""

import re
from collections.abc import Sequence
from pathlib import Path

from anygpu.frontends.disk import open_regular
from anygpu.frontends.folder import Fetch
from anygpu.frontends.source import Source, TensorInfo

_HEAD_BYTES = 4096
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


def read(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> Source:
    """Parse a model. What it needs but anygpu lacks is listed in the result, and not raised."""
    # A reader is imported only when needed: onnx alone takes a quarter of a second.
    match _format_of(model):
        case "tflite":
            from anygpu.frontends.tflite import read_tflite

            return read_tflite(model, outputs)
        case "tfjs":
            from anygpu.frontends.tfjs import read_tfjs

            return read_tfjs(model, outputs, fetch)
    from anygpu.frontends.onnx import read_onnx

    return read_onnx(model, outputs, fetch)


def _format_of(model: Path | bytes) -> str:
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
    return "tfjs" if _JSON_START.match(head) else {".tflite": "tflite", ".json": "tfjs"}.get(suffix, "onnx")


__all__ = ["Source", "TensorInfo", "read"]
