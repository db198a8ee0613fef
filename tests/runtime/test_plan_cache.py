"""The plan cache on disk. A second load in one process shares nothing with the first but those files."""

import dataclasses
import os
import stat
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import tflite_graph_cases
import tflite_models
from command_line import assert_fails, command  # noqa: F401
from noise_models import ZEROS, assert_all_differ, noisy
from onnx_models import assert_same, build, floats, graph, model_proto, node, run_onnxruntime

import anygpu
from anygpu import limits
from anygpu.frontends import disk, folder
from anygpu.runtime.cache import keys, source, store
from anygpu.runtime.cache.engine import CachingEngine
from anygpu.runtime.tuning import Choices

X = {"x": floats(3, 160)}


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ANYGPU_PLAN_CACHE_MB")
    return tmp_path / "cache/plans"


def layers(seed=0, batch=3):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("Relu", "s", "r"), node("MatMul", "r v", "y")]
    weights = {"w": floats(160, 128, seed=seed) / 9, "b": floats(128), "v": floats(128, 136) / 9}
    return model_proto(nodes, {"x": (np.float32, [batch, 160])}, ["y"], weights)


def dense(**settings):
    return layers(**settings).SerializeToString()


def engine_of(model):
    return model._open()[1]


def compiles(model, *runs, reference=None, **options):
    """How many plans a new load takes to give ONNX Runtime's results."""
    with anygpu.load(model, "webgpu", **options) as loaded:
        for feeds in runs or [X]:
            for got, wanted in zip(loaded.run(feeds).values(), run_onnxruntime(reference or model, feeds), strict=True):
                assert_same(got, wanted)
        return engine_of(loaded).plans_compiled


