"""The parts of the benchmark that need no other GPU engine."""

import math
import shutil
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from chromium import FLAGS
from folders import ROOT
from onnx_models import build, floats, node

import anygpu
from benchmarks import chart, checking, clock, exports, model_files, page, tables, worker
from benchmarks.__main__ import engine_names, publish, whole_sections
from benchmarks.cases import CASES, PROBE, Detector, Operator
from benchmarks.engines import Settings, dawn, without_drift
from benchmarks.results import Cell, Results, Row
from benchmarks.sweep import jobs, report, shapes
from benchmarks.sweep.__main__ import COUNT
from benchmarks.sweep.runner import Runner

PAGE = ROOT / "docs" / "performance.md"
OF_OTHER_COMMANDS = {"half", "half-sweep", "language", "pytorch", "sweep", "speech"}
OF_OTHER_COMMANDS |= {"web", "web-chromium", "webgl", "webgl-egl"}
QUICK = Settings(ROOT, quick=True, device=None)
SHAPES = shapes.draw(0, COUNT)


def timed(**seconds):
    return {engine.replace("_", "-"): Cell({"seconds": value}) for engine, value in seconds.items()}


def test_a_worker_waits_for_its_parent_at_a_pause():
    child, pauses = worker.Worker(60), []
    try:
        child.begin(worker.pause).finish(on_pause=lambda: pauses.append("paused"))
        assert pauses == ["paused"]
        assert child.call(abs, -3) == 3
    finally:
        child.stop()


@pytest.mark.parametrize(
    ("kind", "markers"), [("operator", {"operators"}), ("network", {"models", "start-up"}), ("detector", {"detectors"})]
)
def test_a_partial_run_rewrites_only_its_own_sections_and_their_set_up(tmp_path, kind, markers):
    copy = Path(shutil.copy(PAGE, tmp_path))
    Results("again", {"card": "X"}, [Row("synthetic", kind, "[1]", timed(anygpu=0.002))]).save(tmp_path / "saved.json")
    publish(Results.load(tmp_path / "saved.json"), copy)
    before, after = page.sections(PAGE), page.sections(copy)
    assert {marker for marker in before if before[marker] != after[marker]} == markers
    assert all(after[marker].endswith("Measured by `again`: card X.") for marker in markers)
    assert ("synthetic" in copy.with_suffix(".svg").read_text(encoding="utf-8")) == (kind != "operator")


def test_only_a_whole_table_displaces_the_one_on_the_page():
    operators = [case for case in CASES if isinstance(case, Operator)]
    assert whole_sections(operators, engine_names(["anygpu", "ort", "torch"])) == {"operators"}
    assert whole_sections(operators[1:], engine_names(None)) == set()
    assert whole_sections(list(CASES), engine_names(["anygpu", "tfjs"])) == {"detectors"}
    assert whole_sections(list(CASES), engine_names(["anygpu"])) == set()
    assert whole_sections(list(CASES), engine_names(None)) == set(page.sections(PAGE)) - OF_OTHER_COMMANDS
    assert engine_names(["anygpu"]) == ["anygpu"]


def test_models_get_means_and_variants_and_a_failed_cell_is_left_out_of_them():
    first = timed(anygpu=0.002, ort_default=0.009, ort_captured=0.004, anygpu_tuned=0.001, anygpu_f16=0.004)
    first["anygpu"].figures.update(weight_bytes=8e6, deviation=1e-6, first_seconds=3)
    first["anygpu-f16"].figures.update(weight_bytes=4e6, deviation=2e-3, plain_seconds=0.002)
    first["anygpu-tuned"].figures.update(plain_seconds=0.003)
    first["ort-default"].figures.update(first_seconds=2)
    second = timed(anygpu=0.001, ort_captured=0.008) | {"anygpu-tuned": Cell(failure="it hung")}
    found = tables.sections(Results("", {}, [Row("a", "network", "", first), Row("b", "network", "", second)]))
    assert "Geometric mean: speed against ORT's best 4.00x." in found["models"]
    assert "| a | 1.00 | 3.00x | 4.00 | 0.50x | 8.00 | 4.00 | 0.50x | 1.0e-06 | 2.0e-03 |" in found["models"]
    assert "tuned speed 3.00x (1 of 2 models)" in found["models"] and "failed: it hung" in found["models"]
    assert "| a | 3.00 | 2.00 | 1.50x |" in found["start-up"]


