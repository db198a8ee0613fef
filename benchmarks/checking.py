"""Compares results with those of ONNX Runtime's CPU provider."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.cases import Array, Case, Operator
from benchmarks.graphs import operator_graph


def tolerance(case: Case) -> float:
    """For operators this is tight enough to catch TF32 or float16 arithmetic."""
    return 1e-4 if isinstance(case, Operator) else 1e-3


def reference_outputs(case: Case, models: Path) -> list[Array]:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    model = operator_graph(case) if isinstance(case, Operator) else str(case.path(models))
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return list(session.run(None, {session.get_inputs()[0].name: case.input()}))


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
