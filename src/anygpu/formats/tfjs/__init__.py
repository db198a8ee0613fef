"""The reader of TensorFlow.js graph models."""

from anygpu.formats.tfjs import operators
from anygpu.formats.tfjs.reader import read_tfjs
from anygpu.formats.tfjs.registry import OPERATORS, REFUSED

__all__ = ["OPERATORS", "REFUSED", "operators", "read_tfjs"]
