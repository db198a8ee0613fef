"""The classes that ONNX Runtime writes in Python. Type annotations often name them by this module."""

from anygpu.api.session.binding import IOBinding
from anygpu.api.session.inference import InferenceSession
from anygpu.api.session.values import OrtValue, copy_tensors

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session", "copy_tensors"]
