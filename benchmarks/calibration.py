"""What calibration finds on this GPU, what it costs, and how it changes the times of the benchmark's operators.

Each operator is compiled for the measured GPU and for the card that the estimates are fitted to, and both are timed in
turns. The last column shows how far the estimate that cuts submissions lies above the truth.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time

import numpy as np

import anygpu
from anygpu.codegen.target import GPU_CLASSES
from anygpu.runtime import calibration, select
from anygpu.runtime.gpu import open_gpu
from anygpu.support.display import table
from benchmarks.cases import CASES, Operator
from benchmarks.graphs import operator_graph
from benchmarks.heater import heat

_MOST_LOSS = 1.03


def _loaded(case: Operator, device: anygpu.Device, gpu_class: str) -> anygpu.Model:
    os.environ[calibration.VARIABLE] = gpu_class
    model = anygpu.load(operator_graph(case), device=device, tuned=False, cache=False)
    model.run(case.feeds())
    return model


def _show_calibration(device: anygpu.Device, label: str) -> None:
    gpu, start = open_gpu(device), time.perf_counter()
    speed = calibration.measure(gpu)
    assert speed is not None, "nothing could be measured"
    seconds, target = time.perf_counter() - start, gpu.target.suited_to(GPU_CLASSES["server"]._replace(speed=speed))
    rates = f"{speed.flops_per_s / 1e12:.3f} TFLOP/s, {speed.bytes_per_s / 1e9:.1f} GB/s"
    print(f"{label}: {speed.units} units, {rates}, in {1e3 * seconds:.0f} ms -> {target.units}, {target.balance}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--quick", action="store_true", help="small shapes on any adapter, to test this script")
    options = parser.parse_args()
    device = select(options.device or ("webgpu" if options.quick else "gpu"))
    open_gpu(device).opening.result()
    print(f"{device}, taken for a {calibration.guessed_class(device)} GPU where nothing can be measured")
    for label in ("first", "again"):
        _show_calibration(device, label)
    # As a user's first process would: on an idle GPU.
    time.sleep(0 if options.quick else 2)
    print("in use:", calibration.calibration(open_gpu(device)))
    operators = [case for case in CASES if isinstance(case, Operator)]
    rows, ratios = [], []
    for case in [case.shrunk() for case in operators[:2]] if options.quick else operators:
        feeds, models = case.feeds(), [_loaded(case, device, name) for name in ("", "server", "phone")]
        if not options.quick:
            heat(options.device)
        turns = [[model.gpu_time(feeds, 1 if options.quick else 10) for model in models] for _ in range(3)]
        own, fitted, sliced = map(statistics.median, zip(*turns))
        (right,), (got,) = (model.run(feeds).values() for model in models[::2]) if not case.k else ([0], [0])
        np.testing.assert_allclose(got, right, atol=1e-4 * np.abs(right).max())
        estimate = models[0]._open()[1].latest.executor.pacer.total({}) / 1e6  # type: ignore[union-attr]
        ratios.append(own / fitted)
        times = [f"{1e6 * seconds:.1f}" for seconds in (own, fitted, sliced)]
        rows.append([case.name, *times, f"{ratios[-1]:.3f}", f"{estimate / own:.1f}"])
        for model in models:
            model.close()
    header = ["Case", "Calibrated us", "Fitted us", "As a phone us", "Ratio", "Estimate over time"]
    print("\n".join(table(header, rows, header[1:])))
    _show_calibration(device, "warm")
    print(f"Geometric mean of the ratios: {(mean := math.prod(ratios) ** (1 / len(ratios))):.3f}")
    return int(mean > _MOST_LOSS and not options.quick)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANYGPU_CACHE"] = folder
        sys.exit(main())
