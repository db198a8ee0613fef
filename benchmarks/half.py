"""Time half precision beside PyTorch in float16 in a CUDA graph, and check both against PyTorch in float32."""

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

BATCHES = {
    "ResNet-50": (1, 32),
    "ViT-base": (1, 32),
    "BERT-base, 256 tokens": (1, 32),
    "Whisper-small's encoder": (1,),
    "4096³ matmul": (1,),
}
_ENGINES = ("anygpu-f16", "anygpu", "torch")
_MOST_ERROR = 1e-2


def _job(name: str, *arguments: object) -> Any:
    """Only the workers import PyTorch."""
    from benchmarks import half_models

    return getattr(half_models, name)(*arguments)


def _cell(worker: Worker, clock: Clock, *arguments: object) -> Cell:
    try:
        figures, doubts = clock.finish(worker.begin(_job, "measure", *arguments))
    except WorkerError as error:
        return Cell(failure=str(error))
    is_right = figures["deviation"] <= _MOST_ERROR
    return Cell(figures, doubts) if is_right else Cell(failure=f"its result is off by {figures['deviation']:.1e}")


def _measure(names: list[str], settings: Settings, timeout: float, results: Results) -> None:
    """Each model has a process. They export and compile side by side, and then take turns."""
    workers = {name: Worker(timeout) for name in names}
    with ExitStack() as stack:
        stack.callback(stop_all, *workers.values())
        clock = stack.enter_context(closing(Clock(settings, timeout)))
        with ThreadPoolExecutor(len(names) + 1) as threads:
            threads.submit(clock.raise_to_full)
            list(threads.map(lambda name: workers[name].call(_job, "prepare", name, BATCHES[name], settings), names))
        for engine in ("anygpu", "torch"):
            results.environment |= workers[names[0]].call(engines.describe, engine, settings)
        for name, worker in workers.items():
            for batch in BATCHES[name]:
                cells = {engine: _cell(worker, clock, name, batch, engine, settings) for engine in _ENGINES}
                results.rows.append(Row(name, "operator" if "matmul" in name else "network", str(batch), cells))
                command.say(f"{name} at {batch}: {[cell.failure or cell.figures for cell in cells.values()]}")


def _sections(results: Results) -> Mapping[str, str]:
    def speed(row: Row) -> float | None:
        return row.ratio("torch", "anygpu-f16", name="gpu_seconds")

    columns: dict[str, tables.Column] = {
        "Model": lambda row: row.name,
        "Batch": lambda row: row.description,
        "f16 GPU ms": tables.figure("anygpu-f16", 1e3, ".2f", "gpu_seconds"),
        "PyTorch GPU ms": tables.figure("torch", 1e3, ".2f", "gpu_seconds"),
        "Speed against PyTorch": tables.shown(speed),
        "float32 GPU ms": tables.figure("anygpu", 1e3, ".2f", "gpu_seconds"),
        "f16 run ms": tables.figure("anygpu-f16", 1e3, ".2f"),
        "PyTorch run ms": tables.figure("torch", 1e3, ".2f"),
        "f16 error": tables.figure("anygpu-f16", 1, ".1e", "deviation"),
        "PyTorch's error": tables.figure("torch", 1, ".1e", "deviation"),
    }
    mean = tables.means([row for row in results.rows if row.kind == "network"], {"speed against PyTorch": speed})
    parts = tables.table_of(results.rows, columns, 1), mean, tables.notes(results.rows)
    return {"half": tables.section(results, tables.TORCH_FACTS, *parts)}


if __name__ == "__main__":
    sys.exit(named_models.main("half", __doc__, BATCHES, _measure, _sections))
