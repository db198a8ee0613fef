"""What the processes of the benchmark of `from_torch` do. The models are those of the half-precision benchmark."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import anygpu
from anygpu.graph.precision import PrecisionName
from benchmarks.engines import Settings
from benchmarks.half_models import example_of, module_of, onnx_file

# PyTorch on the CPU is the reference, for so many examples of a batch.
_CHECKED = 2


class _Loaded(NamedTuple):
    model: anygpu.Model
    call: Callable[[], Any]
    feeds: dict[str, Any]
    deviation: float


@functools.cache
def _loaded(name: str, route: str, batch: int, precision: PrecisionName, settings: Settings) -> _Loaded:
    module, x = module_of(name, settings.quick)[0], example_of(name, batch, settings.quick)
    feeds = {"x": x.numpy()}
    with torch.no_grad():
        if route == "onnx":
            path = onnx_file(name, module, example_of(name, 2, settings.quick), settings)
            model = anygpu.load(path, settings.device, precision=precision)
            call = functools.partial(model, feeds["x"])
        else:
            fast: Any = anygpu.from_torch(module, (x,), device=settings.device, precision=precision)
            model, call = fast.model, torch.no_grad()(functools.partial(fast, x))
        wanted = module(x[:_CHECKED]).numpy()
    difference = np.asarray(call())[:_CHECKED] - wanted
    return _Loaded(
        model, call, feeds, float(np.max(np.linalg.norm(difference, axis=1) / np.linalg.norm(wanted, axis=1)))
    )


def prepare(name: str, route: str, cases: Sequence[tuple[int, PrecisionName]], settings: Settings) -> None:
    # Six of these processes run at once.
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 6))
    for batch, precision in cases:
        _loaded(name, route, batch, precision, settings)


def measure(name: str, route: str, batch: int, precision: PrecisionName, settings: Settings) -> dict[str, float]:
    model, call, feeds, deviation = _loaded(name, route, batch, precision, settings)
    return {
        "gpu_seconds": settings.median(lambda: model.gpu_time(feeds, repeats=3)),
        "seconds": settings.median_seconds(call),
        "dispatches": model.statistics(feeds).dispatches,
        "deviation": deviation,
    }
