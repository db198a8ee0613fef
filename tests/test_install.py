"""Installed outside the checkout, anygpu runs a model. Its dependencies come from the test environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).resolve().parent.parent
MODEL = '<ir_version: 9, opset_import: ["": 17]> square (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }'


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


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_the_installed_command_runs_a_model(package, tmp_path):
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(tmp_path))
    shutil.rmtree(tmp_path / "project", ignore_errors=True)
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "square.onnx")
    np.save(tmp_path / "x.npy", np.array([[1, 2], [3, 4]], np.float32))
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}

    imported = run(sys.executable, "-c", "import anygpu; print(anygpu.__file__)", **outside)
    run(site / "bin" / "anygpu", "run", "square.onnx", "x.npy", "--device", "webgpu", "-o", "y.npy", **outside)

    assert Path(imported.strip()).is_relative_to(site)
    assert (site / "anygpu" / "py.typed").exists()
    assert np.load(tmp_path / "y.npy").tolist() == [[7, 10], [15, 22]]
