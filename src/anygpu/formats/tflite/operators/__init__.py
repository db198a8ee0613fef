"""One function a TFLite operator, one file a family. Importing a file registers its operators."""

from anygpu.formats.tflite.operators import (  # noqa: F401
    activations,
    arithmetic,
    control,
    detection,
    indexing,
    linear,
    movement,
    recurrent,
    reductions,
    spectra,
    windows,
)
from anygpu.formats.tflite.registry import OPERATORS

__all__ = ["OPERATORS"]
