"""Loads the GPU until its clock is steady. An idle GPU lowers it to a fifth, and small kernels do not raise it."""

import math
import time
from functools import cache

import numpy as np

import anygpu
from benchmarks.cases import Operator
from benchmarks.graphs import operator_graph

_LOAD = Operator("heater", "MatMul", (1024, 1024), (1024, 1024))
_CALIBRATION_SECONDS = 1.5
_MOST_SECONDS = 1.0
_STEADY_SAMPLES = 5


class _Heater:
    def __init__(self, device: str | None) -> None:
        self._model = anygpu.load(operator_graph(_LOAD), device=device or "gpu")
        self._feeds = {"x0": np.ones(_LOAD.shape, np.float32)}
        self._model.run(self._feeds)
        self._fastest = math.inf
        # A low clock is steady too, so first learn how fast the GPU can be.
        deadline = time.perf_counter() + _CALIBRATION_SECONDS
        while time.perf_counter() < deadline:
            self._is_fast()

    def _is_fast(self) -> bool:
        seconds = self._model.gpu_time(self._feeds, repeats=20)
        self._fastest = min(self._fastest, seconds)
        return seconds < 1.05 * self._fastest

    def heat(self) -> bool:
        deadline, streak = time.perf_counter() + _MOST_SECONDS, 0
        while streak < _STEADY_SAMPLES and time.perf_counter() < deadline:
            streak = streak + 1 if self._is_fast() else 0
        if not streak:
            # The best time may have been luck. Without this, every later call would wait in vain too.
            self._fastest *= 1.02
        return streak > 0


_heater = cache(_Heater)


def heat(device: str | None) -> bool:
    """Returns whether the GPU ended as fast as it has ever been."""
    return _heater(device).heat()
