"""onnxruntime-web on WebGPU in Chromium, by default and with graph capture. The faster counts."""

import time

from benchmarks.cases import Network
from benchmarks.engines import Measurement, Settings, dawn

# Its capture sometimes fails, and works when tried again.
_ATTEMPTS = 3


def describe(settings: Settings) -> dict[str, str]:
    with dawn.start("ort.mjs", settings) as script:
        return dict(script.ask("versions"))


def measure_network(case: Network, settings: Settings, mode: str) -> Measurement:
    result = _measure(case, settings, "default", [])
    for _ in range(_ATTEMPTS):
        try:
            captured = _measure(case, settings, "captured", [output.shape for output in result.outputs[0]])
            break
        except RuntimeError as error:
            note = f"it captures no graph: {error}"
    else:
        result.notes.append(note)
        return result
    result.details = {"default": dict(result.figures), "captured": captured.figures}
    result.figures |= {name: min(result.figures[name], captured.figures[name]) for name in ("seconds", "loop_seconds")}
    result.outputs += captured.outputs
    return result


def _measure(case: Network, settings: Settings, mode: str, shapes: list[tuple[int, ...]]) -> Measurement:
    with dawn.start("ort.mjs", settings, mode) as script:
        start = time.perf_counter()
        script.load(case.path(settings.models), case.input(), shapes)
        script.ask("time")
        figures = {"first_seconds": time.perf_counter() - start}
        dawn.warm_up(script, settings)
        return Measurement(figures | dawn.steady_figures(script, settings), [script.outputs()])
