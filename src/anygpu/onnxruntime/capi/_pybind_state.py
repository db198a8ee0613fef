"""The extension module under its other name."""

from anygpu.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