def save_external(path, seed=0):
    onnx.save(layers(seed), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path.with_name("weights.bin")


def overwrite(path, data):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_a_second_load_neither_parses_nor_compiles():
    first, second = anygpu.load(dense(), "webgpu"), anygpu.load(dense(), "webgpu")
    np.testing.assert_array_equal(first(X["x"]), second(X["x"]))
    assert (first.statistics(X).plans, second.statistics(X).plans) == (1, 0)
    assert engine_of(second).source.parsed is None
    assert engine_of(first).latest.plan == engine_of(second).latest.plan
    for name in (field.name for field in dataclasses.fields(anygpu.frontends.Source)):
        assert getattr(engine_of(first).source, name) == getattr(engine_of(second).source, name)


@pytest.mark.slow
def test_processes_share_the_cache_and_a_later_one_imports_no_reader(tmp_path):
    (tmp_path / "m.onnx").write_bytes(dense())
    np.savez(tmp_path / "data.npz", y=run_onnxruntime(dense(), X)[0], **X)
    script = """if True:
        import sys, numpy, anygpu
        model, data = anygpu.load("m.onnx", "webgpu"), numpy.load("data.npz")
        numpy.testing.assert_allclose(model(data["x"]), data["y"], atol=1e-4)
        print(model.statistics({"x": data["x"]}).plans, "onnx" in sys.modules, "ml_dtypes" in sys.modules)
    """

    def started():
        return subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    for process in [started(), started()]:
        process.communicate()
        assert process.returncode == 0
    assert started().communicate()[0] == "0 False False\n"


def test_a_changed_weight_meets_no_old_plan(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(dense())
    assert compiles(path, reference=dense()) == 1
    overwrite(path, dense(seed=1))
    assert compiles(path, reference=dense(seed=1)) == 1
    assert compiles(dense()) == 0


@pytest.fixture(params=["in memory", "in place"])
def external(request, tmp_path, monkeypatch):
    """A model, its file of weights, and other bytes for that. Large files are read in place."""
    if request.param == "in place":
        monkeypatch.setattr(folder, "_LARGE_FILE_BYTES", 1)
    (tmp_path / "other").mkdir()
    other = save_external(tmp_path / "other/m.onnx", seed=1).read_bytes()
    return tmp_path / "m.onnx", save_external(tmp_path / "m.onnx"), other


def test_changed_external_data_meets_no_old_plan(external):
    path, weights, other = external
    assert [compiles(path, reference=dense()) for _ in range(2)] == [1, 0]
    overwrite(weights, other)
    assert [compiles(path, reference=dense(seed=1)) for _ in range(2)] == [1, 0]
    weights.unlink()
    with pytest.raises(anygpu.ModelError, match=r"tensor .* missing"):
        anygpu.load(path, "webgpu")


def test_a_file_that_changes_once_it_is_hashed_spoils_nothing(external, monkeypatch):
    path, weights, other = external
    original, prepare = weights.read_bytes(), CachingEngine.prepare
    with monkeypatch.context() as patch:
        patch.setattr(CachingEngine, "prepare", lambda *given: overwrite(weights, other) or prepare(*given))
        patch.setattr(disk.OpenFile, "was_touched", False)
        anygpu.load(path, "webgpu")
    overwrite(weights, original)
    compiles(path, reference=dense())


def test_a_model_is_parsed_late_from_the_bytes_that_were_loaded(tmp_path):
    onnx.save(layers(batch="n"), path := tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    compiles(path, reference=dense())
    model = anygpu.load(path, "webgpu")
    path.unlink()
    (tmp_path / "weights.bin").unlink()
    feeds = {"x": floats(5, 160)}
    assert_same(model(feeds["x"]), run_onnxruntime(dense(batch="n"), feeds)[0])


def test_stored_and_compiled_plans_share_their_weights(plans):
    small, large = ({"x": floats(rows, 160)} for rows in (8, 9))
    compiles(dense(batch="n"), small)
    files = set(plans.glob("*weight"))
    model = anygpu.load(dense(batch="n"), "webgpu")
    model.run(small)
    uploaded = set(engine_of(model)._weights)
    model.run(large)
    assert model.statistics(large).plans == 1
    assert (set(engine_of(model)._weights), set(plans.glob("*weight"))) == (uploaded, files)


def test_a_stored_plan_with_symbols_serves_new_sizes_but_yields_to_an_exact_one():
    def batches(*sizes):
        return [{"x": floats(rows, 160)} for rows in sizes]

    assert compiles(dense(batch="n"), *batches(8, 12)) == 2
    assert compiles(dense(batch="n"), *batches(9, 20, 8)) == 0
    model = anygpu.load(dense(batch="n"), "webgpu")
    model.run(*batches(8))
    assert engine_of(model).latest.typical == {}


def test_declared_sizes_come_back_with_no_compile():
    runs = [{"x": floats(rows, 160)} for rows in (1, 5, 33, 64)]
    first, second = (anygpu.load(dense(batch="n"), "webgpu", sizes={"n": (1, 64)}) for _ in range(2))
    assert engine_of(second).source.parsed is None
    assert engine_of(first)._declared == engine_of(second)._declared
    ours, theirs = ([dataclasses.replace(x, made=None) for x in engine_of(model)._classes] for model in (first, second))
    assert ours == theirs
    assert compiles(dense(batch="n"), *runs, sizes={"n": (1, 64)}) == 0
    assert compiles(dense(batch="n"), *runs, sizes={"n": (1, 65)}) > 0


def test_products_that_overflow_half_precision_are_exempted_again():
    model, x = dense(), X["x"] * 1e6
    first, second = (anygpu.load(model, "dawn", precision="f16") for _ in range(2))
    np.testing.assert_array_equal(result := first(x), second(x))
    wanted = run_onnxruntime(model, {"x": x})[0]
    assert np.linalg.norm(result - wanted) < 3e-3 * np.linalg.norm(wanted)
    assert engine_of(second).plans_compiled == 0


def _control_flow():
    step = graph(
        [node("Add", "v v", "w"), node("Identity", "c", "d")],
        {"i": (np.int64, []), "c": (bool, []), "v": (np.float32, [4])},
        ["d", "w"],
    )
    then, otherwise = (graph([node(kind, "l", kind)], {}, [kind]) for kind in ("Neg", "Abs"))
    nodes = [
        node("ReduceSum", "x", "s", keepdims=0),
        node("Greater", "s zero", "positive"),
        node("Loop", "trips go x", "l", body=step),
        node("If", "positive", "y", then_branch=then, else_branch=otherwise),
    ]
    weights = {"zero": 0.0, "trips": 100, "go": True}
    runs = [{"x": np.full(4, value, np.float32)} for value in (1e-36, -1e-36)]
    return build(nodes, runs[0], ["y"], weights), runs


def _pinned():
    runs = [{"x": floats(12), "shape": np.array(shape)} for shape in ([3, 4], [2, 6], [3, 4])]
    return build([node("Reshape", "x shape", "r"), node("Softmax", "r", "y")], runs[0], ["y"]), runs


def _read_back():
    runs = [{"x": np.float32(np.arange(100) < count)} for count in (7, 0, 40)]
    return build([node("NonZero", "x", "y")], runs[0], ["y"]), runs


def _checked():
    runs = [{"at": np.array([1, -2])}]
    return build([node("Gather", "w at", "y")], runs[0], ["y"], {"w": floats(5, 3)}), runs


@pytest.mark.parametrize("case", [_control_flow, _pinned, _read_back, _checked])
def test_plans_that_depend_on_data_come_back_right(case):
    model, runs = case()
    assert compiles(model, *runs) > 0
    assert compiles(model, *runs) == compiles(model, *reversed(runs)) == 0
    loaded = anygpu.load(model, "webgpu")
    loaded.run(runs[0])
    assert engine_of(loaded).source.parsed is None


def test_a_stored_plan_checks_its_indices():
    model, runs = _checked()
    compiles(model, *runs)
    with pytest.raises(anygpu.InputError, match="index 9"):
        anygpu.load(model, "webgpu")(np.array([0, 9]))


def test_state_and_random_numbers_start_afresh():
    def twice(model, x):
        loaded = anygpu.load(model, "webgpu")
        return [loaded(x), loaded(x)], engine_of(loaded).plans_compiled

    summing = tflite_models.packed(tflite_models.build(*tflite_graph_cases.running_sum()))
    for model, x in ((summing, floats(4)), (noisy(seed=1.0), ZEROS)):
        (first, _), (second, count) = twice(model, x), twice(model, x)
        np.testing.assert_array_equal(first, second)
        assert count == 0
        assert_all_differ(second)
    assert_all_differ([*twice(noisy(), ZEROS)[0], *twice(noisy(), ZEROS)[0]])


def test_tensors_in_shards_come_back_right():
    device = anygpu.devices()[0]
    device = dataclasses.replace(device, limits=device.limits | {"max-storage-buffer-binding-size": 1 << 16})
    model, feeds = dense(batch="n"), {"x": floats(300, 160)}
    for _ in range(2):
        assert_same(anygpu.load(model, device)(feeds["x"]), run_onnxruntime(model, feeds)[0])


def test_all_that_bears_on_a_plan_is_in_its_key(monkeypatch):
    def count(device="webgpu", **options):
        return anygpu.load(dense(), device, **options).statistics(X).plans

    assert [count(), count(), count(cache=False), count(outputs=["r"])] == [1, 0, 1, 1]
    assert count(anygpu.devices()[0].with_browser_limits()) == 1
    Choices(anygpu.devices()[0]).keep({"a layer": {"default": "a", "kernel": "b"}})
    assert [count(), count(), count(tuned=False)] == [1, 0, 0]
    monkeypatch.setattr(source, "code_key", lambda: "other code")
    assert count() == 1
    monkeypatch.setattr(limits, "NODES", 2)
    with pytest.raises(anygpu.Error, match="NODES"):
        count()


def test_edited_code_changes_the_key_and_stops_a_running_process_from_storing(tmp_path, monkeypatch, plans):
    (code := tmp_path / "kernel.py").write_text("a")
    monkeypatch.setattr(keys, "_source_files", lambda: [code])
    before = keys.code_key.__wrapped__()
    overwrite(code, b"b")
    assert keys.code_key.__wrapped__() != before
    assert (compiles(dense()), plans.exists()) == (1, False)


@pytest.mark.slow
def test_other_methods_work_after_a_hit(tmp_path):
    compiles(dense())

    def hit():
        model = anygpu.load(dense(), "webgpu")
        assert model.statistics(X).plans == 0
        return model

    wanted = run_onnxruntime(dense(), X)[0]
    for result in hit().map([X["x"]] * 9):
        assert_same(result, wanted)
    assert hit().verify(X)
    assert "MatMul" in str(hit().profile(X, runs=1))
    inner = hit()
    assert_same(anygpu.jit(lambda x: inner(x) * 1, device="webgpu")(X["x"]), wanted)
    hit().export(tmp_path / "hit", X, ["webgpu"])
    anygpu.load(dense(), "webgpu", cache=False).export(tmp_path / "compiled", X, ["webgpu"])
    assert {x.name for x in (tmp_path / "hit").rglob("*")} == {x.name for x in (tmp_path / "compiled").rglob("*")}
    (tuned := hit()).tune(X, seconds=0.1)
    assert_same(tuned(X["x"]), wanted)


@pytest.mark.parametrize("seed", range(12))
def test_damage_costs_one_compile_at_most(plans, seed):
    random = np.random.default_rng(seed)
    compiles(dense())
    files = sorted(plans.iterdir())
    for path in random.choice(files, random.integers(1, len(files) + 1), replace=False):
        data = bytearray(path.read_bytes())
        at = random.integers(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        path.write_bytes([flipped, data[:at], b"", files[0].read_bytes() + b" "][random.integers(4)])
    assert compiles(dense()) <= 1
    assert compiles(dense()) == 0


def test_a_folder_that_takes_no_file_is_harmless(plans, monkeypatch):
    plans.parent.mkdir()
    plans.write_text("in the way")
    assert [compiles(dense()), compiles(dense())] == [1, 1]
    plans.unlink()

    def full(*given):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store, "_header", full)
    assert (compiles(dense()), list(plans.iterdir())) == (1, [])


def test_the_files_are_private(plans):
    compiles(dense())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (plans, *plans.iterdir())} == {0o700, 0o600}
    next(plans.glob("*plan")).chmod(0o666)
    assert compiles(dense()) == 1


def test_the_size_is_bounded_and_the_oldest_go_first(plans, monkeypatch):
    monkeypatch.setenv("ANYGPU_PLAN_CACHE_MB", "1")
    for seed in range(8):
        compiles(dense(seed=seed))
        assert sum(path.stat().st_size for path in plans.iterdir()) <= 10**6
        for path in plans.iterdir():
            os.utime(path, (time.time(), path.stat().st_mtime - 10))
    assert (compiles(dense(seed=7)), compiles(dense(seed=0))) == (0, 1)


def test_it_can_be_turned_off(plans, monkeypatch):
    compiles(dense(), cache=False)
    monkeypatch.setenv("ANYGPU_PLAN_CACHE_MB", "0")
    compiles(dense())
    assert not plans.exists()
    monkeypatch.setenv("ANYGPU_PLAN_CACHE_MB", "lots")
    with pytest.raises(anygpu.InputError, match="ANYGPU_PLAN_CACHE_MB"):
        compiles(dense())


def test_the_command_shows_and_clears_only_plans(command, plans):  # noqa: F811
    assert command("cache --json").json == {"folder": str(plans), "plans": 0, "bytes": 0, "limit_bytes": 4 * 10**9}
    compiles(dense())
    others = {plans / "notes.txt", plans / f"{'0' * 32}.json"}
    for path in others:
        path.write_text("mine")
    assert command("cache").out.startswith("1 plan in ")
    assert command("cache clear --json").json["bytes"] == 0
    assert set(plans.iterdir()) == others
    (plans / store.file_name("0" * 32, "plan")).mkdir()
    assert_fails(command("cache clear"), "1 file", "cannot be deleted")


def test_a_large_file_that_changes_after_a_hit_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_LARGE_FILE_BYTES", 1)
    onnx.save(layers(batch="n"), path := tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    compiles(path, reference=dense())
    model = anygpu.load(path, "webgpu")
    overwrite(tmp_path / "weights.bin", b"other")
    with pytest.raises(anygpu.ModelError, match="has changed"):
        model(floats(5, 160))
