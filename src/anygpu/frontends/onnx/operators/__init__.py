"""One function an ONNX operator, one file a family. Importing a file registers its operators."""

import importlib
import pkgutil

from anygpu.frontends.onnx.registry import OPERATORS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OPERATORS"]
