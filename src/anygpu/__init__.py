"""anygpu compiles neural networks to GPU shaders, and runs them on any GPU through WebGPU."""

from anygpu import ops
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

__all__ = [
    "AnygpuWarning",
    "Device",
    "DeviceError",
    "Error",
    "Function",
    "InferenceSession",
    "InputError",
    "Model",
    "ModelError",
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
