"""The ONNX reader. operators/ has one function an operator, and the other files take a model to those."""

from anygpu.frontends.onnx.operators import OPERATORS
from anygpu.frontends.onnx.reader import read_onnx

__all__ = ["OPERATORS", "read_onnx"]
