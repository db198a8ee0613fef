"""The reader of TensorFlow.js graph models."""

from anygpu.frontends.tfjs import operators
from anygpu.frontends.tfjs.reader import read_tfjs
from anygpu.frontends.tfjs.registry import OPERATORS, REFUSED

__all__ = ["OPERATORS", "REFUSED", "operators", "read_tfjs"]
