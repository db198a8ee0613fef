"""Installed outside the checkout, anygpu runs models. Its dependencies come from the test environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from folders import ROOT

from benchmarks.long_graphs import KINDS
from benchmarks.scaling import FEEDS, deviation

pytestmark = pytest.mark.slow

MODEL = '<ir_version: 9, opset_import: ["": 17]> square (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }'
# Without wgpu and wgpudawn, no device can have been opened.
HEAVY = {"wgpu", "wgpudawn", "onnx", "tflite", "PIL", "huggingface_hub", "typer", "ray", "ssl", "http.client"}
FIRST_STEPS = """
import json, sys, threading
import anygpu, numpy

found = {"file": anygpu.__file__, "imported": list(sys.modules), "threads": threading.active_count()}
feeds = dict(numpy.load("feeds.npz"))
models = [anygpu.load(path, "webgpu") for path in sys.argv[1:]]
models[0].export("exported", feeds)
print(json.dumps(found | {"results": [model(feeds["x"]).tolist() for model in models]}))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", project_copy(folder))
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel


def git_url(folder):
    project = project_copy(folder)
    # Neither the developer's settings nor a hook's GIT_DIR may reach this repository.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    variables.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message", "Copy"]):
        run("git", *arguments, cwd=project, env=variables)
    return f"git+{project.as_uri()}"


def project_copy(folder):
    """The working tree and not the last commit, so that the test sees uncommitted changes."""
    project = folder / "project"
    shutil.copytree(ROOT / "src", project / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    return project


def installed(package, folder):
    """The folder that holds it, and the options with which `run` uses it."""
    site = folder / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(folder))
    shutil.rmtree(folder / "project", ignore_errors=True)
    return site, {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(site)}}


def test_the_wheel_runs_each_format_and_exports(tmp_path):
    site, outside = installed(built_wheel, tmp_path)
    paths = [KINDS[kind](8, tmp_path) for kind in ("perceptron", "perceptron-tfjs", "perceptron-tflite")]
    np.savez(tmp_path / "feeds.npz", **FEEDS)

    found = json.loads(run(sys.executable, "-c", FIRST_STEPS, *paths, **outside))

    assert Path(found["file"]).is_relative_to(site)
    assert (site / "anygpu" / "py.typed").exists()
    assert HEAVY.isdisjoint(found["imported"]) and found["threads"] == 1
    assert [deviation([np.float32(y)], paths[0]) < 1e-5 for y in found["results"]] == [True] * 3
    written = {path.name for path in (tmp_path / "exported").iterdir()}
    assert written >= {"model.js", "model.d.ts", "runtime-webgpu.js", "runtime-webgl.js", "index.html"}


def test_the_command_installed_from_git_runs_a_model(tmp_path):
    site, outside = installed(git_url, tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "square.onnx")
    np.save(tmp_path / "x.npy", np.array([[1, 2], [3, 4]], np.float32))

    run(site / "bin" / "anygpu", "run", "square.onnx", "x.npy", "--device", "webgpu", "-o", "y.npy", **outside)

    assert (site / "anygpu" / "py.typed").exists()
    assert np.load(tmp_path / "y.npy").tolist() == [[7, 10], [15, 22]]
