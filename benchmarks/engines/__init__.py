"""One module for each engine. They are imported only inside worker processes."""

import importlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from benchmarks import worker
from benchmarks.cases import Array, Case, Detector, Network, Operator

EXPORT = "anygpu-node"
# ONNX Runtime's modes need a process each: the first session's validation setting holds for the whole device.
ENGINES = {
    "anygpu": "anygpu",
    "ort-default": "onnxruntime",
    "ort-captured": "onnxruntime",
    "torch": "torch",
    "tfjs": "tfjs",
    EXPORT: "export",
    "ort-web": "onnxruntime_web",
    "anygpu-f16": "anygpu",
    "anygpu-tuned": "anygpu",
}
VARIANTS = ("anygpu-f16", "anygpu-tuned")
_UNDER_NODE = (EXPORT, "tfjs")
_ROUNDS = 80


@dataclass(frozen=True)
class Settings:
    models: Path
    quick: bool
    device: str | None
    # Whether Vulkan, Metal or Direct3D has a real GPU here. ONNX Runtime does not say which adapter it took.
    has_native_gpu: bool = False
    tune_seconds: float = 0.0
    profiles: Path | None = None
    # The command that starts it, if scripts are to run there and not under Node.
    chromium: tuple[str, ...] = ()
    warm_up_seconds: float = 0.1
    timing_seconds: float = 0.25

    def median(self, sample: Callable[[], float], fewest: int = 5) -> float:
        """Warm up, have the runner raise the GPU's clock, and then take samples for a while."""
        _repeat(sample, 0 if self.quick else self.warm_up_seconds, 1)
        worker.pause()
        return sample() if self.quick else statistics.median(_repeat(sample, self.timing_seconds, fewest))

    def median_seconds(self, work: Callable[[], object]) -> float:
        """How long `work` takes on the host's clock."""
        return self.median(lambda: _seconds(work))

    def copies(self, variant: str) -> int:
        """How many loads of a model to time. Two alike can differ by 1%, and f16 often changes less than that."""
        return 4 if variant == "anygpu-f16" and not self.quick else 1

    def in_turns(self, *works: Callable[[], object]) -> list[float]:
        """Each one's seconds. They take short turns, since the clocks drift by more than they may differ."""
        rounds: list[list[float]] = []

        def one_round() -> float:
            # Every other round goes backwards, so that a steady drift favours none.
            step, runs = (-1) ** len(rounds), range(1 if self.quick else 3)
            rounds.append([statistics.median(_seconds(work) for _ in runs) for work in works[::step]][::step])
            return 0

        self.median(one_round, fewest=_ROUNDS)
        return without_drift(rounds[-_ROUNDS:])


def without_drift(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Each column's median, once every round is scaled to the length of the median round."""
    typical = statistics.median(map(sum, rounds))
    scaled = [[seconds * typical / sum(times) for seconds in times] for times in rounds]
    return list(map(statistics.median, zip(*scaled)))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def calls_in_a_pass(seconds_for_one: float) -> int:
    """Twenty hide the cost of the pass itself. Fewer do so when they fill 10 ms."""
    return max(1, min(20, int(0.01 / max(seconds_for_one, 1e-6))))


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
    details: dict[str, Any] = field(default_factory=dict)


class Engine(Protocol):
    """A module has only the measurements that `applies` allows it."""

    def describe(self, settings: Settings) -> dict[str, str]: ...

    def measure_operator(self, case: Operator, settings: Settings) -> Measurement: ...

    def measure_network(self, case: Network, settings: Settings, mode: str) -> Measurement: ...

    def first_result(self, case: Network, settings: Settings) -> Measurement: ...

    def measure_detector(self, case: Detector, settings: Settings, mode: str) -> Measurement: ...


def _engine(name: str) -> Engine:
    module: Engine = importlib.import_module(f"{__name__}.{ENGINES[name]}_engine")
    return module


def applies(name: str, case: Case) -> bool:
    if name in VARIANTS:
        return not isinstance(case, Operator)
    if isinstance(case, Detector):
        return name in ("anygpu", *_UNDER_NODE)
    if name in _UNDER_NODE:
        return False
    if isinstance(case, Operator):
        return name != "ort-default"
    return name != "torch" or case.origin == "twin"


def times_first_result(name: str, case: Case) -> bool:
    """Whether this measurement needs a process that has compiled nothing yet."""
    return isinstance(case, Network | Detector) and name in ("anygpu", "ort-default", *_UNDER_NODE)


def times_second_process(name: str, case: Case) -> bool:
    return isinstance(case, Network) and name in ("anygpu", "ort-default")


def first_result_with_caches(name: str, case: Network, settings: Settings) -> Measurement:
    """For a new process. It uses the driver's shader cache and anygpu's plan cache, and leaves them warm."""
    os.environ.pop("ANYGPU_PLAN_CACHE_MB", None)
    return _engine(name).first_result(case, settings)


def describe(name: str, settings: Settings) -> dict[str, str]:
    return _engine(name).describe(settings)


def import_ahead(name: str, cases: Sequence[Case]) -> None:
    """Import what these measurements need. This opens no device, and leaves a first result all of its work."""
    if any(times_first_result(name, case) for case in cases):
        disable_shader_caches()
    _engine(name)
    for case in cases:
        if name == "torch" and isinstance(case, Network):
            from benchmarks import twins

            twins.import_libraries(case)


def load_ahead(names: Sequence[str], case: Case, settings: Settings) -> None:
    """Compile anygpu's variants of a model, whose first results are not timed."""
    from benchmarks.engines import anygpu_engine

    for name in names:
        for mode in (name, "anygpu") * settings.copies(name):
            anygpu_engine.load_ahead(case, settings, mode)


def export_ahead(case: Detector | Network, settings: Settings) -> None:
    from benchmarks.engines import export_engine

    export_engine.exported(case, settings.models)


def disable_shader_caches() -> None:
    """Otherwise the drivers' caches on disk would make a first result depend on what ran before."""
    os.environ.update({"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"})


def measure(name: str, case: Case, settings: Settings) -> Measurement:
    if times_first_result(name, case):
        disable_shader_caches()
    if isinstance(case, Operator):
        return _engine(name).measure_operator(case, settings)
    if isinstance(case, Detector):
        return _engine(name).measure_detector(case, settings, name)
    return _engine(name).measure_network(case, settings, name)
