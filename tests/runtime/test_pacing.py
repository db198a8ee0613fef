"""Long runs go in several submissions, and long dispatches in slices, with the same results."""

import numpy as np
import onnx
import pytest
from kernel_cases import CASES
from language_files import TOKENS, write_folder
from onnx_models import Stored, build, floats, graph, node, run_onnxruntime, single_operator
from plans import Runner

import anygpu
from anygpu.api.decoding.continuation import Continuation, Sampling
from anygpu.codegen.target import GPU_CLASSES, GpuClass, Target, browser_target
from anygpu.compiler import compile_graph
from anygpu.plan.pacing import FIRST_WORKGROUP, SUBMISSION_MICROSECONDS, Speed
from anygpu.runtime import executor, pacing, select, timing
from anygpu.runtime.calibration import Calibration
from anygpu.runtime.drivers.base import Call
from anygpu.runtime.engine.tracing import examples_of
from anygpu.runtime.gpu import open_gpu

# One on which a few thousand operations fill a submission.
CRAWLING = Speed(1, 1e6, 1e6)


@pytest.fixture
def pretend(monkeypatch):
    """Sets the speed by which runs are cut."""
    return lambda speed: monkeypatch.setattr(executor, "calibration", lambda gpu: Calibration(GpuClass(speed, 256), ""))


@pytest.fixture
def submitted(monkeypatch):
    """The calls of each recording that is submitted from now on, if it has any."""
    driver, recorded, found = open_gpu(select("webgpu")).driver, {}, []
    record, submit, submit_timed = driver.record, driver.submit, timing._submit

    def noted(recording, commands):
        recorded[id(recording)] = recording, [x for x in commands if isinstance(x, Call)]
        return recording

    def submitting(recording):
        if calls := recorded.pop(id(recording), (None, None))[1]:
            found.append(calls)
        submit(recording)

    def submitting_timed(gpu, stretches, passes):
        found.append([x for stretch in stretches for x in stretch if isinstance(x, Call)])
        return submit_timed(gpu, stretches, passes)

    monkeypatch.setattr(driver, "record", lambda x, *more, **named: noted(record(x, *more, **named), x))
    monkeypatch.setattr(timing, "_submit", submitting_timed)
    monkeypatch.setattr(driver, "submit", submitting)
    return found


def layers():
    nodes = [node("MatMul", "x w", "a"), node("Tanh", "a", "b"), node("MatMul", "b w", "c"), node("Softmax", "c", "y")]
    proto = onnx.load_from_string(build(nodes, {"x": floats(1, 64)}, ["y"], {"w": floats(64, 64) / 8}))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return proto.SerializeToString()


def assert_short(submitted, at_least):
    assert len(submitted) >= at_least
    for calls in submitted:
        assert 0 < pacing.estimate(calls) <= SUBMISSION_MICROSECONDS + 20


def test_one_plan_serves_short_runs_whole_and_long_ones_in_parts(pretend, submitted):
    pretend(Speed(2, 2e8, 1e8))
    with anygpu.load(layers(), "webgpu", sizes={"rows": (1, 4000)}) as model:
        plans = model.statistics({"x": floats(1, 64)}).plans
        for rows in (3, 3001, 3001, 3001, 2050, 5):
            feeds = {"x": floats(rows, 64, seed=len(submitted))}
            submitted.clear()
            np.testing.assert_allclose(model(feeds["x"]), run_onnxruntime(layers(), feeds)[0], atol=1e-5)
            if rows < 10:
                assert len(submitted) == 1
            else:
                assert_short(submitted, 5)
        assert model.statistics(feeds).plans == plans


def test_a_run_of_short_dispatches_is_cut_between_them(pretend, submitted):
    """Each of the three takes 50 to 100 ms for the 256 rows that stand for all from 129 on."""
    pretend(Speed(1, 1e12, 2e6))
    with anygpu.load(layers(), "webgpu", sizes={"rows": (1, 4000)}) as model:
        for rows, count in ((200, 3), (200, 3), (200, 3), (129, 3), (3, 1), (256, 3)):
            submitted.clear()
            x = floats(rows, 64, seed=count)
            np.testing.assert_allclose(model(x), run_onnxruntime(layers(), {"x": x})[0], atol=1e-5)
            assert len(submitted) == count


def test_a_fast_card_takes_a_run_in_one_submission_with_no_estimate(pretend, submitted):
    pretend(GPU_CLASSES["server"].speed)
    with anygpu.load(layers(), "webgpu") as model:
        model(floats(3001, 64))
    assert len(submitted) == 1 and pacing.estimate(submitted[0]) == 0


