"""Checks a device: each family of kernels and each numerical promise, against NumPy. Nothing is downloaded."""

from anygpu.profiling.doctor.examination import examine
from anygpu.profiling.doctor.report import Diagnosis

__all__ = ["Diagnosis", "examine"]
