"""Hands a model to the reader of its format."""

from collections.abc import Sequence
from pathlib import Path

from anygpu.frontends.folder import Fetch
from anygpu.frontends.source import Source
from anygpu.support.collector import collector_paused


@collector_paused()
def read_as(file_format: str, model: Path | bytes, outputs: Sequence[str] | None, fetch: Fetch | None) -> Source:
    # A reader is imported only when needed: onnx alone takes a quarter of a second.
    match file_format:
        case "tflite":
            from anygpu.frontends.tflite import read_tflite

            return read_tflite(model, outputs)
        case "gguf":
            from anygpu.frontends.language import read_gguf

            return read_gguf(model, outputs, fetch)
        case "safetensors" if isinstance(model, Path):
            from anygpu.frontends.language import read_safetensors

            return read_safetensors(model, outputs, fetch)
        case "pytorch":
            from anygpu.frontends.torch.archive import read_pt2

            return read_pt2(model, outputs)
        case "tfjs":
            from anygpu.frontends.tfjs import read_tfjs

            return read_tfjs(model, outputs, fetch)
    from anygpu.frontends.onnx import read_onnx

    return read_onnx(model, outputs, fetch)
