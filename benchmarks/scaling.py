"""How the cost of loading and compiling grows with the number of nodes. Needs Linux, and requirements-dev.txt."""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import anygpu
from benchmarks import page
from benchmarks.cases import Array
from benchmarks.long_graphs import KINDS, SHAPE, onnx_twin
from benchmarks.worker import Worker, WorkerError

FEEDS = {"x": np.random.default_rng(0).standard_normal(SHAPE, np.float32)}
GROWTH, MOST_COST = 10, 15
_WARM_UP_NODES = 8
_TOLERANCE = 1e-4
_TIMEOUT_SECONDS = 900


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(encoding="utf-8"))
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def _load_and_run(path: Path, warm_up: Path, device: str) -> tuple[Cost, list[Array]]:
    """Imports and the device would flatter the ratios, so a tiny model pays for them. A first run binds the buffers."""
    anygpu.load(warm_up, device, cache=False).run(FEEDS)
    before, start = _megabytes("VmRSS"), time.process_time()
    results = anygpu.load(path, device, cache=False).run(FEEDS)
    return Cost(time.process_time() - start, _megabytes("VmHWM") - before), list(results.values())


def deviation(results: list[Array], model: Path) -> float:
    """From ONNX Runtime's results, as a share of their largest value."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, FEEDS)
    pairs = zip(results, expected, strict=True)
    return float(np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs]))


def measure(kind: str, count: int, device: str) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        path, warm_up = (KINDS[kind](nodes, Path(scratch)) for nodes in (count, _WARM_UP_NODES))
        worker = Worker(_TIMEOUT_SECONDS)
        try:
            cost, results = worker.call(_load_and_run, path, warm_up, device)
        finally:
            worker.stop()
        if not (found := deviation(results, onnx_twin(kind, count, Path(scratch)))) <= _TOLERANCE:
            raise WorkerError(f"with {count:,} nodes, the result is off by {found:.1e}")
    return cost


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"default: all of {', '.join(KINDS)}")
    parser.add_argument("--nodes", type=int, default=2000, help="in the smaller graph (default: %(default)s)")
    parser.add_argument("--device", default="webgpu")
    options = parser.parse_args()
    if unknown := [kind for kind in options.kinds if kind not in KINDS]:
        parser.error(f"there is no kind {unknown[0]!r}")
    if options.nodes <= _WARM_UP_NODES:
        parser.error(f"--nodes must be above {_WARM_UP_NODES}")
    counts = options.nodes, GROWTH * options.nodes
    seconds, megabytes = ([f"{unit}, {count:,} nodes" for count in counts] for unit in ("CPU s", "MB"))
    print(page.table(["Graph", *seconds, "Times", *megabytes, "Times"], [], 1))
    failed = False
    for kind in options.kinds or KINDS:
        try:
            small, large = (measure(kind, count, options.device) for count in counts)
        except WorkerError as error:
            failed, cells = True, [f"failed: {error}"]
        else:
            failed |= any(after > MOST_COST * before for before, after in zip(small, large))
            cells = [f"{before:.1f} | {after:.1f} | {after / before:.1f}" for before, after in zip(small, large)]
        print(f"| {' | '.join([kind, *cells])} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
