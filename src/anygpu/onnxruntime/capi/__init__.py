"""The inner modules from which programs import ONNX Runtime's names, above all its exception classes."""

from anygpu.onnxruntime.capi import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
