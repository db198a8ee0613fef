"""TensorFlow.js's WebGPU backend, on Dawn under Node or in Chromium."""

import time

from benchmarks.cases import Detector
from benchmarks.engines import Measurement, Settings, dawn

# How many dispatches it gathers before it submits them: its default, and a whole run.
_BATCH_SIZES = (15, 1000)


def describe(settings: Settings) -> dict[str, str]:
    with dawn.start("tfjs.mjs", settings, "webgpu") as script:
        return {**script.ask("versions"), "TensorFlow.js device": dawn.adapter_name(script.ask("open"), settings)}


def measure_detector(case: Detector, settings: Settings, mode: str) -> Measurement:
    x = case.input()
    with dawn.start("tfjs.mjs", settings, "webgpu") as script:
        # The answer comes once the libraries are imported.
        script.ask("versions")
        start = time.perf_counter()
        dawn.adapter_name(script.ask("open"), settings)
        script.load(case.path(settings.models), x, case.outputs)
        script.ask("time")
        figures = {"first_seconds": time.perf_counter() - start}
        dawn.warm_up(script, settings)
        times, outputs = [], []
        for size in _BATCH_SIZES:
            script.ask("set", flag="WEBGPU_DEFERRED_SUBMIT_BATCH_SIZE", value=size)
            times.append(dawn.steady_figures(script, settings))
            figures[f"batch_{size}_seconds"] = times[-1]["seconds"]
            outputs.append(script.outputs())
        return Measurement(figures | {name: min(own[name] for own in times) for name in times[0]}, outputs)
