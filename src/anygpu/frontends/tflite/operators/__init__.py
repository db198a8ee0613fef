"""One function a TFLite operator, one file a family. Importing a file registers its operators."""

from anygpu.frontends.registry import import_families
from anygpu.frontends.tflite.registry import OPERATORS

import_families(__name__)

__all__ = ["OPERATORS"]
