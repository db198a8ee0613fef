"""anygpu's exports for the browser, on Dawn under Node or in Chromium."""

import functools
import time
from pathlib import Path

import anygpu
from benchmarks.cases import Detector, Network
from benchmarks.engines import Measurement, Settings, anygpu_engine, dawn


@functools.cache
def exported(case: Detector | Network, models: Path) -> Path:
    """The export's module. Each run makes it anew, so that an older compiler's is never timed."""
    folder = models / f"{case.path(models).stem}-export"
    # NumPy leaves the GPU alone, and an export is the same from every device.
    with anygpu.load(case.path(models), device="numpy", outputs=_outputs(case) or None) as model:
        model.export(folder, {model.inputs[0].name: case.input()}, backends=["webgpu"], dynamic=False)
    return module_in(folder)


def module_in(folder: Path) -> Path:
    # Node 20 would take the .js files for CommonJS.
    (folder / "package.json").write_text('{"type": "module"}\n', encoding="utf-8")
    return folder / "model.js"


def _outputs(case: Detector | Network) -> tuple[str, ...]:
    """Empty for all."""
    return case.outputs if isinstance(case, Detector) else ()


def describe(settings: Settings) -> dict[str, str]:
    with dawn.start("export.mjs", settings) as script:
        facts = {**script.ask("versions"), "export device": dawn.adapter_name(script.ask("adapter"), settings)}
    # Dawn does not give the card's full name or the driver's version.
    return anygpu_engine.describe(settings) | facts


def measure_network(case: Detector | Network, settings: Settings, mode: str) -> Measurement:
    x, module = case.input(), exported(case, settings.models)
    with dawn.start("export.mjs", settings) as script:
        script.ask("import", file=script.address(module))
        start = time.perf_counter()
        # This opens the device too.
        script.load(module, x, _outputs(case))
        script.ask("time")
        figures = {"first_seconds": time.perf_counter() - start}
        dawn.adapter_name(script.ask("adapter"), settings)
        dawn.warm_up(script, settings)
        figures |= dawn.steady_figures(script, settings)
        return Measurement(figures, [script.outputs()], details=script.ask("profile") if settings.profiles else {})


measure_detector = measure_network
