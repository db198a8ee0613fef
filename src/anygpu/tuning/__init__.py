"""Measures the candidates of a model's kernels on this device, and remembers the winners."""

from anygpu.tuning.choices import Choices
from anygpu.tuning.search import tune
from anygpu.tuning.summary import Tuning

__all__ = ["Choices", "Tuning", "tune"]
