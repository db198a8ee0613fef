"""One function a TFLite operator, one file a family. Importing a file registers its operators."""

from anygpu.frontends.tflite.operators import (  # noqa: F401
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
from anygpu.frontends.tflite.registry import OPERATORS

__all__ = ["OPERATORS"]
