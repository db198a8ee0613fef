"""Applies the patch when the program itself imports ONNX Runtime.

Importing it sooner would come before what packages set up for it. InsightFace, for one, first turns off its telemetry.
"""

import contextlib
import importlib.abc
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from anygpu.errors import AnygpuWarning
from anygpu.patching import absent, installed

_NAME = "onnxruntime"


def apply() -> None:
    if absent.is_standing_in() or _FINDER in sys.meta_path:
        return
    if not _is_installed():
        absent.stand_in()
    elif _NAME in sys.modules:
        installed.divert(importlib.import_module(_NAME))
    else:
        sys.meta_path.insert(0, _FINDER)


def withdraw() -> None:
    absent.withdraw()
    _FINDER.remove()


def _is_installed() -> bool:
    """Uninstalling may leave an empty folder, which Python takes for a package with no origin."""
    try:
        spec = importlib.util.find_spec(_NAME)
    except ImportError:
        return False
    return spec is not None and spec.origin is not None


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _NAME:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) and spec.loader:
            spec.loader = _Loader(spec, spec.loader)
        return spec

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)


class _Loader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, loader: importlib.abc.Loader) -> None:
        self._spec, self._loader = spec, loader

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        try:
            self._loader.exec_module(module)
        except ImportError as error:
            message = f"ONNX Runtime cannot be imported, so no model can stay on it: {error}"
            warnings.warn(message, AnygpuWarning, stacklevel=2)
            absent.stand_in()
        else:
            installed.divert(module)
        _FINDER.remove()


_FINDER = _Finder()
