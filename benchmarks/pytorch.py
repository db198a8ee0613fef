"""Time modules through `from_torch` beside the same modules exported to ONNX, and check both against PyTorch."""

import itertools
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from benchmarks import command, engines, named_models, tables
from benchmarks.clock import Clock
from benchmarks.engines import Settings
from benchmarks.results import Cell, Results, Row
from benchmarks.worker import Worker, WorkerError, stop_all

MODELS = ("ResNet-50", "ViT-base", "BERT-base, 256 tokens")
# A batch and a precision.
CASES = ((1, "f32"), (32, "f16"))
_ROUTES = ("from_torch", "onnx")
_MOST_ERROR = {"f32": 1e-4, "f16": 1e-2}


def _job(name: str, *arguments: object) -> Any:
    """Only the workers import PyTorch."""
    from benchmarks import pytorch_models

    return getattr(pytorch_models, name)(*arguments)


def _cell(worker: Worker, clock: Clock, precision: str, *arguments: object) -> Cell:
    try:
        figures, doubts = clock.finish(worker.begin(_job, "measure", *arguments))
    except WorkerError as error:
        return Cell(failure=str(error))
    is_right = figures["deviation"] <= _MOST_ERROR[precision]
    return Cell(figures, doubts) if is_right else Cell(failure=f"its result is off by {figures['deviation']:.1e}")


def _measure(names: list[str], settings: Settings, timeout: float, results: Results) -> None:
    """Each model has a process for each route. They export and compile side by side, and then take turns."""
    workers = {key: Worker(timeout) for key in itertools.product(names, _ROUTES)}
    with ExitStack() as stack:
        stack.callback(stop_all, *workers.values())
        clock = stack.enter_context(closing(Clock(settings, timeout)))
        with ThreadPoolExecutor(len(workers) + 1) as threads:
            threads.submit(clock.raise_to_full)
            list(threads.map(lambda key: workers[key].call(_job, "prepare", *key, CASES, settings), workers))
        for engine in ("anygpu", "torch"):
            results.environment |= workers[names[0], "onnx"].call(engines.describe, engine, settings)
        for name, (batch, precision) in itertools.product(names, CASES):
            cells = {
                route: _cell(workers[name, route], clock, precision, name, route, batch, precision, settings)
                for route in _ROUTES
            }
            results.rows.append(Row(name, "network", f"{batch}, {precision}", cells))
            command.say(f"{name} at {batch}, {precision}: {[cell.failure or cell.figures for cell in cells.values()]}")


def _sections(results: Results) -> Mapping[str, str]:
    columns: dict[str, tables.Column] = {
        "Model": lambda row: row.name,
        "Batch and precision": lambda row: row.description,
        "`from_torch` GPU ms": tables.figure("from_torch", 1e3, ".2f", "gpu_seconds"),
        "ONNX GPU ms": tables.figure("onnx", 1e3, ".2f", "gpu_seconds"),
        "Time against ONNX": tables.shown(lambda row: row.ratio(*_ROUTES, name="gpu_seconds")),
        "`from_torch` call ms": tables.figure("from_torch", 1e3, ".2f"),
        "ONNX run ms": tables.figure("onnx", 1e3, ".2f"),
        "`from_torch` dispatches": tables.figure("from_torch", 1, ".0f", "dispatches"),
        "ONNX dispatches": tables.figure("onnx", 1, ".0f", "dispatches"),
    }
    parts = tables.table_of(results.rows, columns, 2), tables.notes(results.rows)
    return {"pytorch": tables.section(results, tables.TORCH_FACTS, *parts)}


if __name__ == "__main__":
    sys.exit(named_models.main("pytorch", __doc__, MODELS, _measure, _sections))
