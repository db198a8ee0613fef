"""What a server relies on: the throughput of `map` and of threads, right results under load, and steady memory."""

import argparse
import gc
import itertools
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import anygpu
from benchmarks import checking, command, model_files, page
from benchmarks.cases import CASES, Array, Detector, Network

_MODELS = {case.name: case for case in CASES if isinstance(case, Network | Detector)}
_DETECTORS = [case for case in CASES if isinstance(case, Detector)]
_ROUNDS, _THREADS = 3, 8


class _Served:
    """A model with a few inputs, and what a plain run gives for each. The first is checked against the reference."""

    def __init__(self, case: Network | Detector, options: argparse.Namespace) -> None:
        model_files.prepare(case, options.models)
        outputs = case.outputs if isinstance(case, Detector) else None
        self.model = anygpu.load(case.path(options.models), options.device, outputs, tuned=False, cache=False)
        self.items = [{self.model.inputs[0].name: np.roll(case.input(), 7 * shift)} for shift in range(7)]
        self.expected = [list(self.model.run(feeds).values()) for feeds in self.items]
        reference = checking.reference_outputs(case, options.models)
        if checking.deviation(case, self.expected[0], reference) > checking.tolerance(case):
            sys.exit(f"{case.name} gives a wrong result")

    def feeds(self, count: int) -> Iterator[dict[str, Array]]:
        return itertools.islice(itertools.cycle(self.items), count)

    def is_right(self, number: int, result: dict[str, Array]) -> bool:
        pairs = zip(result.values(), self.expected[number % len(self.items)], strict=True)
        return all(np.abs(got - wanted).max() <= 1e-5 * np.abs(wanted).max() for got, wanted in pairs)


def _throughput(options: argparse.Namespace) -> str:
    lines = []
    for name in options.only:
        served = _Served(_MODELS[name], options)
        model, count = served.model, options.runs // 10
        with model, ThreadPoolExecutor(4) as threads:
            ways: list[Callable[[Iterable[Any]], Iterable[Any]]] = [
                lambda items, model=model: map(model.run, items),  # type: ignore[misc]
                model.map,
                lambda items, model=model: threads.map(model.run, items),  # type: ignore[misc]
            ]
            for way in ways:
                if not all(itertools.starmap(served.is_right, enumerate(way(served.feeds(count))))):
                    sys.exit(f"{name} gives a wrong result")
            rounds = [[_rate(way(served.feeds(count))) for way in ways] for _ in range(_ROUNDS)]
        loop, mapped, threaded = map(statistics.median, zip(*rounds))
        lines.append([name, *(f"{rate:,.0f}" for rate in (loop, mapped, threaded)), f"{mapped / loop:.2f}x"])
    return page.table(
        ["Model", "Loop, runs/s", "`map`, runs/s", "4 threads, runs/s", "`map` against the loop"], lines, 1
    )


def _rate(results: Iterable[Any]) -> float:
    start = time.perf_counter()
    return sum(1 for _ in results) / (time.perf_counter() - start)


def _threads(options: argparse.Namespace) -> str:
    models = [_Served(case, options) for case in _DETECTORS]

    def work(number: int) -> bool:
        served = models[number % len(models)]
        return served.is_right(number, served.model.run(served.items[number % len(served.items)]))

    with ThreadPoolExecutor(_THREADS) as threads:
        right = sum(threads.map(work, range(options.runs)))
    return f"{_THREADS} threads on {len(models)} detectors: {right:,} of {options.runs:,} results are right."


def _memory(options: argparse.Namespace) -> str:
    case = _MODELS["ppocr_det"]
    model_files.prepare(case, options.models)
    sides = range(32, 32 * 21, 32)
    shapes = [(1, 3, height, width) for height in sides[:10] for width in sides]
    pixels, dice = case.input().ravel(), np.random.default_rng(0)
    model = anygpu.load(case.path(options.models), options.device, tuned=False, cache=False)

    def runs(count: int) -> None:
        for number in dice.permutation(count):
            shape = shapes[number % len(shapes)]
            model(pixels[: math.prod(shape)].reshape(shape))

    def cycles(count: int) -> None:
        for _ in range(count):
            with anygpu.load(small, options.device, tuned=False, cache=False) as other:
                other(picture)

    model_files.prepare(_MODELS["style"], options.models)
    small, picture = _MODELS["style"].path(options.models), _MODELS["style"].input()
    lines = [_growth(f"{options.runs:,} runs of PP-OCR over {len(shapes)} shapes", runs, 3 * len(shapes), options.runs)]
    model.close()
    lines.append(_growth(f"{options.runs // 50} loads, runs and closes of style", cycles, 10, options.runs // 50))
    header = ["After a warm-up", "Host MB", "Growth", "Buffers MB", "Growth", "Card MB", "Growth"]
    return page.table(header, lines, 1)


def _growth(label: str, work: Callable[[int], None], warm_up: int, count: int) -> list[str]:
    work(warm_up)
    before = _memory_in_use()
    work(count)
    cells = [label]
    for old, new in zip(before, _memory_in_use()):
        cells += [f"{old / 1e6:.0f}", f"{new / old - 1:+.1%}"] if old else ["-", "-"]
    return cells


def _memory_in_use() -> tuple[int, int, int]:
    """The process's resident memory, anygpu's buffers, and what NVIDIA's driver reports for the card."""
    from anygpu.runtime.drivers.base import Buffer

    gc.collect()
    host = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[1]) * os.sysconf("SC_PAGE_SIZE")
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    card = sum(map(int, subprocess.check_output(query).split())) << 20 if shutil.which(query[0]) else 0
    return host, sum(x.size for x in gc.get_objects() if type(x) is Buffer), card


_PARTS = {"throughput": _throughput, "threads": _threads, "memory": _memory}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    add("--only", nargs="+", choices=list(_MODELS), default=["hand_detector", "style", "nanodet"])
    add("--runs", type=int, default=10_000, help="a round of throughput has a tenth as many")
    add("--device", default="gpu")
    add("--models", type=Path, default=command.BUILD / "benchmark-models", metavar="FOLDER", help="where models are")
    options = parser.parse_args()
    for part in options.parts:
        print(_PARTS[part](options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
