"""One function an ONNX operator, one file a family. Importing a file registers its operators."""

from anygpu.frontends.onnx.registry import OPERATORS
from anygpu.support.families import import_families

import_families(__name__)

__all__ = ["OPERATORS"]