@pytest.mark.slow
def test_replays_for_timing_are_cut_too(pretend, submitted):
    pretend(Speed(2, 2e8, 1e8))
    with anygpu.load(layers(), "webgpu") as model:
        model.run(short := {"x": floats(200, 64)})
        assert len(submitted) == 1
        model.gpu_time(short, repeats=20)
        assert_short(submitted[2:], 25)
        report = model.profile({"x": floats(1000, 64)}, runs=1).to_dict()
    products = [kernel for kernel in report["kernels"] if kernel["operator"] == "MatMul"]
    assert all("slice" in kernel["variant"] for kernel in products)
    assert sum(kernel["flops"] for kernel in products) == pytest.approx(2 * 2 * 1000 * 64 * 64, rel=0.02)


@pytest.mark.parametrize(
    "case", [x if x in ("matmul", "scatter", "top-k") else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_each_family_gives_the_same_result_a_workgroup_at_a_time(pretend, submitted, monkeypatch, case):
    pretend(CRAWLING)
    for module in ("plan", "runtime"):
        monkeypatch.setattr(f"anygpu.{module}.pacing.SUBMISSION_MICROSECONDS", 1)
    model, feeds = CASES[case][0]()
    for got, wanted in zip(Runner(model).run(feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)
    assert {call.grid for calls in submitted for call in calls} == {(1, 1)}


@pytest.mark.slow
def test_slices_of_a_grid_of_several_rows(pretend, submitted):
    pretend(Speed(1, 1e12, 1e8))
    x = np.arange(128 * 32768 + 1001, dtype=np.int32)
    np.testing.assert_array_equal(Runner(single_operator("Neg", x)[0]).run({"x0": x})[0], -x)
    assert_short(submitted, 4)


def test_a_bad_index_is_found_in_any_slice(pretend):
    pretend(CRAWLING)
    indices = np.zeros(9000, np.int32)
    runner = Runner(single_operator("Gather", Stored(floats(5, 4)), indices)[0])
    indices[-1] = 7
    with pytest.raises(anygpu.InputError, match="index 7"):
        runner.run({"x1": indices})


def test_a_loop_is_cut_between_its_trips(pretend, submitted):
    pretend(Speed(1, 1e9, 1e6))
    feeds = {"x": floats(16, 16), "trips": np.array(300)}
    inputs = {"i": np.array(0), "going": np.array(True), "a": feeds["x"]}
    steps = [node("Identity", "going", "still"), node("MatMul", "a w", "p"), node("Tanh", "p", "b")]
    loop = node("Loop", ["trips", "", "x"], "y", body=graph(steps, inputs, ["still", "b"]))
    model = build([loop], feeds, ["y"], {"w": floats(16, 16) / 16 + np.eye(16, dtype=np.float32) * 3})
    np.testing.assert_allclose(Runner(model).run(feeds)[0], run_onnxruntime(model, feeds)[0], atol=1e-4)
    assert_short(submitted, 8)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "slices"), [(1e6, True), (8e6, False)])
def test_generated_tokens_do_not_depend_on_the_cuts(pretend, submitted, tmp_path, rate, slices):
    folder = write_folder(tmp_path, "qwen2-windows")
    wanted = list(Continuation(anygpu.load(folder, "numpy"), 256).generate(TOKENS[:9], Sampling(), 12))
    pretend(Speed(1, rate, rate))
    assert list(Continuation(anygpu.load(folder, "webgpu"), 256).generate(TOKENS[:9], Sampling(), 12)) == wanted
    assert len(submitted) > 2 * 12 and bool(pacing.estimate(submitted[-1])) == slices


def test_a_stream_stacks_no_more_runs_than_a_submission_holds(pretend, monkeypatch):
    monkeypatch.setattr("anygpu.runtime.stream._BRISK_SECONDS", 60)
    built = []
    monkeypatch.setattr("anygpu.runtime.stream.Stack", lambda *given: built.append(given[-1]) or 1 / 0)
    for bytes_per_s in (1e9, 2e7, 1e6):
        pretend(Speed(1, 1e12, bytes_per_s))
        with anygpu.load(single_operator("Neg", floats(100_000))[0], "webgpu") as model:
            assert len(list(model.map([floats(100_000)] * 40))) == 40
    assert built == [4, 2]


def test_a_paced_plan_runs_whole_where_the_runtime_knows_nothing_of_slices():
    model, feeds = layers(), {"x": floats(300, 64)}
    runner = Runner(model)
    traced = runner.engine.trace(examples_of(feeds), runner.outputs)
    targets = Target(), browser_target(None), Target(paced_for=CRAWLING)
    plain, short, long = (compile_graph(traced.graph, traced.signature, target) for target in targets)
    assert short.plan.shaders == plain.plan.shaders and all(step.microseconds for step in short.plan.steps)
    assert all(step.symbols[-1] == FIRST_WORKGROUP for step in long.plan.steps)
    got = runner.engine.executor(long).run(feeds, traced.signature.examples())
    np.testing.assert_allclose(got["y"], run_onnxruntime(model, feeds)[0], atol=1e-5)
