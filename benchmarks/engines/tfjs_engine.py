"""TensorFlow.js's WebGPU backend, on Dawn under Node."""

import time

from benchmarks.cases import Detector
from benchmarks.engines import Measurement, Settings, dawn
from benchmarks.node import start_node

# How many dispatches it gathers before it submits them: its default, and a whole run.
_BATCH_SIZES = (15, 1000)


def describe(settings: Settings) -> dict[str, str]:
    with start_node("tfjs.mjs", "webgpu") as node:
        return {**node.ask("versions"), "TensorFlow.js device": dawn.adapter_name(node.ask("open"), settings)}


def measure_detector(case: Detector, settings: Settings, mode: str) -> Measurement:
    x = case.input()
    with start_node("tfjs.mjs", "webgpu") as node:
        # The answer comes once the libraries are imported.
        node.ask("versions")
        start = time.perf_counter()
        dawn.adapter_name(node.ask("open"), settings)
        node.load(case.path(settings.models), x, case.outputs)
        node.ask("time")
        figures = {"first_seconds": time.perf_counter() - start}
        dawn.warm_up(node, settings)
        times, outputs = [], []
        for size in _BATCH_SIZES:
            node.ask("set", flag="WEBGPU_DEFERRED_SUBMIT_BATCH_SIZE", value=size)
            times.append(dawn.steady_figures(node, settings))
            figures[f"batch_{size}_seconds"] = times[-1]["seconds"]
            outputs.append(node.outputs())
        return Measurement(figures | {name: min(own[name] for own in times) for name in times[0]}, outputs)
