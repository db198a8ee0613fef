"""Measures the candidates of a model's kernels on this device, and remembers the winners."""

from anygpu.runtime.tuning.choices import Choices
from anygpu.runtime.tuning.search import tune
from anygpu.runtime.tuning.summary import Tuning

__all__ = ["Choices", "Tuning", "tune"]
