"""ONNX Runtime's usual names, on anygpu: `import anygpu.onnxruntime as ort`. ONNX Runtime need not be installed."""

# ruff: noqa: F403
from anygpu.onnxruntime import capi as capi
from anygpu.onnxruntime import environment as _environment
from anygpu.onnxruntime.capi.onnxruntime_inference_collection import *
from anygpu.onnxruntime.capi.onnxruntime_pybind11_state import *

__version__ = _environment.get_version_string()
# A star import of this module would hide Python's own. As in ONNX Runtime, `capi` has it.
del NotImplemented
