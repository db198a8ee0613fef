"""Serve random batch shapes on a text model with declared sizes, beside a plan made for each shape."""

import argparse
import random
import statistics
import sys
import time

import numpy as np

import anygpu
from benchmarks import command

_MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
_MOST_RATIO = 1.25
_ROUNDS = 3


def _shapes(count: int, most: tuple[int, int], seed: int) -> list[tuple[int, ...]]:
    """Half are uniform. The others are uniform in their logarithms, so that small ones are tried too."""
    rng = random.Random(seed)
    return [tuple(round(n ** rng.random()) if i % 2 else rng.randint(1, n) for n in most) for i in range(count)]


def _feeds(model: anygpu.Model, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {info.name: np.ones(shape, info.dtype) for info in model.inputs}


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
    most, count, repeats = ((2, 8), 3, 1) if options.quick else ((64, 512), 200, 10)
    with command.isolated():
        names = anygpu.load(options.model, "numpy").inputs[0].shape or ()
        start = time.perf_counter()
        model = anygpu.load(options.model, device, sizes={str(name): (1, n) for name, n in zip(names, most)})
        seconds, plans = time.perf_counter() - start, model.statistics(_feeds(model, most)).plans
        command.say(f"{model.device}: {plans} plans in {seconds:.1f} s")
        ratios = []
        for shape in _shapes(options.count or count, most, options.seed):
            with anygpu.load(options.model, device, sizes=dict(zip(map(str, names), shape))) as exact:
                # In turns, so that both meet the same clock.
                rounds = [[x.gpu_time(_feeds(x, shape), repeats) for x in (model, exact)] for _ in range(_ROUNDS)]
            declared, own = map(min, zip(*rounds))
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
