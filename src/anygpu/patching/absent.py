"""Without ONNX Runtime, copies of `anygpu.onnxruntime` and its submodules answer to its name."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

from anygpu.api.session.inference import InferenceSession as PlainSession
from anygpu.api.session.inference import ModelSource, ProviderOptions, Providers
from anygpu.patching.sessions import PatchedSession, Settings, active, warn

# A package comes before its modules.
_MODULES = (
    "onnxruntime",
    "onnxruntime.backend",
    "onnxruntime.capi",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_inference_collection",
    "onnxruntime.capi.onnxruntime_pybind11_state",
    "onnxruntime.transformers",
    "onnxruntime.transformers.io_binding_helper",
)

_copies: dict[str, ModuleType] = {}


class InferenceSession(PatchedSession):
    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: object = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **keywords: object,
    ) -> None:
        """As ONNX Runtime's class does, it takes any keyword. None of them is meant for anygpu."""
        settings = active[-1] if active else Settings()
        if not settings.takes(path_or_bytes):
            warn(path_or_bytes, "runs on anygpu though `only` left it out, as ONNX Runtime is not installed.", 2)
        super().__init__(path_or_bytes, sess_options, device=settings.device, precision=settings.precision)


def is_standing_in() -> bool:
    return bool(_copies) and sys.modules.get("onnxruntime") is _copies["onnxruntime"]


def stand_in() -> None:
    for name in _MODULES:
        original = importlib.import_module(f"anygpu.{name}")
        spec = importlib.machinery.ModuleSpec(name, None, is_package=hasattr(original, "__path__"))
        copy = importlib.util.module_from_spec(spec)
        for key, value in vars(original).items():
            if key not in vars(copy):
                setattr(copy, key, InferenceSession if value is PlainSession else value)
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(_copies[parent], last, copy)
        _copies[name] = copy
    sys.modules.update(_copies)


def withdraw() -> None:
    for name, copy in _copies.items():
        if sys.modules.get(name) is copy:
            del sys.modules[name]
    _copies.clear()