def test_a_note_gives_a_whole_exception_on_one_line():
    message = "It failed.\n" + "Here is why. " * 50 + "That is all."
    child = worker.Worker(60)
    try:
        with pytest.raises(worker.WorkerError) as failed:
            child.call(exec, f"raise ValueError({message!r})")
    finally:
        child.stop()
    row = Row("a", "network", "", {"torch": Cell(notes=[message]), "anygpu": Cell(failure=str(failed.value))})
    assert [line.endswith(" ".join(message.split())) for line in tables.notes([row]).splitlines()] == [True, True]


def test_exports_get_a_mean_for_each_peer_and_a_failure_is_noted():
    first, second = timed(anygpu_node=0.001, tfjs=0.004), timed(anygpu_node=0.001, tfjs=0.016)
    first["anygpu-node"].figures.update(first_seconds=1, loop_seconds=0.0005)
    first["tfjs"].figures.update(first_seconds=2, loop_seconds=0.003)
    rows = [Row("a", "detector", "", first), Row("b", "detector", "", second)]
    rows += [Row("c", "network", "", timed(anygpu_node=0.001, ort_captured=0.003))]
    rows += [Row("d", "network", "", {"anygpu-node": Cell(failure="no adapter")})]
    ((marker, text),) = exports.sections(Results("", {}, rows)).items()
    assert marker in page.sections(PAGE) and "| a | 1.00 | 4.00 | 4.00x | 0.50 | 3.00 | 6.00x | 1.00 | 2.00 |" in text
    assert "speed against TensorFlow.js 8.00x" in text and "speed against ORT captured 3.00x (1 of 2 models)" in text
    assert "d, anygpu-node: failed: no adapter" in text


def test_exports_in_chromium_have_a_section_of_their_own_with_onnxruntime_web():
    rows = [Row("c", "network", "", timed(anygpu_node=0.001, ort_web=0.005, ort_captured=0.003))]
    ((marker, text),) = exports.sections(Results("", {"Chromium": "156"}, rows)).items()
    assert marker == "web-chromium" and marker in page.sections(PAGE)
    assert "speed against onnxruntime-web 5.00x" in text and "speed against ORT captured 3.00x" in text


@pytest.mark.browser
def test_a_script_runs_in_chromium_and_its_failure_is_named(tmp_path, chromium):
    x, folder = floats(3, 5), tmp_path / "a folder"
    anygpu.load(build([node("Neg", "x", "y")], {"x": x}, ["y"]), "numpy").export(folder, {"x": x})
    with dawn.start("export.mjs", replace(QUICK, chromium=(chromium.program, *FLAGS))) as script:
        script.load(folder / "model.js", x, [])
        assert script.ask("time", count=2) > 0 and (script.outputs()[0] == -x).all()
        with pytest.raises(RuntimeError, match=r"absent\.js"):
            script.load(folder / "absent.js", x, [])


@pytest.mark.parametrize("adapter", [{"device": "llvmpipe"}, {"device": "plain", "isFallbackAdapter": True}])
def test_only_a_quick_run_takes_a_software_adapter_under_node(adapter):
    assert dawn.adapter_name(adapter, QUICK) == adapter["device"]
    with pytest.raises(RuntimeError, match="software adapter"):
        dawn.adapter_name(adapter, replace(QUICK, quick=False))


def test_an_operator_meets_or_misses_its_target():
    rows = [Row("a", "operator", "", timed(anygpu=1, torch=2), target) for target in (1.5, 6)]
    lines = page.first_table(tables.sections(Results("", {}, rows))["operators"])
    assert [line["Target against PyTorch"] for line in lines] == ["1.5x, met", "6x, missed"]


def test_the_chart_has_a_bar_to_scale_for_each_time():
    cells = timed(anygpu=0.001, ort_captured=0.004) | {"ort-default": Cell(failure="no adapter")}
    drawn = chart.draw(tables.sections(Results("", {"card": "A & B"}, [Row("a", "network", "", cells)])))
    ours, theirs = (float(bar.get("width")) for bar in ElementTree.fromstring(drawn).findall("{*}rect"))
    assert theirs == pytest.approx(4 * ours) and "on A &amp; B:" in drawn


def test_the_chart_in_the_docs_agrees_with_the_tables():
    assert PAGE.with_suffix(".svg").read_text(encoding="utf-8") == chart.draw(page.sections(PAGE))


def test_a_detector_with_the_wrong_hash_is_refused(tmp_path):
    case = next(case for case in CASES if isinstance(case, Detector))
    for suffix in (".json", ".bin"):
        case.path(tmp_path).with_suffix(suffix).write_text("{}")
    with pytest.raises(RuntimeError, match="not the pinned model"):
        model_files.prepare(case, tmp_path)


