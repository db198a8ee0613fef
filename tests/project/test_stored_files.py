"""What users made with an earlier release opens whole. The folder's README says how each file was made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import command as command
from folders import TESTS
from onnx_models import assert_same, floats, run_onnxruntime
from PIL import Image

import anygpu
from anygpu.export import summary

STORED = TESTS / "stored" / "3564190"
MODEL = (STORED / "model.onnx").read_bytes()
FEEDS = {"x": floats(1, 3, 8, 8, seed=5)}

pytestmark = pytest.mark.filterwarnings("ignore::anygpu.AnygpuWarning")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def kernels_of(model):
    kernels = model.profile(FEEDS, runs=1).to_dict()["kernels"]
    return {f"{kernel['algorithm']}: {kernel['variant']}" for kernel in kernels}


def test_a_profile_opens_saves_in_every_form_and_compares_with_a_new_one(tmp_path):
    report, stored = anygpu.Report.load(STORED / "profile.json"), json.loads((STORED / "profile.json").read_bytes())
    assert report.to_dict() == stored
    for name in ("p.html", "p.trace.json", "p.txt"):
        report.save(tmp_path / name)
        assert "depthwise" in (tmp_path / name).read_text(encoding="utf-8")
    with anygpu.load(MODEL, "webgpu") as model:
        changes = report.compare(new := model.profile(FEEDS, runs=1)).to_dict()
    change = new.to_dict()["gpu_ms"] - stored["gpu_ms"]
    assert sum(row["change_ms"] for row in changes["kernels"]) == pytest.approx(change)


def test_every_tuning_result_is_used(tmp_path, monkeypatch, browser_limits):
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path))
    with anygpu.load(MODEL, browser_limits) as model:
        # The folder's name depends on the driver.
        folder = model.tune(FEEDS, seconds=1e-9).folder
    shutil.copytree(STORED / "tuning", folder, dirs_exist_ok=True)
    winners = {json.loads(data)["kernel"] for data in contents(STORED / "tuning").values()}
    with anygpu.load(MODEL, browser_limits) as tuned, anygpu.load(MODEL, browser_limits, tuned=False) as plain:
        assert len(winners) == 7 and kernels_of(tuned) == winners != kernels_of(plain)
        assert_same([tuned(FEEDS["x"])], run_onnxruntime(MODEL, FEEDS))


def test_an_export_is_served_and_runs_in_chromium(page):
    shutil.copytree(STORED / "export", page.folder / "stored")
    for worker in (False, True):
        (outputs,) = page.run("stored", FEEDS, worker=worker)
        assert_same([outputs["y"]], run_onnxruntime(MODEL, FEEDS))

    def read(example):
        example.wait_for_selector("body[data-finished]")
        return example.inner_text("body")

    assert "matches its stored result" in page.visit("stored/", read)


def test_an_export_is_summarised():
    found = summary(STORED / "export")
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": [1, 3, 8, 8]}]
    assert found["outputs"] == [{"name": "y", "dtype": "float32", "shape": [1, 10]}]
    assert found["backends"] == {name: {"weight_bytes": 3968, "shards": 1} for name in ("webgpu", "webgl")}
    assert {*found["files"], "anygpu-export.json"} == contents(STORED / "export").keys()


def test_a_new_export_replaces_an_old_one_and_spares_the_users_files(tmp_path):
    old = Path(shutil.copytree(STORED / "export", tmp_path / "old"))
    (old / "notes.txt").write_bytes(b"mine")
    with anygpu.load(MODEL, "numpy") as model:
        # With one backend, some of the old files have no successor.
        for folder in (old, tmp_path / "new"):
            model.export(folder, FEEDS, backends=["webgpu"])
    assert contents(old) == contents(tmp_path / "new") | {"notes.txt": b"mine"}


def test_a_killed_batch_goes_on_from_where_it_stopped(command, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    report = command("batch model.onnx inputs -o batch --mean 0.5 --std 0.25 --crop --json").json
    assert (report["already_done"], report["written"], report["failed"]) == (2, 2, [])
    before, after = contents(STORED / "batch"), contents(tmp_path / "batch")
    assert all(after[name] == before[name] for name in ("0.npy.npz", "1.png.npz"))
    assert [any(name.endswith(".part") for name in files) for files in (before, after)] == [True, False]
    for path in Path("inputs").iterdir():
        if path.suffix == ".npy":
            x = np.load(path)
        else:
            x = (np.asarray(Image.open(path), np.float32).transpose(2, 0, 1)[None] / 255 - 0.5) / 0.25
        with np.load(f"batch/{path.name}.npz") as result:
            assert_same([result["y"]], run_onnxruntime(MODEL, {"x": x}))
