"""Readers, one for each model format."""

from collections.abc import Sequence
from pathlib import Path

from anygpu.frontends.finding import find_model, format_of
from anygpu.frontends.folder import Fetch
from anygpu.frontends.formats import read_as
from anygpu.frontends.source import Source, TensorInfo


def read(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> Source:
    """Parse a model. What it needs but anygpu lacks is listed in the result, and not raised."""
    return read_as(format_of(model), model, outputs, fetch)


__all__ = ["Source", "TensorInfo", "find_model", "read"]
