"""What the sweep's worker processes do. Outputs are checked where they arise, since pipes are slow for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks import checking, engines, worker
from benchmarks.cases import Array, Operator
from benchmarks.engines import Settings

_SAMPLED_VALUES = 4096


@dataclass(frozen=True)
class Compiled:
    kernels: list[str]
    deviation: float
    # Enough of the reference to show that PyTorch computes the same thing.
    sample: Array


def _sampled(output: Array) -> Array:
    picks = np.random.default_rng(0).integers(output.size, size=_SAMPLED_VALUES)
    return np.append(output[np.unravel_index(picks, output.shape)], np.abs(output).max())


def compile_and_check(case: Operator, settings: Settings, modes: Sequence[str]) -> dict[str, Compiled]:
    expected = checking.reference_outputs(case, settings.models)
    return {mode: _compiled(case, settings, mode, expected) for mode in modes}


def _compiled(case: Operator, settings: Settings, mode: str, expected: list[Array]) -> Compiled:
    from anygpu.runtime.engine import GpuEngine
    from benchmarks.engines import anygpu_engine

    model, outputs = anygpu_engine.load_ahead(case, settings, mode)
    # A profile names the kernels too, but takes seconds.
    engine = model._open()[1]
    dispatches = engine.latest.plan.dispatches() if isinstance(engine, GpuEngine) and engine.latest else []
    deviation = checking.deviation(case, outputs, expected)
    return Compiled([dispatch.kernel for dispatch in dispatches], deviation, _sampled(expected[0]))


def time_anygpu(case: Operator, settings: Settings, mode: str) -> float:
    from benchmarks.engines import anygpu_engine

    feeds = case.feeds()
    with anygpu_engine.load(case, settings, mode) as model:
        worker.pause()
        once = model.gpu_time(feeds, repeats=1)
        repeats = engines.calls_in_a_pass(once)
        return model.gpu_time(feeds, repeats=repeats) if repeats > 1 and not settings.quick else once


def time_torch(case: Operator, settings: Settings, sample: Array) -> tuple[float, float]:
    """Gives the seconds, and the deviation from the sample of the reference."""
    measurement = engines.measure("torch", case, settings)
    deviation = max(checking.deviation(case, [_sampled(outputs[0])], [sample]) for outputs in measurement.outputs)
    return measurement.figures["seconds"], deviation
