"""Checks the profiler's figures on this device against plain measurements of the same model."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import anygpu


def accuracy(model: anygpu.Model, feeds: dict[str, np.ndarray], report: anygpu.Report) -> str:
    profile = report.to_dict()
    runs = []
    for _ in range(profile["runs"]):
        start = time.perf_counter()
        model.run(feeds)
        runs.append(1e3 * (time.perf_counter() - start))
    loop_ms = statistics.median(runs)
    cells = [
        profile["title"],
        f"{profile['wall_ms']:.4g}",
        f"{profile['wall_ms'] / loop_ms - 1:+.1%}",
        f"{profile['phases']['unattributed'] / profile['wall_ms']:.2%}",
        f"{profile['gpu_ms']:.4g}",
    ]
    if model.device.is_hardware:
        cells.append(f"{profile['gpu_ms'] / (1e3 * model.gpu_time(feeds)) - 1:+.1%}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.profiler", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs", type=Path, help="an .npz file")
    parser.add_argument("--outputs", nargs="+", metavar="NAME")
    options = parser.parse_args()
    feeds = dict(np.load(options.inputs))
    with anygpu.load(options.model, outputs=options.outputs, cache=False) as model:
        print("| Model | `wall_ms` | against a plain loop | `unattributed` | `gpu_ms` | against one pass |")
        print(accuracy(model, feeds, model.profile(feeds)))


if __name__ == "__main__":
    main()
