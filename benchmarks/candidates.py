"""Time the kernel candidates of many layers on this GPU, and show how far the default choice is from the best.

Each candidate's result is checked against the default's. Shaders compile in parallel, and are timed one at a time.
"""

import argparse
import json
import math
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from anygpu import frontends, load
from anygpu.codegen.wgsl.kernels import Candidate
from anygpu.graph import Node
from anygpu.runtime import select
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.tracing import examples_of
from anygpu.runtime.executor import Executor
from benchmarks.layers import LAYERS, matmul

# Each layer's candidates are shared among this many jobs.
_SHARES = 3


def _sample(candidates: Sequence[Candidate], most: int) -> list[Candidate]:
    """The likeliest, and a spread of the others, since the ranking is what is being tested."""
    rest = candidates[most * 2 // 3 : 4 * most]
    return [*candidates[: most * 2 // 3], *rest[:: max(1, 3 * len(rest) // most)]]


class _Layer:
    """Some of a layer's candidates, compiled."""

    def __init__(self, name: str, share: int, options: argparse.Namespace) -> None:
        source = frontends.read(LAYERS[name]())
        random = np.random.default_rng(0)
        shapes = {x.name: tuple(map(int, x.shape or ())) for x in source.inputs}
        self.feeds = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        self.output = source.outputs[0].name
        self._offered: Sequence[Candidate] = []
        self._wanted = ""

        def compiled() -> Executor:
            engine = GpuEngine(source, select(options.device), choose=self._choose)
            return engine.prepare(examples_of(self.feeds), (self.output,)).executor

        self.default = compiled()
        self.executors = {}
        for candidate in _sample(self._offered, options.most)[share::_SHARES]:
            self._wanted = candidate.name
            self.executors[candidate.name] = compiled()

    def _choose(self, node: Node, candidates: Sequence[Candidate]) -> Candidate:
        self._offered = max(self._offered, candidates, key=len)
        return next((candidate for candidate in candidates if candidate.name == self._wanted), candidates[0])

    def measure(self, warm_up: Callable[[], None]) -> dict[str, float]:
        """Microseconds by candidate. A wrong result counts as infinitely slow."""
        expected = self.default.run(self.feeds, {})[self.output].ravel()[::7]
        right = {
            name: np.allclose(executor.run(self.feeds, {})[self.output].ravel()[::7], expected, 1e-3, 1e-3)
            for name, executor in self.executors.items()
        }
        warm_up()
        repeats = max(1, min(20, int(4e-4 / self.default.gpu_time(1))))
        return {
            name: executor.gpu_time(repeats) * 1e6 if right[name] else math.inf
            for name, executor in self.executors.items()
        }


def _work(jobs: list[tuple[str, int]], options: argparse.Namespace, compiled: Any, turn: Any) -> list[dict[str, float]]:
    layers = [_Layer(name, share, options) for name, share in jobs]
    heater = load(matmul(*[1024 if select(options.device).is_hardware else 16] * 3), options.device)
    feeds = {"x": np.ones(tuple(map(int, heater.inputs[0].shape or ())), np.float32)}

    def warm_up() -> None:
        """An idle GPU lowers its clock to a fifth, so load it until it is as fast as it has been."""
        for _ in range(50):
            if heater.gpu_time(feeds) < 1.05 * fastest:
                break

    compiled.wait()
    with turn:
        fastest = min(heater.gpu_time(feeds) for _ in range(40))
        return [layers.pop(0).measure(warm_up) for _ in jobs]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.candidates", description=__doc__)
    parser.add_argument("layers", nargs="*", default=["*"], help="patterns, such as 'conv-*'")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--most", type=int, default=24, help="about how many candidates of a layer to try")
    parser.add_argument("--json", type=Path, help="where to save every time")
    options = parser.parse_args()
    layers = [name for name in LAYERS if any(fnmatch(name, pattern) for pattern in options.layers)]
    context = multiprocessing.get_context("spawn")
    jobs = [(name, share) for name in layers for share in range(_SHARES)]
    workers = min(len(jobs), os.cpu_count() or 1)
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        shared = options, manager.Barrier(workers), manager.Lock()
        futures = [pool.submit(_work, jobs[worker::workers], *shared) for worker in range(workers)]
        results: dict[str, dict[str, float]] = {}
        for number, (layer, _) in enumerate(jobs):
            results.setdefault(layer, {}).update(futures[number % workers].result()[number // workers])
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    for layer, times in results.items():
        default, best = next(iter(times.values())), min(times, key=times.__getitem__)
        wrong = [f"WRONG: {name}" for name, time in times.items() if time == math.inf]
        print(f"{layer}: {default:.1f} us, best {times[best]:.1f} ({best})", *wrong)


if __name__ == "__main__":
    main()
