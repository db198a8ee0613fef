"""Where a run's time goes, and where its results go wrong."""

from anygpu.profiling.compare import Comparison
from anygpu.profiling.measure import Subject, profile
from anygpu.profiling.report import Report
from anygpu.profiling.verify import Verdict, verify

__all__ = ["Comparison", "Report", "Subject", "Verdict", "profile", "verify"]
