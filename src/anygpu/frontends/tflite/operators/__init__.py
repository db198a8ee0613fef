"""One function a TFLite operator, one file a family. Importing a file registers its operators."""

from anygpu.frontends.tflite.registry import OPERATORS
from anygpu.support.families import import_families

import_families(__name__)

__all__ = ["OPERATORS"]
