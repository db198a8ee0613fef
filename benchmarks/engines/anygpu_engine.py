"""anygpu: in float32 with its default kernels, in half precision, and tuned."""

# anygpu imports its compiler at the first use of a name, and a first result's time must include that.
from __future__ import annotations

import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import anygpu
from benchmarks import worker
from benchmarks.cases import PROBE, Array, Case, Detector, Network, Operator
from benchmarks.engines import Measurement, Settings
from benchmarks.graphs import operator_graph

_loaded_ahead: defaultdict[tuple[Case, str], list[anygpu.Model]] = defaultdict(list)


def load(case: Case, settings: Settings, mode: str = "anygpu") -> anygpu.Model:
    """A model that was loaded ahead, or a new one. The caller closes it."""
    ready = _loaded_ahead[case, mode]
    return ready.pop() if ready else _new(case, settings, mode)


def _new(case: Case, settings: Settings, mode: str) -> anygpu.Model:
    return anygpu.load(
        operator_graph(case) if isinstance(case, Operator) else str(case.path(settings.models)),
        device=settings.device or ("webgpu" if settings.quick else "gpu"),
        outputs=case.outputs if isinstance(case, Detector) else None,
        precision="f16" if mode == "anygpu-f16" else "f32",
        tuned=mode == "anygpu-tuned",
    )


def load_ahead(case: Case, settings: Settings, mode: str = "anygpu") -> tuple[anygpu.Model, list[Array]]:
    """Compile a model and keep it for `load`. Gives it with its outputs."""
    model = _new(case, settings, mode)
    outputs = model.run(case.feeds() if isinstance(case, Operator) else {model.inputs[0].name: case.input()})
    _loaded_ahead[case, mode].append(model)
    return model, list(outputs.values())


def has_native_gpu() -> bool:
    return any(device.is_hardware and device.backend != "OpenGL" for device in anygpu.devices())


def describe(settings: Settings) -> dict[str, str]:
    with load(PROBE, settings) as model:
        device = model.device
    facts = {"card": device.name, "backend": device.backend, "driver": device.driver, "anygpu": anygpu.__version__}
    package = "wgpudawn" if device.library == "dawn" else "wgpu"
    return facts | {package: version(package)}


def measure_operator(case: Operator, settings: Settings) -> Measurement:
    feeds = case.feeds()
    with load(case, settings) as model:
        model.run(feeds)
        seconds = settings.median(lambda: model.gpu_time(feeds, repeats=1 if settings.quick else 20))
        figures = {"seconds": seconds, "dispatches": model.statistics(feeds).dispatches}
        return Measurement(figures, [list(model.run(feeds).values())])


def measure_network(case: Network | Detector, settings: Settings, mode: str) -> Measurement:
    x = case.input()
    start = time.perf_counter()
    with load(case, settings, mode) as model:
        feeds = {model.inputs[0].name: x}
        model.run(feeds)
        figures = {"first_seconds": time.perf_counter() - start} if mode == "anygpu" else {}
        if mode == "anygpu-tuned":
            worker.pause()
            start = time.perf_counter()
            model.tune(feeds, seconds=settings.tune_seconds, progress=False)
            figures["tune_seconds"] = time.perf_counter() - start
        if mode == "anygpu":
            figures["seconds"] = settings.median_seconds(lambda: model.run(feeds))
        else:
            figures["seconds"], figures["plain_seconds"] = _beside_plain(model, feeds, case, settings, mode)
        statistics = model.statistics(feeds)
        for name in ("dispatches", "shaders", "weight_bytes", "activation_bytes"):
            figures[name] = getattr(statistics, name)
        measurement = Measurement(figures, [list(model.run(feeds).values())])
        try:
            figures["gpu_seconds"] = model.gpu_time(feeds, repeats=1 if settings.quick else 10)
        except anygpu.DeviceError as error:
            measurement.notes.append(f"no GPU time: {error}")
        if settings.profiles and mode == "anygpu":
            try:
                measurement.details = _profile(model, feeds, settings.profiles / f"{case.name}.json")
            except Exception as error:
                # The figures stand without it.
                measurement.notes.append(f"no profile: {error!r}")
        return measurement


measure_detector = measure_network


def first_result(case: Network, settings: Settings) -> Measurement:
    x = case.input()
    start = time.perf_counter()
    with load(case, settings) as model:
        outputs = model.run(feeds := {model.inputs[0].name: x})
        figures = {"second_process_seconds": time.perf_counter() - start}
        return Measurement(figures | {"second_process_plans": model.statistics(feeds).plans}, [list(outputs.values())])


def _beside_plain(
    model: anygpu.Model, feeds: dict[str, Array], case: Case, settings: Settings, mode: str
) -> tuple[float, float]:
    """Seconds for a variant, and for the untuned float32 model."""
    modes = [mode, "anygpu"] * settings.copies(mode)
    with ExitStack() as opened:
        models = [model, *(opened.enter_context(load(case, settings, name)) for name in modes[1:])]
        seconds = settings.in_turns(*(partial(each.run, feeds) for each in models))
    return fmean(seconds[0::2]), fmean(seconds[1::2])


def _profile(model: anygpu.Model, feeds: dict[str, Array], path: Path) -> dict[str, Any]:
    """Save the whole profile, and give the parts that the results keep."""
    report = model.profile(feeds, runs=20)
    path.parent.mkdir(parents=True, exist_ok=True)
    report.save(path)
    profile = report.to_dict()
    return {part: profile[part] for part in ("load", "first_run", "phases", "kernels")}
