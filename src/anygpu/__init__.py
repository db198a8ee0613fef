"""anygpu compiles neural networks to GPU shaders, and runs them on any GPU through WebGPU."""

from anygpu.engine import Statistics
from anygpu.errors import AnygpuWarning, DeviceError, Error, InputError, ModelError, UnsupportedError
from anygpu.formats import TensorInfo
from anygpu.model import Model, load
from anygpu.runtime import Device, devices
from anygpu.session import InferenceSession
from anygpu.version import __version__

__all__ = [
    "AnygpuWarning",
    "Device",
    "DeviceError",
    "Error",
    "InferenceSession",
    "InputError",
    "Model",
    "ModelError",
    "Statistics",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "devices",
    "load",
]
