"""Readers, one for each model format."""

from collections.abc import Sequence
from pathlib import Path

from anygpu.frontends.finding import find_model, format_of
from anygpu.frontends.folder import Fetch
from anygpu.frontends.source import Source, TensorInfo


def read(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> Source:
    """Parse a model. What it needs but anygpu lacks is listed in the result, and not raised."""
    # A reader is imported only when needed: onnx alone takes a quarter of a second.
    match format_of(model):
        case "tflite":
            from anygpu.frontends.tflite import read_tflite

            return read_tflite(model, outputs)
        case "gguf":
            from anygpu.frontends.language import read_gguf

            return read_gguf(model, outputs, fetch)
        case "safetensors" if isinstance(model, Path):
            from anygpu.frontends.language import read_safetensors

            return read_safetensors(model, outputs, fetch)
        case "tfjs":
            from anygpu.frontends.tfjs import read_tfjs

            return read_tfjs(model, outputs, fetch)
    from anygpu.frontends.onnx import read_onnx

    return read_onnx(model, outputs, fetch)


__all__ = ["Source", "TensorInfo", "find_model", "read"]
