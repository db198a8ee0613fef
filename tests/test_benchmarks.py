"""The parts of the benchmark that need no other engine."""

import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

from benchmarks import model_files, tables, worker  # noqa: E402
from benchmarks.cases import CASES, Detector  # noqa: E402
from benchmarks.results import Cell, Results, Row  # noqa: E402


def test_a_worker_waits_for_its_parent_at_a_pause():
    child, pauses = worker.Worker(60), []
    try:
        child.begin(worker.pause).finish(on_pause=lambda: pauses.append("paused"))
        assert pauses == ["paused"]
        assert child.call(abs, -3) == 3
    finally:
        child.stop()


def test_the_detectors_table_is_rewritten_apart_from_the_others(tmp_path):
    page = Path(shutil.copy(ROOT / "docs" / "performance.md", tmp_path))
    others = page.read_text(encoding="utf-8").partition("<!-- begin detectors -->")[0]
    cells = {"anygpu": Cell({"seconds": 0.002}), "tfjs": Cell({"seconds": 0.005})}
    line = "| made_up | [1] | 2.00 | 5.00 | 2.50x |"

    tables.rewrite_page(page, Results("first", {"card": "X"}, [Row("made_up", "detector", "[1]", cells)]))
    text = page.read_text(encoding="utf-8")
    assert text.startswith(others) and line in text and "`first`: card X." in text

    tables.rewrite_page(page, Results("second", {}, [Row("other", "operator", "[1]", cells)]))
    text = page.read_text(encoding="utf-8")
    assert line in text and "<!-- begin models -->\n\nNot measured." in text


def test_a_detector_with_the_wrong_hash_is_refused(tmp_path):
    case = next(case for case in CASES if isinstance(case, Detector))
    for suffix in (".json", ".bin"):
        case.path(tmp_path).with_suffix(suffix).write_text("{}")
    with pytest.raises(RuntimeError, match="not the pinned model"):
        model_files.prepare(case, tmp_path)
