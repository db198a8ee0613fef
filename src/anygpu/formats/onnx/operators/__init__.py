"""One function an ONNX operator, one file a family. Importing a file registers its operators."""

from anygpu.formats.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    indexing,
    linear,
    movement,
    norms,
    reductions,
    resize,
    shapes,
    windows,
)
from anygpu.formats.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]
