"""`anygpu bench`."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from anygpu import sources
from anygpu.api.model import Model
from anygpu.frontends import find_model
from anygpu.graph.dtypes import Array
from anygpu.support.display import bytes_text, time_text
from anygpu.tools.cli import console, options, pictures
from anygpu.tools.cli.inputs import read_feeds
from anygpu.tools.cli.synthetic import synthesise_missing

# An idle GPU needs a moment of work to raise its clock.
_WARM_UP_SECONDS = 0.2
_TIMING_SECONDS = 2.0
_FEWEST_RUNS, _MOST_RUNS = 3, 1000
_STATISTICS = ("dispatches", "shaders", "weight_bytes", "activation_bytes")


def bench(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    shapes: options.ShapesOption = None,
    runs: options.RunsOption = None,
    sizes: options.SizesOption = None,
    outputs: options.OutputsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    as_json: options.JsonOption = False,
    *,
    picture_options: pictures.PictureOptions,
) -> None:
    """Time a model, on the inputs given or on synthetic ones."""
    # A download is no part of the time to load.
    sources.resolve(source := find_model(source))
    start = time.perf_counter()
    with options.load_model(source, device, outputs, precision, sizes) as model:
        load_seconds = time.perf_counter() - start
        feeds = read_feeds(inputs or [], model.inputs, picture_options)
        synthesise_missing(feeds, model.inputs, shapes or [], options.size_ranges(sizes))
        figures = {"load_ms": load_seconds * 1e3, **_measure(model, feeds.arrays, runs)}
    if as_json:
        console.print_json({"device": console.device_record(model.device), "inputs": feeds.records(), **figures})
        return
    console.say(f"Device: {console.device_text(model.device)}")
    feeds.print_notes()
    console.say()
    _print(figures)


def _milliseconds(model: Model, feeds: Mapping[str, Array], seconds: float, fewest: int) -> list[float]:
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < fewest or (time.perf_counter() < deadline and len(durations) < _MOST_RUNS):
        start = time.perf_counter()
        model.run(feeds)
        durations.append((time.perf_counter() - start) * 1e3)
    return durations


def _measure(model: Model, feeds: Mapping[str, Array], runs: int | None) -> dict[str, Any]:
    (first,) = _milliseconds(model, feeds, 0, 1)
    _milliseconds(model, feeds, _WARM_UP_SECONDS, 1)
    steady = _milliseconds(model, feeds, 0 if runs else _TIMING_SECONDS, runs or _FEWEST_RUNS)
    figures = {
        "first_run_ms": first,
        "runs": len(steady),
        "median_ms": float(np.median(steady)),
        "fastest_ms": min(steady),
        "p90_ms": float(np.percentile(steady, 90)),
        **dict.fromkeys(("gpu_ms", *_STATISTICS)),
    }
    if model.device.backend == "NumPy":
        return figures
    statistics = model.statistics(feeds)
    figures |= {name: getattr(statistics, name) for name in _STATISTICS}
    if "timestamp-query" in model.device.features:
        figures["gpu_ms"] = model.gpu_time(feeds, repeats=min(len(steady), 20)) * 1e3
    return figures


def _print(figures: Mapping[str, Any]) -> None:
    def duration(name: str) -> str:
        return time_text(figures[name])

    spread = f"median of {figures['runs']}; fastest {duration('fastest_ms')}, 9 in 10 within {duration('p90_ms')}"
    has_plan = figures["dispatches"] is not None
    rows = [
        ["Load", duration("load_ms"), "reading the file, and compiling if every size is fixed"],
        ["First run", duration("first_run_ms"), "with any compiling that is left" if has_plan else ""],
        ["Steady run", duration("median_ms"), spread],
    ]
    if figures["gpu_ms"] is not None:
        rows.append(["GPU time", duration("gpu_ms"), "without upload and download"])
    if has_plan:
        rows += [
            ["Dispatches", str(figures["dispatches"]), f"distinct shaders: {figures['shaders']}"],
            ["Weights", bytes_text(figures["weight_bytes"]), ""],
            ["Activations", bytes_text(figures["activation_bytes"]), ""],
        ]
    console.print_table(["Measure", "Result", ""], rows, ["Result"])
