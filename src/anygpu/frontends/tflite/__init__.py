"""The TFLite reader. operators/ has one function an operator, and the other files take a model to those."""

from anygpu.frontends.tflite.operators import OPERATORS
from anygpu.frontends.tflite.reader import read_tflite

__all__ = ["OPERATORS", "read_tflite"]
