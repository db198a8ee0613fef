"""Compares results with those of ONNX Runtime's CPU provider, of TensorFlow.js's cpu backend or of NumPy."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.cases import Array, Case, Detector, Operator
from benchmarks.graphs import operator_graph
from benchmarks.scripts import start_node


def tolerance(case: Case, engine: str = "anygpu") -> float:
    """For operators this is tight enough to catch TF32 or float16 arithmetic."""
    if engine == "anygpu-f16":
        # A model's error is a figure to report, so this only tells rounding from nonsense.
        return 3e-3 if isinstance(case, Operator) else 0.1
    return 1e-4 if isinstance(case, Operator) else 1e-3


def _from_tfjs(case: Detector, models: Path) -> list[Array]:
    """The cpu backend is slow, so its outputs are kept beside the model."""
    x = case.input()
    key = hashlib.sha256(repr(case).encode() + x.tobytes()).hexdigest()[:12]
    path = models / f"{case.stem}-expected-{key}.npz"
    if not path.exists():
        with start_node("tfjs.mjs", "cpu") as node:
            node.ask("open")
            node.load(case.path(models), x, case.outputs)
            unfinished = path.with_suffix(".part.npz")
            np.savez(unfinished, *node.outputs())
        unfinished.replace(path)
    with np.load(path) as saved:
        return list(saved.values())


def reference_outputs(case: Case, models: Path) -> list[Array]:
    if isinstance(case, Detector):
        return _from_tfjs(case, models)
    if isinstance(case, Operator) and case.op_type in ("ReduceSum", "ReduceMean"):
        # Over millions of terms, ONNX Runtime's own rounding nears the tolerance.
        reduce = np.sum if case.op_type == "ReduceSum" else np.mean
        return [np.asarray(reduce(case.input(), case.axes, np.float64, keepdims=True), np.float32)]
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    # Many references are computed at once.
    options.intra_op_num_threads = 1
    model = operator_graph(case) if isinstance(case, Operator) else str(case.path(models))
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = case.feeds() if isinstance(case, Operator) else {session.get_inputs()[0].name: case.input()}
    return list(session.run(None, feeds))


def deviation(case: Case, outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference, as a share of the largest expected magnitude."""
    if [(array.shape, array.dtype) for array in outputs] != [(array.shape, array.dtype) for array in expected]:
        return math.inf
    worst = 0.0
    for actual, wanted in zip(outputs, expected):
        if isinstance(case, Operator) and actual.dtype == np.int64:
            # Equal values may come in either order, so indices are judged by the values that they point at.
            if actual.min() < 0 or actual.max() >= case.shape[-1]:
                return math.inf
            if not np.array_equal(np.take_along_axis(case.input(), actual, -1), expected[0]):
                return math.inf
        elif not np.isfinite(actual).all():
            return math.inf
        else:
            worst = max(worst, float(np.abs(actual - wanted).max() / np.abs(wanted).max()))
    return worst
