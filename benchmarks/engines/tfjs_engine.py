"""TensorFlow.js's WebGPU backend, on Dawn under Node."""

import re
import time

from benchmarks import tfjs
from benchmarks.cases import Detector
from benchmarks.engines import Measurement, Settings

_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader|software|basic.render", re.IGNORECASE)
# How many dispatches it gathers before it submits them: its default, and a whole run.
_BATCH_SIZES = (15, 1000)
# V8 optimises a function only after many calls.
_RUNS_TO_OPTIMISE = 40


def _open(node: tfjs.TensorFlowJs, settings: Settings) -> str:
    """Open the device, and name it."""
    adapter = node.ask("open")
    name = str(adapter["device"] or adapter["description"])
    if (adapter.get("isFallbackAdapter") or _SOFTWARE.search(str(list(adapter.values())))) and not settings.quick:
        raise RuntimeError(f"TensorFlow.js took a software adapter, {name}")
    return name


def describe(settings: Settings) -> dict[str, str]:
    with tfjs.start("webgpu") as node:
        return {**node.ask("versions"), "TensorFlow.js device": _open(node, settings)}


def measure_detector(case: Detector, settings: Settings, mode: str) -> Measurement:
    x = case.input()
    with tfjs.start("webgpu") as node:
        # The answer comes once the libraries are imported.
        node.ask("versions")
        start = time.perf_counter()
        _open(node, settings)
        node.load(case, settings.models, x)
        node.ask("time")
        figures = {"first_seconds": time.perf_counter() - start}
        for _ in range(0 if settings.quick else _RUNS_TO_OPTIMISE):
            node.ask("time")
        times, outputs = [], []
        for size in _BATCH_SIZES:
            node.ask("set", flag="WEBGPU_DEFERRED_SUBMIT_BATCH_SIZE", value=size)
            times.append(settings.median(lambda: node.ask("time"), fewest=25))
            figures[f"batch_{size}_seconds"] = times[-1]
            outputs.append(node.outputs())
        return Measurement({**figures, "seconds": min(times)}, outputs)
