"""anygpu compiles neural networks to GPU shaders, and runs them on any GPU through WebGPU."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from anygpu import ops
from anygpu.decoding import Decoder
from anygpu.engine import Statistics
from anygpu.errors import AnygpuWarning, DeviceError, Error, InputError, ModelError, UnsupportedError
from anygpu.formats import TensorInfo
from anygpu.model import Model, load
from anygpu.profiling import Report, Verdict
from anygpu.runtime import Device, devices
from anygpu.session import InferenceSession
from anygpu.tensors import Function, Tensor, jit, tensor
from anygpu.tuning import Tuning
from anygpu.version import __version__
from anygpu.workers import Predictor

__all__ = [
    "AnygpuWarning",
    "Decoder",
    "Device",
    "DeviceError",
    "Error",
    "Function",
    "InferenceSession",
    "InputError",
    "Model",
    "ModelError",
    "Predictor",
    "Report",
    "Statistics",
    "Tensor",
    "TensorInfo",
    "Tuning",
    "UnsupportedError",
    "Verdict",
    "__version__",
    "devices",
    "jit",
    "load",
    "ops",
    "tensor",
]

if TYPE_CHECKING:
    from anygpu import backend as backend
else:

    def __getattr__(name: str) -> ModuleType:
        # The backend imports onnx, which is slow to import and which the other formats do not need.
        if name == "backend":
            return importlib.import_module("anygpu.backend")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
