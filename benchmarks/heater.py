"""Loads the GPU until its clock is high. An idle GPU lowers it to a fifth, and small kernels do not raise it."""

import time
from collections.abc import Iterator
from functools import cache

import numpy as np

import anygpu
from benchmarks.cases import Operator
from benchmarks.graphs import operator_graph

_LOAD = Operator("heater", "MatMul", (1024, 1024), (1024, 1024))
_CALIBRATION_SECONDS = 1.5
_MOST_SECONDS = 1.0


class _Heater:
    def __init__(self, device: str | None) -> None:
        self._model = anygpu.load(operator_graph(_LOAD), device=device or "gpu", tuned=False)
        self._feeds = {"x0": np.ones(_LOAD.shape, np.float32)}
        self._model.run(self._feeds)
        # A low clock is steady too, so first learn how fast the GPU can be.
        self._fastest = min(self._samples(_CALIBRATION_SECONDS))

    def _samples(self, seconds: float) -> Iterator[float]:
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            yield self._model.gpu_time(self._feeds, repeats=10)

    def heat(self) -> bool:
        slow = []
        for seconds in self._samples(_MOST_SECONDS):
            if seconds < 1.05 * self._fastest:
                self._fastest = min(self._fastest, seconds)
                return True
            slow.append(seconds)
        # The best time may have been luck. Without this, every later call would wait in vain too.
        self._fastest = min([1.1 * self._fastest, *slow])
        return False


_heater = cache(_Heater)


def heat(device: str | None) -> bool:
    """Returns whether the GPU ended as fast as it has ever been."""
    return _heater(device).heat()
