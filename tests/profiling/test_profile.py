"""The profiler, on models with a planted cause of slowness."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
from folders import TESTS
from onnx_models import build, floats, graph, node

import anygpu
from anygpu import ops
from anygpu.profiling import Report, Subject, dispatches, profile
from anygpu.profiling.findings import find
from anygpu.runtime import select
from anygpu.runtime.drivers.dawn_driver import DawnDriver
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.executor import Executor
from anygpu.support import stopwatch

STORED = TESTS / "stored"
IMAGE = {"x": floats(1, 8, 12, 12)}


@pytest.fixture(autouse=True)
def brief_replays(monkeypatch):
    monkeypatch.setattr(dispatches, "_SECONDS", 0)


def convolutions(activation="Relu"):
    nodes = [
        node("Conv", "x w", "a", name="first", pads=[1] * 4),
        node(activation, "a", "b", name="activation"),
        node("Conv", "b w", "c", name="second"),
        node("Softmax", "c", "y", name="softmax", axis=1),
    ]
    return build(nodes, IMAGE, ["y"], {"w": floats(8, 8, 3, 3)})


def profiled(model, feeds, device="webgpu", runs=3):
    with anygpu.load(model, device=device) as loaded:
        return loaded.profile(feeds, runs).to_dict()


def finding(data, kind):
    return " ".join(item["text"] for item in data["findings"] if item["kind"] == kind)


def test_the_phases_add_up_to_the_wall_time(device):
    data = profiled(convolutions(), IMAGE, device, runs=9)
    for run in (data, data["load"], data["first_run"]):
        assert sum(run["phases"].values()) == pytest.approx(run["wall_ms"])
        assert list(run["phases"])[-1] == "unattributed"
    assert data["runs"] == 9
    assert data["phases"]["tracing"] == data["phases"]["compiling"] == 0 < data["load"]["phases"]["tracing"]
    assert bool(data["kernels"]) == (device != "numpy")
    assert bool(finding(data, "software")) != data["device"]["is_hardware"]
    assert json.loads(json.dumps(data, allow_nan=False)) == data


@pytest.mark.parametrize(
    ("owner", "method", "phase"),
    [(DawnDriver, "submit", "submitting"), (Executor, "_end", "recording"), (anygpu.Model, "run", "unattributed")],
)
def test_a_planted_delay_shows_in_its_own_row(monkeypatch, owner, method, phase):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: time.sleep(0.03) or original(*arguments))
    # With a Tensor for an input, every run records afresh.
    phases = profiled(convolutions(), {"x": anygpu.tensor(IMAGE["x"], device="webgpu")})["phases"]
    assert phases[phase] >= 30


def test_each_kernel_is_described():
    data = profiled(convolutions(), IMAGE)
    first = data["kernels"][0]
    assert first["operator"] == "Conv" and first["name"] == f"Conv | {first['algorithm']}"
    assert first["nodes"] == ["first", "activation"]
    assert first["outputs"] == [[1, 12, 12, 8]] and [3, 3, 8, 8] in first["inputs"]
    assert first["flops"] == 12 * 12 * 8 * (2 * 3 * 3 * 8 + 1)
    assert first["bytes"] == 4 * (2 * 12 * 12 * 8 + 3 * 3 * 8 * 8)
    assert first["flops_per_s"] == pytest.approx(first["flops"] / first["gpu_ms"] * 1e3)
    assert '// node "first"' in data["shaders"][first["shader"]]
    assert data["dispatches"] == len(data["kernels"]) == len(data["gpu_timeline"])
    assert sum(kernel["gpu_ms"] for kernel in data["kernels"]) == pytest.approx(data["gpu_ms"])
    assert sum(total["percent"] for total in data["totals"]) == pytest.approx(100)
    assert data["gpu_timing"]["method"] == "timestamp queries"
    assert data["memory"]["weight_bytes"] == 4 * 8 * 8 * 3 * 3 and data["memory"]["staging_bytes"] > IMAGE["x"].nbytes


def test_a_lookup_counts_only_the_rows_that_it_reads():
    ids = {"ids": np.arange(4, dtype=np.int32)}
    data = profiled(build([node("Gather", "table ids", "y")], ids, ["y"], {"table": floats(5000, 8)}), ids)
    assert data["kernels"][0]["bytes"] == 4 * (4 + 2 * 4 * 8)


def test_timestamps_are_scaled_by_their_period(monkeypatch):
    with anygpu.load(convolutions(), device="webgpu") as model:
        model.profile(IMAGE, 1)
        monkeypatch.setattr(DawnDriver, "timestamp_period", lambda driver: 1e9)
        # A tick is now a second, and no dispatch takes less than one.
        assert model.profile(IMAGE, 1).to_dict()["gpu_ms"] >= 1000


def test_without_timestamp_queries_it_says_how_it_measured(browser_limits):
    data = profiled(convolutions(), IMAGE, browser_limits)
    assert data["gpu_timing"]["method"] == "host clock" and "no timestamp queries" in data["gpu_timing"]["summary"]
    assert all(kernel["gpu_ms"] > 0 for kernel in data["kernels"])


@pytest.mark.parametrize("seed", range(20))
def test_the_overhead_of_separate_passes_is_recovered(seed):
    random = np.random.default_rng(seed)
    true = random.lognormal(0, 1, random.integers(1, 60)) + 1
    measured = true + random.uniform(-0.5, 8)
    np.testing.assert_allclose(dispatches.without_overhead(measured, true.sum()), true, rtol=1e-6)
    assert dispatches.without_overhead(measured, true.sum() / 100).sum() == pytest.approx(true.sum() / 100)


def test_a_read_back_is_named():
    feeds = {"x": floats(300)}
    nodes = [node("Relu", "x", "r"), node("NonZero", "r", "y", name="the culprit")]
    data = profiled(build(nodes, feeds, ["y"]), feeds)
    assert data["syncs"] == 1 and [read["node"] for read in data["read_backs"]] == ["the culprit"]
    assert data["phases"]['read-back for "the culprit"'] > 0
    assert '"the culprit"' in finding(data, "stall")


def test_a_branch_is_named_and_only_the_side_taken_counts():
    feeds = {"x": np.abs(floats(300))}
    branches = {
        f"{side}_branch": graph([node(op_type, "x", side, name=side)], {}, [side])
        for side, op_type in (("then", "Softmax"), ("else", "Neg"))
    }
    nodes = [node("ReduceMin", "x", "m"), node("Greater", "m low", "c"), node("If", "c", "y", name="fork", **branches)]
    with anygpu.load(build(nodes, feeds, ["y"], {"low": -1.0}), device="webgpu") as model:
        data = model.profile(feeds, 3).to_dict()
        assert model.gpu_time(feeds, 2) > 0
    named = {name for kernel in data["kernels"] for name in kernel["nodes"]}
    assert data["read_backs"][0]["node"] == "fork" and "then" in named and "else" not in named


def test_an_input_that_recompiles_on_every_call_is_named():
    x = floats(24)
    nodes = [node("Slice", "x zero end", "part"), node("Neg", "part", "y")]
    with anygpu.load(build(nodes, {"x": x, "end": np.array([1])}, ["y"], {"zero": [0]}), device="webgpu") as model:
        assert not finding(model.profile({"x": x, "end": [1]}, 3).to_dict(), "recompile")
    with anygpu.load(build(nodes, {"x": x, "end": np.array([1])}, ["y"], {"zero": [0]}), device="webgpu") as model:
        for end in range(1, 7):
            model.run({"x": x, "end": [end]})
        text = finding(model.profile({"x": x, "end": [6]}, 3).to_dict(), "recompile")
    assert "5 of the last 5 calls" in text and 'input "end" decides a shape' in text


def test_a_setting_that_recompiles_a_jit_function_on_every_call_is_named():
    @anygpu.jit(device="webgpu")
    def scaled(x, factor):
        return x * factor

    for factor in range(2, 8):
        scaled(IMAGE["x"], factor)
    data = scaled.profile({**IMAGE, "factor": 7}, 3).to_dict()
    assert 'argument "factor"' in finding(data, "recompile")


def test_a_jit_function_is_profiled_like_a_model():
    model = anygpu.load(convolutions(), device="webgpu")

    @anygpu.jit
    def best(x):
        return ops.topk(model(x * 2), 3)

    data = best.profile(IMAGE, 3).to_dict()
    assert data["title"] == "best" and data["load"] is None and data["first_run"]["phases"]["compiling"] > 0
    assert {"Conv", "TopK"} <= {kernel["operator"] for kernel in data["kernels"]}


def test_a_missed_fusion_says_why():
    feeds = {"x": floats(64, 64)}
    nodes = [node("Erf", "x", "a", name="costly"), node("MatMul", "a w", "y")]
    data = profiled(build(nodes, feeds, ["y"], {"w": floats(64, 4)}), feeds)
    assert data["kernels"][0]["unfused"] == "the next kernel reads each element many times"
    data["kernels"][0]["percent"] = 20
    assert '"costly"' in finding({"findings": find(data)}, "missed fusion")


def test_a_large_output_is_named():
    feeds = {"x": floats(1500, 1)}
    nodes = [node("Transpose", "x", "t"), node("Add", "x t", "huge"), node("ReduceMax", "x", "small")]
    text = finding(profiled(build(nodes, feeds, ["small", "huge"]), feeds), "large output")
    assert '"huge"' in text and "9.0 MB" in text


def test_findings_that_rest_on_times():
    data = Report.load(STORED / "profile-1.json").to_dict()
    data |= {"wall_ms": 10.0, "gpu_ms": 1.0, "phases": {"upload": 4.0, "waiting for the GPU": 5.9}}
    data["memory"]["input_bytes"] = 5_000_000
    data["ceilings"]["dispatch_ms"] = 0.001
    data["kernels"][0] |= {"gpu_ms": 0.9, "percent": 90, "ceiling_share": 0.012}
    found = {"findings": find(data)}
    assert "4 ms to upload 5.0 MB" in finding(found, "transfers")
    assert "longer than its kernels by 4.9 ms" in finding(found, "stall")
    assert '"first"' in finding(found, "below ceiling") and "1.2%" in finding(found, "below ceiling")


def test_state_is_left_as_it_was():
    state = {"n": np.zeros(4, np.float32)}
    source = SimpleNamespace(inputs=(), format="", state=state, trace=lambda x: {"y": x["n"] * 1, "n": x["n"] + 1})
    engine, journal = GpuEngine(source, select("webgpu")), stopwatch.Journal()

    def run():
        with stopwatch.Timeline(stopwatch.CHECKING) as timeline:
            journal.add(timeline)
            return engine.run({}, ("y",))["y"]

    run()
    profile(Subject("counter", select("webgpu"), engine, {}, journal), run, 3)
    engine.gpu_time({}, ("y",), 1)
    assert run().tolist() == [1] * 4


def test_saving_and_comparing(tmp_path):
    reports = []
    for activation in ("Relu", "Tanh"):
        with anygpu.load(convolutions(activation), device="webgpu") as model:
            reports.append(model.profile(IMAGE, 3))
    for name in ("p.json", "p.trace.json", "p.HTML", "p.txt"):
        reports[0].save(tmp_path / name)
    assert Report.load(tmp_path / "p.json").to_dict() == reports[0].to_dict()
    assert json.loads((tmp_path / "p.trace.json").read_text())["traceEvents"]
    assert (tmp_path / "p.txt").read_text() == f"{reports[0]}\n"
    changes = reports[0].compare(reports[1]).to_dict()
    assert all(row["before_ms"] and row["after_ms"] for row in changes["kernels"])
    assert sum(row["change_ms"] for row in changes["kernels"]) == pytest.approx(changes["run"][1]["change_ms"])
    with pytest.raises(anygpu.InputError, match=r"must end in \.html"):
        reports[0].save(tmp_path / "p.pdf")


def test_a_profile_of_version_1_opens_whole(tmp_path):
    report = Report.load(STORED / "profile-1.json")
    assert report.to_dict() == json.loads((STORED / "profile-1.json").read_text())
    assert "Conv | " in str(report) and "iframe" in report._repr_html_()
    for encoding in ("utf-16", "utf-8-sig"):
        (tmp_path / "p.json").write_text(json.dumps(report.to_dict()), encoding)
        assert Report.load(tmp_path / "p.json").to_dict() == report.to_dict()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not a profile saved as JSON"),
        (lambda text: "[1]", "is not a profile"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "Upgrade anygpu"),
        (lambda text: text.replace('"gpu_ms"', '"other"'), "is damaged"),
    ],
)
def test_a_bad_profile_is_refused_by_name(tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage((STORED / "profile-1.json").read_text()))
    with pytest.raises(anygpu.InputError, match=message) as refusal:
        Report.load(tmp_path / "bad.json")
    assert "bad.json" in str(refusal.value)


def test_a_name_stays_text_in_the_terminal():
    feeds = {"x": floats(300)}
    with anygpu.load(build([node("NonZero", "x", "y", name="a\x1b[2J\nb")], feeds, ["y"]), device="webgpu") as model:
        text = str(model.profile(feeds, 1))
    assert "\x1b" not in text and "[2J\\nb" in text
