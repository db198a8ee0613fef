"""Takes a profile: replays for the kernels, and ordinary runs for the wall time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import Array
from anygpu.plan import resolve
from anygpu.profiling import phases
from anygpu.profiling.ceilings import ceilings
from anygpu.profiling.dispatches import describe_dispatches, time_dispatches
from anygpu.profiling.findings import find, recompiling
from anygpu.profiling.report import FORMAT, VERSION, Report
from anygpu.runtime import Device
from anygpu.runtime.engine import DeviceArray, GpuEngine, NumpyEngine
from anygpu.support.stopwatch import Journal
from anygpu.version import __version__

_TIMING_SECONDS = 1.0
# On a busy CPU single runs differ by a tenth, so even slow ones are worth repeating.
_FEWEST_RUNS, _MOST_RUNS = 7, 2000


@dataclass(frozen=True)
class Subject:
    """A model or a jit function, with the engine and the feeds that the profiled call comes down to."""

    title: str
    device: Device
    engine: GpuEngine | NumpyEngine
    feeds: Mapping[str, Array | DeviceArray]
    journal: Journal


def profile(subject: Subject, run: Callable[[], object], runs: int | None) -> Report:
    if runs is not None and (not isinstance(runs, int | np.integer) or runs < 1):
        raise InputError(f"runs must be a whole number of at least 1, not {runs!r}.")
    engine, journal, device = subject.engine, subject.journal, subject.device
    # The caller's own runs tell more than the profile's, whose inputs never change.
    findings = recompiling(journal)
    with engine.keeping_state():
        run()
        limits = ceilings(engine) if isinstance(engine, GpuEngine) else None
        replayed = time_dispatches(engine) if isinstance(engine, GpuEngine) else None
        if device.is_hardware:
            phases.settle(run, journal)
        samples = phases.timed(run, journal, _TIMING_SECONDS, runs or _FEWEST_RUNS, runs or _MOST_RUNS)
    steady = phases.middle(samples)
    wall, typical = phases.account(steady), steady[len(steady) // 2]
    read_backs = phases.read_backs(typical, wall["phases"])
    data: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "anygpu": __version__,
        "title": subject.title,
        "device": {key: getattr(device, key) for key in ("name", "backend", "driver", "is_hardware")},
        "inputs": [{"name": k, "dtype": x.dtype.name, "shape": list(x.shape)} for k, x in subject.feeds.items()],
        "notes": [],
        **wall,
        "runs": len(samples),
        "fastest_ms": min(sample.wall_ms for sample in samples),
        "slowest_ms": max(sample.wall_ms for sample in samples),
        "load": phases.account_once(journal.load),
        "first_run": phases.account_once(journal.first),
        "syncs": sum(read["count"] for read in read_backs),
        "read_backs": read_backs,
        "gpu_ms": 0.0,
        "dispatches": 0,
        **dict.fromkeys(("gpu_timing", "ceilings")),
        **{key: [] for key in ("outputs", "kernels", "totals", "gpu_timeline", "shaders")},
        "memory": dict.fromkeys(("weight_bytes", "activation_bytes", "input_bytes", "staging_bytes"), 0),
    }
    if isinstance(engine, GpuEngine):
        data |= _sizes(engine)
    if limits and replayed:
        data |= describe_dispatches(replayed, limits, typical)
    return Report({**data, "findings": (findings or recompiling(journal)) + find(data)})


def _sizes(engine: GpuEngine) -> dict[str, Any]:
    assert engine.latest is not None
    plan, executor = engine.latest.plan, engine.latest.executor
    symbols = executor.replay.symbols
    outputs = []
    for port in plan.outputs:
        if port.name not in engine.state:
            shape = [resolve(size, symbols) for size in port.shape]
            size = math.prod(shape) * np.dtype(port.stored).itemsize
            outputs.append({"name": port.name, "dtype": port.dtype, "shape": shape, "bytes": size})
    memory = {f"{role}_bytes": plan.bytes(role, symbols) for role in ("weight", "activation", "input")}
    return {"outputs": outputs, "memory": {**memory, "staging_bytes": executor.staging_bytes}}
