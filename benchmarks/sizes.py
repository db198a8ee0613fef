"""Serve random batch shapes on a text model with declared sizes, beside a plan made for each shape."""

import argparse
import functools
import math
import multiprocessing
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

import anygpu
from benchmarks import command

_MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
_MOST_RATIO = 1.25
# A timed pass repeats the run until it has about this many tokens.
_TOKENS = 2048
# One timing can be disturbed, so a shape that seems slow is timed again, and each plan's best counts.
_MOST_ROUNDS, _DOUBTED_RATIO = 4, 1.15
_LOADED_AT_ONCE = 8


def _shapes(count: int, most: tuple[int, int], seed: int) -> list[tuple[int, ...]]:
    """Half are uniform. The others are uniform in their logarithms, so that small ones are tried too."""
    rng = random.Random(seed)
    return [tuple(round(n ** rng.random()) if i % 2 else rng.randint(1, n) for n in most) for i in range(count)]


def _feeds(model: anygpu.Model, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {info.name: np.ones(shape, info.dtype) for info in model.inputs}


def _exact(path: str, device: str, names: list[str], shape: tuple[int, ...]) -> anygpu.Model:
    return anygpu.load(path, device, sizes=dict(zip(names, shape)))


def _compile(path: str, device: str, names: list[str], shape: tuple[int, ...]) -> None:
    """Leaves the plan in the cache."""
    _exact(path, device, names, shape).close()


def _times(model: anygpu.Model, exact: anygpu.Model, shape: tuple[int, ...], most_repeats: int) -> list[float]:
    """In turns, so that both meet the same clock."""
    repeats, best = min(max(_TOKENS // (shape[0] * shape[1]), 1), most_repeats), [math.inf, math.inf]
    for _ in range(_MOST_ROUNDS):
        best = [min(least, x.gpu_time(_feeds(x, shape), repeats)) for least, x in zip(best, (model, exact))]
        if 1 / _DOUBTED_RATIO < best[0] / best[1] < _DOUBTED_RATIO:
            break
    return best


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sizes", description=__doc__)
    add = parser.add_argument
    add("--model", default=_MINILM, help="a model whose inputs all have the shape (batch, sequence)")
    add("--device", help="anygpu's device (default: the best GPU)")
    add("--count", type=int, help="how many shapes (default: 200, or 3 with --quick)")
    add("--seed", type=int, default=0)
    add("--quick", action="store_true", help="small shapes, on software adapters too: tests the benchmark, not speed")
    options = parser.parse_args()
    device = options.device or ("webgpu" if options.quick else "gpu")
    most, count = ((2, 8), 3) if options.quick else ((64, 512), 200)
    shapes = _shapes(options.count or count, most, options.seed)
    with command.isolated():
        del os.environ["ANYGPU_PLAN_CACHE_MB"]
        names = list(map(str, anygpu.load(options.model, "numpy").inputs[0].shape or ()))
        began = time.perf_counter()
        model = anygpu.load(options.model, device, sizes={name: (1, n) for name, n in zip(names, most)})
        seconds, plans = time.perf_counter() - began, model.statistics(_feeds(model, most)).plans
        command.say(f"{model.device}: {plans} plans in {seconds:.1f} s")
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            list(pool.map(functools.partial(_compile, options.model, device, names), shapes))
        ratios, load = [], functools.partial(_exact, options.model, device, names)
        for start in range(0, len(shapes), _LOADED_AT_ONCE):
            with ThreadPoolExecutor() as loaders:
                loaded = list(loaders.map(load, some := shapes[start : start + _LOADED_AT_ONCE]))
            for shape, exact in zip(some, loaded):
                with exact:
                    declared, own = _times(model, exact, shape, 1 if options.quick else 10)
                ratios.append((declared / own, shape))
                command.say(f"{shape}: {1e3 * declared:.3f} ms, and {1e3 * own:.3f} ms on its own plan")
        later = model.statistics(_feeds(model, most)).plans - plans
    (worst, shape), over = max(ratios), sum(ratio > _MOST_RATIO for ratio, _ in ratios)
    median = statistics.median(ratio for ratio, _ in ratios)
    print(f"Plans compiled while serving: {later}")
    print(f"Ratio of GPU times: median {median:.2f}, worst {worst:.2f} at {shape}")
    print(f"Shapes over {_MOST_RATIO}: {over} of {len(ratios)}")
    return int(later > 0 or (over > 0 and not options.quick))


if __name__ == "__main__":
    sys.exit(main())
