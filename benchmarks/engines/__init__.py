"""One module for each engine. They are imported only inside worker processes."""

import importlib
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from benchmarks import worker
from benchmarks.cases import Array, Case, Detector, Network, Operator

# ONNX Runtime's modes need a process each: the first session's validation setting holds for the whole device.
ENGINES = {
    "anygpu": "anygpu",
    "ort-default": "onnxruntime",
    "ort-captured": "onnxruntime",
    "torch": "torch",
    "tfjs": "tfjs",
}


@dataclass(frozen=True)
class Settings:
    models: Path
    quick: bool
    device: str | None
    # Whether Vulkan, Metal or Direct3D has a real GPU here. ONNX Runtime does not say which adapter it took.
    has_native_gpu: bool = False

    def median(self, sample: Callable[[], float], fewest: int = 5) -> float:
        """Warm up, have the runner raise the GPU's clock, and then take samples for a while."""
        warm_up_seconds, timing_seconds, fewest = (0.0, 0.0, 1) if self.quick else (0.1, 0.25, fewest)
        _repeat(sample, warm_up_seconds, 1)
        worker.pause()
        return statistics.median(_repeat(sample, timing_seconds, fewest))

    def median_seconds(self, work: Callable[[], object]) -> float:
        """How long `work` takes on the host's clock."""

        def sample() -> float:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        return self.median(sample)


def _repeat(sample: Callable[[], float], seconds: float, fewest: int) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples) < fewest:
        samples.append(sample())
    return samples


@dataclass
class Measurement:
    """Figures by name, and the outputs of each mode that was timed. "seconds" is the main figure."""

    figures: dict[str, float]
    outputs: list[list[Array]]
    notes: list[str] = field(default_factory=list)


class Engine(Protocol):
    """A module has only the measurements that `applies` allows it."""

    def describe(self, settings: Settings) -> dict[str, str]: ...

    def measure_operator(self, case: Operator, settings: Settings) -> Measurement: ...

    def measure_network(self, case: Network, settings: Settings, mode: str) -> Measurement: ...

    def measure_detector(self, case: Detector, settings: Settings) -> Measurement: ...


def _engine(name: str) -> Engine:
    module: Engine = importlib.import_module(f"{__name__}.{ENGINES[name]}_engine")
    return module


def applies(name: str, case: Case) -> bool:
    if isinstance(case, Detector):
        return name in ("anygpu", "tfjs")
    if name == "tfjs":
        return False
    if isinstance(case, Operator):
        return name != "ort-default"
    return name != "torch" or case.origin == "twin"


def times_first_result(name: str, case: Case) -> bool:
    """Whether this measurement needs a process that has compiled nothing yet."""
    return isinstance(case, Network | Detector) and name in ("anygpu", "ort-default", "tfjs")


def describe(name: str, settings: Settings) -> dict[str, str]:
    return _engine(name).describe(settings)


def measure(name: str, case: Case, settings: Settings) -> Measurement:
    if times_first_result(name, case):
        # Otherwise the drivers' caches on disk would make the time depend on what ran before.
        os.environ.update({"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"})
    if isinstance(case, Operator):
        return _engine(name).measure_operator(case, settings)
    if isinstance(case, Detector):
        return _engine(name).measure_detector(case, settings)
    return _engine(name).measure_network(case, settings, name)
