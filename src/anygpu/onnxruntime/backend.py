"""ONNX's standard backend interface, where ONNX Runtime has it."""

from anygpu.backend import is_compatible, prepare, supports_device
from anygpu.backend import run_model as run

__all__ = ["is_compatible", "prepare", "run", "supports_device"]
