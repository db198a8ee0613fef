"""The reader of TensorFlow.js graph models and layers models."""

from anygpu.frontends.tfjs.operators import OPERATORS
from anygpu.frontends.tfjs.reader import read_tfjs
from anygpu.frontends.tfjs.registry import REFUSED

__all__ = ["OPERATORS", "REFUSED", "read_tfjs"]
