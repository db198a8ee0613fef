"""The tuner, with planted times, since a software adapter's say nothing."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from folders import TESTS
from onnx_models import assert_same, build, floats, node, run_onnxruntime

import anygpu
from anygpu import ops
from anygpu.codegen.wgsl import kernels
from anygpu.graph.expr import apply, const
from anygpu.runtime import executor, select, timing
from anygpu.runtime.tuning import Choices, search, trials

FEEDS = {"x": floats(6, 40)}
WEIGHTS = {"w": floats(40, 40) / 8}
NODES = [node("MatMul", "x w", "a"), node("Relu", "a", "b"), node("MatMul", "b w", "y")]
MODEL = build(NODES, FEEDS, ["y"], WEIGHTS)
NAMES = ["matmul: default", "matmul: slow", "matmul: wrong", "matmul: fast"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def times(monkeypatch):
    """Matmul gets four candidates, which take the seconds in the dict that this gives."""
    seconds = dict(zip(NAMES, [1.0, 2.0, 0.1, 0.5]))
    offered, names = kernels.candidates, {}

    def wrong(candidate, task):
        store = task.store
        task.store = lambda index, value, when: store(index, apply("add", value, const(0.01, "f32")), when)
        return candidate.build(task)

    def candidates(group, target):
        found = offered(group, target)
        if group.root.primitive.name != "matmul":
            return found[:1]
        own = [dataclasses.replace(candidate, name=name) for candidate, name in zip(found, NAMES)]
        return [*own[:2], kernels.Candidate(NAMES[2], lambda task: wrong(found[2], task)), own[3]]

    def add(run, step, command, add=executor._Run.add):
        names[command.pipeline] = step.kernel
        add(run, step, command)

    def time_groups(gpu, groups):
        return [sum(seconds.get(names[call.pipeline], 0) for call in group) for group in groups]

    monkeypatch.setattr(kernels, "candidates", candidates)
    monkeypatch.setattr(executor._Run, "add", add)
    monkeypatch.setattr(timing, "time_groups", time_groups)
    return seconds


def chosen(model):
    engine = model._state[1]
    return {step.kernel for step in engine.variant_for(FEEDS, ("y",))[0].plan.dispatches()}


def load(**options):
    return anygpu.load(MODEL, device="webgpu", **options)


def test_the_fastest_right_candidate_is_kept_for_later_loads(times):
    model = load()
    result = model.tune(FEEDS)
    assert [(kernel["uses"], kernel["tried"], kernel["rejected"]) for kernel in result.kernels] == [(2, 3, NAMES[2:3])]
    assert (result.before_ms, result.after_ms, result.untried) == (2000, 1000, 0)
    assert "matmul: fast" in str(result) and "disagreed with the default: matmul: wrong" in str(result)
    assert chosen(model) == chosen(load()) == {"matmul: fast"}
    assert chosen(load(tuned=False)) == {"matmul: default"}
    assert_same([model.run(FEEDS)["y"]], run_onnxruntime(MODEL, FEEDS))


def test_a_gain_within_the_noise_keeps_the_default(times):
    times["matmul: fast"] = 0.985
    load().tune(FEEDS)
    assert chosen(load()) == {"matmul: default"}
    assert not trials.beats_noise([10, 12, 9, 14, 8], [9, 7, 11, 8, 10])
    assert trials.beats_noise([10, 12, 9, 14, 10], [7, 7, 11, 8, 8])


def test_a_gain_that_the_whole_run_does_not_show_is_dropped(times, monkeypatch):
    monkeypatch.setattr(search, "_in_turns", lambda first, second: (1.0, 1.1))
    assert load().tune(FEEDS).after_ms == 1000
    assert chosen(load()) == {"matmul: default"}


def test_results_belong_to_one_driver(times):
    load().tune(FEEDS)
    updated = dataclasses.replace(select("webgpu"), driver="another")
    assert chosen(anygpu.load(MODEL, device=updated)) == {"matmul: default"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:50],
        lambda text: "[" * 60000,
        lambda text: "null",
        lambda text: text.replace('"kernel": "matmul: fast"', '"kernel": {"a": 1}'),
        lambda text: text.replace('"version": 1', '"version": 7'),
        lambda text: text.replace('"default": "matmul: default"', '"default": "an earlier one"'),
    ],
)
def test_a_damaged_result_is_ignored_and_replaced(times, cache, damage):
    load().tune(FEEDS)
    (path,) = cache.rglob("*.json")
    path.write_text(damage(path.read_text()))
    assert chosen(load()) == {"matmul: default"}
    load().tune(FEEDS)
    assert chosen(load()) == {"matmul: fast"}


def test_a_cache_that_cannot_be_written_warns(times, cache):
    cache.write_text("a file")
    model = load()
    with pytest.warns(anygpu.AnygpuWarning, match="took no file"):
        model.tune(FEEDS)
    assert chosen(model) == {"matmul: fast"}


def test_writers_at_the_same_time_lose_nothing(cache):
    def write(writer):
        results = {key: {"default": "a", "kernel": f"{writer}" * 999} for key in ("shared", f"own {writer}")}
        for _ in range(20):
            Choices(select("webgpu")).keep(results)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert len([json.loads(path.read_text()) for path in cache.rglob("*") if path.is_file()]) == 5


def test_a_result_of_version_1_is_still_used(times):
    (stored,) = (TESTS / "stored").glob("*.v1.json")
    folder = Choices(select("webgpu")).folder
    folder.mkdir(parents=True)
    shutil.copy(stored, folder)
    assert chosen(load()) == {"matmul: fast"}
    adapter = anygpu.Device(0, "card", "maker", "1.0", "Vulkan", True)
    assert Choices(adapter).folder.name == "4e795ec8f5544226541f6887"


def test_a_result_does_not_outrank_a_default_that_it_was_not_measured_against(times, monkeypatch):
    load().tune(FEEDS)
    offered = kernels.candidates
    monkeypatch.setattr(kernels, "candidates", lambda *asked: (found := offered(*asked))[1:2] + found[:1] + found[2:])
    assert chosen(load(tuned=False)) == chosen(load()) == {"matmul: slow"}
    load().tune(FEEDS)
    assert chosen(load()) == {"matmul: fast"}


def test_what_was_stored_under_wgpu_is_found_under_dawn(dawn, wgpu):
    assert Choices(dawn).folder == Choices(wgpu).folder


def test_the_budget_ends_the_search():
    result = load().tune(FEEDS, seconds=1e-3)
    assert result.untried > 10 and result.after_ms == result.before_ms


def test_real_candidates_with_changing_sizes_and_fused_lookups(monkeypatch):
    offered = kernels.candidates
    monkeypatch.setattr(kernels, "candidates", lambda group, target: offered(group, target)[:3])
    table, weights = floats(9, 8), floats(8, 8)

    def function(ids):
        return ops.softmax(ops.softmax(ops.gather(table, ids)) @ weights)

    compiled = anygpu.jit(function, device="webgpu")
    for length in (3, 5):
        compiled(np.arange(length))
    result = compiled.tune({"ids": np.arange(7)})
    assert len(result.kernels) >= 2 and not any(kernel["rejected"] for kernel in result.kernels)
    assert "~" in result.kernels[0]["signature"]
    assert_same([compiled(np.arange(9))], [anygpu.jit(function, device="numpy")(np.arange(9))])


def test_what_cannot_be_tuned_is_refused():
    with pytest.raises(anygpu.DeviceError, match="no kernels to tune"):
        anygpu.load(MODEL, device="numpy").tune(FEEDS)
    with pytest.raises(anygpu.InputError, match="positive number"):
        load().tune(FEEDS, seconds=float("nan"))
