"""The stand-in for ONNX Runtime's sessions. `anygpu.onnxruntime` has these classes under their usual names."""

from anygpu.api.session.inference import InferenceSession

__all__ = ["InferenceSession"]
