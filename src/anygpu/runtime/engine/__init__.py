"""Runs a source for whatever sizes arrive, on a GPU or on NumPy."""

from anygpu.runtime import DeviceArray
from anygpu.runtime.engine.gpu_engine import GpuEngine, Statistics
from anygpu.runtime.engine.numpy_engine import NumpyEngine

__all__ = ["DeviceArray", "GpuEngine", "NumpyEngine", "Statistics"]
