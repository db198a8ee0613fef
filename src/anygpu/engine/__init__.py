"""Runs a source for whatever sizes arrive, on a GPU or on NumPy."""

from anygpu.engine.gpu_engine import GpuEngine, Statistics
from anygpu.engine.numpy_engine import NumpyEngine
from anygpu.runtime import Resident

__all__ = ["GpuEngine", "NumpyEngine", "Resident", "Statistics"]
