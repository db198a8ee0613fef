"""The cases of the WebGL benchmark, each with its model and the results that it must give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import checking
from benchmarks.cases import CASES, Array, Detector, Operator
from benchmarks.graphs import operator_graph
from benchmarks.model_files import fetch_detector

DETECTORS = [case for case in CASES if isinstance(case, Detector)]
OPERATORS = [case for case in CASES if isinstance(case, Operator) and case.name.startswith(("conv9", "convT"))]


@dataclass(frozen=True)
class Subject:
    case: Operator | Detector
    model: Path | bytes
    outputs: Sequence[str] | None
    expected: Sequence[Array]


def prepared(case: Operator | Detector, models: Path) -> Subject:
    if isinstance(case, Operator):
        return Subject(case, operator_graph(case), None, checking.reference_outputs(case, models))
    models.mkdir(parents=True, exist_ok=True)
    return Subject(case, fetch_detector(case, models), case.outputs, checking.reference_outputs(case, models))


def fault(subject: Subject, outputs: Sequence[Array]) -> str | None:
    deviation = checking.deviation(subject.case, outputs, subject.expected)
    return f"its result is off by {deviation:.1e}" if deviation > checking.tolerance(subject.case) else None
