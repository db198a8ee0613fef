"""anygpu compiles neural networks to GPU shaders, and runs them on any GPU through WebGPU."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from anygpu.errors import AnygpuWarning, DeviceError, Error, InputError, ModelError, UnsupportedError
from anygpu.support.threads import importing as _importing
from anygpu.version import __version__

__all__ = [
    "AnygpuWarning", "Decoder", "Device", "DeviceError", "Error", "Function", "InferenceSession", "InputError",
    "LanguageModel", "Model", "ModelError", "Predictor", "Report", "Statistics", "Tensor", "TensorInfo", "Tuning",
    "UnsupportedError", "Verdict", "__version__", "devices", "from_torch", "jit", "load", "ops", "patch_onnxruntime",
    "tensor",
]  # fmt: skip

# Each is imported at its first use, so that importing anygpu takes no time.
_HOMES = {
    "Decoder": "api.decoding",
    "Device": "runtime",
    "Function": "api.tensors",
    "InferenceSession": "api.session",
    "LanguageModel": "api.language.model",
    "Model": "api.model",
    "Predictor": "tools.workers",
    "Report": "profiling",
    "Statistics": "runtime.engine",
    "Tensor": "api.tensors",
    "TensorInfo": "frontends",
    "Tuning": "runtime.tuning",
    "Verdict": "profiling",
    "devices": "runtime",
    "from_torch": "api.from_torch",
    "jit": "api.tensors",
    "load": "api.loading",
    "patch_onnxruntime": "patching",
    "tensor": "api.tensors",
}

if TYPE_CHECKING:
    from anygpu import backend as backend
    from anygpu import onnxruntime as onnxruntime
    from anygpu import ops
    from anygpu.api.decoding import Decoder
    from anygpu.api.from_torch import from_torch
    from anygpu.api.language.model import LanguageModel
    from anygpu.api.loading import load
    from anygpu.api.model import Model
    from anygpu.api.session import InferenceSession
    from anygpu.api.tensors import Function, Tensor, jit, tensor
    from anygpu.frontends import TensorInfo
    from anygpu.patching import patch_onnxruntime
    from anygpu.profiling import Report, Verdict
    from anygpu.runtime.devices import Device, devices
    from anygpu.runtime.engine import Statistics
    from anygpu.runtime.tuning import Tuning
    from anygpu.tools.workers import Predictor
else:

    def __getattr__(name: str) -> object:
        module = f"anygpu.{_HOMES.get(name, name)}"
        if name.startswith("_") or not name.isidentifier() or importlib.util.find_spec(module) is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _importing:
            found = importlib.import_module(module)
        globals()[name] = found = getattr(found, name) if name in _HOMES else found
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