def test_the_sweeps_shapes_depend_only_on_the_seed_and_their_number():
    assert len({replace(case, name="") for case in SHAPES}) == COUNT >= 200
    assert shapes.draw(0, 30) == SHAPES[:30]
    assert not set(shapes.draw(1, 30)) & set(SHAPES)


def test_the_sweep_covers_every_family_within_its_limits():
    assert {shapes.family_of(case.name) for case in SHAPES} == set(shapes.FAMILIES)
    for case in SHAPES:
        outputs, flops = shapes.output_elements_and_flops(case)
        assert 0 < 4 * max(outputs, math.prod(case.shape), math.prod(case.weight_shape)) <= shapes.MOST_BYTES
        assert flops <= shapes.MOST_FLOPS
    convolutions = [case for case in SHAPES if case.op_type == "Conv"]
    assert any(case.dilation > 1 for case in convolutions) and any(case.stride > 1 for case in convolutions)
    assert any(case.groups == case.shape[-1] > 1 for case in convolutions)
    assert any(case.shape[-1] % 2 and case.shape[-1] > 3 for case in convolutions)
    assert any(case.k == 1 for case in SHAPES) and any(case.k > 1000 for case in SHAPES)


@pytest.mark.parametrize("case", SHAPES[:18], ids=lambda case: case.name)
def test_a_shrunk_shape_of_the_sweep_matches_its_reference(case):
    compiled = jobs.compile_and_check(case.shrunk(), QUICK, ["anygpu"])["anygpu"]
    assert compiled.deviation <= checking.tolerance(case) and compiled.kernels


def test_the_sweep_goes_on_after_a_shape_that_fails(monkeypatch):
    monkeypatch.setattr(Runner, "_start_torch", lambda self: {})
    with closing(Runner([replace(PROBE, weight_shape=(5, 4)), PROBE], QUICK, 60, 600)) as runner:
        runner.prepare()
        broken, sound = (cells["anygpu"] for cells in runner.cells())
    assert broken.failure and not broken.figures
    assert sound.figures["seconds"] > 0 and sound.details["kernels"]


def test_the_sweep_is_reported_worst_first_by_its_limit():
    rows = [
        # Five times PyTorch's time, but within the 10 microseconds.
        Row("topk-0", "sweep", "", timed(anygpu=10e-6, torch=2e-6)),
        Row("topk-1", "sweep", "", timed(anygpu=620e-6, torch=100e-6)),
        Row("matmul-2", "sweep", "", timed(anygpu=50e-6, torch=100e-6)),
        Row("matmul-3", "sweep", "", {"anygpu": Cell(failure="it hung")}),
        Row("matmul-4", "sweep", ""),
    ]
    results = Results("sweep", {}, rows)
    assert [line["Case"] for line in page.first_table(report.worst_first(results))] == ["topk-1", "topk-0", "matmul-2"]
    section = report.section(results)
    assert "| all | 3 | 1 | 1 | 5.00x | 2.00x |" in section
    assert "failed: it hung" in section and "ended before 1 of the 5 shapes" in section


def test_the_half_sweep_compares_with_float32():
    with closing(Runner([PROBE], QUICK, 60, 600, half=True)) as runner:
        runner.prepare()
        (cells,) = runner.cells()
    assert cells.keys() == {"anygpu", "anygpu-f16"} and all(cell.figures["seconds"] > 0 for cell in cells.values())
    rows = [Row(f"matmul-{n}", "sweep", "", timed(anygpu=2e-6, **{"anygpu-f16": n * 1e-6})) for n in (1, 3, 2)]
    results = Results("sweep", {}, rows)
    assert page.first_table(report.worst_first(results))[0]["Case"] == "matmul-3"
    assert "| all | 3 | 0 | 0.50x | 1.00x | 1.50x |" in report.section(results)


def test_the_clock_is_held_up_until_the_timing_begins(monkeypatch):
    held, prepared, heats = clock.Clock(QUICK, 10), threading.Event(), []

    def heat():
        heats.append(None)
        if len(heats) == 3:
            prepared.set()

    monkeypatch.setattr(clock, "_HOLDING_SECONDS", 0)
    monkeypatch.setattr(held, "raise_to_full", heat)
    held.hold(prepared)
    assert len(heats) == 3


def test_a_drifting_clock_does_not_change_a_comparison():
    rounds = [[seconds, 1.02 * seconds] for seconds in (1, 2, 3, 4, 5)]
    # One slow turn would move the first column's own median from 3 to 4.
    rounds[0][0] = 9
    first, second = without_drift(rounds)
    assert second / first == pytest.approx(1.02)
