"""The GPU time of each kernel.

Timestamps exist only at the ends of a pass, so each dispatch is timed in a pass of its own. That costs as much as a
small kernel. The cost is found by timing the same dispatches in one pass, and is taken off each of them.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from anygpu.graph.dtypes import Array
from anygpu.plan import Dispatch, resolve
from anygpu.profiling.ceilings import Ceilings
from anygpu.profiling.phases import Sample
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.variant import Variant
from anygpu.runtime.executor import Replay
from anygpu.runtime.timing import TIMESTAMPS, clock, sample_whole, time_groups
from anygpu.support import stopwatch
from anygpu.support.display import time_text

_SECONDS = 0.4
# After a second of idling, a GPU runs at a fraction of its speed until it has been kept busy for a while.
_HEATING_SECONDS = 0.5
_MOST_OVERHEAD = 0.95


@dataclass(frozen=True)
class Replayed:
    """A run's dispatches, by their `places` in the replay, with their milliseconds apart and together."""

    variant: Variant
    replay: Replay
    places: list[int]
    separate: Array
    one_pass: float
    clock: str


def time_dispatches(engine: GpuEngine) -> Replayed | None:
    """Replays the engine's latest run."""
    assert engine.latest is not None
    replay, gpu = engine.latest.executor.replay, engine.gpu
    places = [place for place, executed in enumerate(replay.steps) if isinstance(executed.step, Dispatch)]
    if not places:
        return None
    if gpu.description.is_hardware:
        sample_whole(gpu, replay.commands, _HEATING_SECONDS)
    apart: list[list[float]] = []
    together: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    # In turns, so that a change of the GPU's clock meets both alike.
    while not apart or time.perf_counter() < deadline:
        together += sample_whole(gpu, replay.commands, _SECONDS / 10)
        apart.append(time_groups(gpu, [[command] for command in replay.commands]))
    separate, one_pass = 1e3 * np.median(apart, 0)[places], 1e3 * float(np.median(together))
    return Replayed(engine.latest, replay, places, separate, one_pass, clock(gpu))


def describe_dispatches(replayed: Replayed, ceilings: Ceilings, typical: Sample) -> dict[str, Any]:
    replay, places, separate, one_pass = replayed.replay, replayed.places, replayed.separate, replayed.one_pass
    times = without_overhead(separate, one_pass)

    numbers: dict[int, int] = {}
    calls: list[tuple[Dispatch, list[float]]] = []
    submissions = [start + length for phase, start, length in typical.spans if phase == stopwatch.SUBMITTING]
    timeline, now = [], 0.0
    for place, ms in zip(places, times.tolist()):
        step, _, reads = replay.steps[place]
        assert isinstance(step, Dispatch)
        if numbers.setdefault(id(step), len(calls)) == len(calls):
            calls.append((step, []))
        calls[numbers[id(step)]][1].append(ms)
        now = max(now, submissions[min(reads, len(submissions) - 1)])
        timeline.append({"kernel": numbers[id(step)], "start_ms": now, "ms": ms})
        now += ms
    gpu_ms = float(times.sum())
    # A large kernel of the model's may well do better than the product that the ceiling was measured with.
    large = [(step, own) for step, own in calls if min(own) > 10 * ceilings.dispatch_ms]
    rates = [1e3 * resolve(step.work.flops, replay.symbols) * len(own) / sum(own) for step, own in large]
    ceilings = replace(ceilings, flops_per_s=max([ceilings.flops_per_s, *rates]))
    kernels = [_kernel(step, own, gpu_ms, replay.symbols, ceilings) for step, own in calls]
    return {
        "gpu_ms": gpu_ms,
        "dispatches": len(places),
        "gpu_timing": _method(replayed.clock, float(separate.sum()), one_pass, len(places)),
        "ceilings": asdict(ceilings),
        "kernels": kernels,
        "totals": _totals(kernels),
        "gpu_timeline": timeline,
        "shaders": list(replayed.variant.plan.shaders),
    }


def without_overhead(separate: Array, total: float) -> Array:
    """Take the same amount off each time, or add it, so that they come to `total`.

    A pass cannot cost more than the shortest one took. A larger difference is a change of speed, and is scaled away.
    """
    separate = np.maximum(separate, 1e-6)
    shortest = separate.min()
    times: Array = separate - np.clip((separate.sum() - total) / separate.size, -shortest, _MOST_OVERHEAD * shortest)
    times *= total / times.sum()
    return times


def _method(method: str, separate: float, one_pass: float, count: int) -> dict[str, Any]:
    how = (
        "Each dispatch was timed with timestamp queries, in a pass of its own."
        if method == TIMESTAMPS
        else "This device has no timestamp queries that work, so each dispatch was submitted alone and timed on the "
        "host's clock."
    )
    summary = (
        f"{how} That took {time_text(separate)}, against {time_text(one_pass)} for all in one pass "
        f"({separate / max(one_pass, 1e-9) - 1:+.0%}), so the kernels' times are corrected by "
        f"{time_text((one_pass - separate) / count)} a dispatch on average. "
        "The wall time and its phases come from other runs, which were not disturbed."
    )
    return {"method": method, "one_pass_ms": one_pass, "separate_ms": separate, "summary": summary}


def _kernel(
    step: Dispatch, times: Sequence[float], gpu_ms: float, symbols: Mapping[str, int], ceilings: Ceilings
) -> dict[str, Any]:
    work, ms = step.work, sum(times)
    algorithm, _, variant = step.kernel.partition(": ")
    if work.part[1] > 1:
        variant = f"{variant}, part {work.part[0]} of {work.part[1]}".removeprefix(", ")
    flops, moved = (resolve(size, symbols) * len(times) for size in (work.flops, work.bytes))
    seconds = max(ms, 1e-6) / 1e3
    return {
        "name": f"{work.operator} | {algorithm}",
        "operator": work.operator,
        "algorithm": algorithm,
        "variant": variant,
        "part": work.part[0],
        "nodes": step.main_source_first,
        "gpu_ms": ms,
        "percent": 100 * ms / max(gpu_ms, 1e-9),
        "calls": len(times),
        "inputs": [[resolve(size, symbols) for size in shape] for shape in work.inputs],
        "outputs": [[resolve(size, symbols) for size in shape] for shape in work.outputs],
        "flops": flops,
        "bytes": moved,
        "flops_per_s": flops / seconds,
        "bytes_per_s": moved / seconds,
        "ceiling_share": max(flops / ceilings.flops_per_s, moved / ceilings.bytes_per_s) / seconds,
        "unfused": work.unfused or None,
        "shader": step.shader,
    }


def _totals(kernels: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel["name"]].append(kernel)
    summed = {"dispatches": "calls", "gpu_ms": "gpu_ms", "percent": "percent"}
    totals = [
        {"name": name, **{total: sum(kernel[key] for kernel in group) for total, key in summed.items()}}
        for name, group in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["gpu_ms"])
