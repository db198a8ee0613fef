"""Readers, one for each model format."""

from collections.abc import Sequence
from pathlib import Path

from anygpu.formats.folder import Fetch
from anygpu.formats.source import Source, TensorInfo


def read(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> Source:
    """Parse a model. What it needs but anygpu lacks is listed in the result, and not raised."""
    # Importing onnx takes a quarter of a second.
    from anygpu.formats.onnx import read_onnx

    return read_onnx(model, outputs, fetch)


__all__ = ["Source", "TensorInfo", "read"]
