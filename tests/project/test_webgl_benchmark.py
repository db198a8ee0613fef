"""The WebGL benchmark's command, in the form that needs no TensorFlow.js."""

import shutil
import subprocess
import sys

import pytest

from benchmarks import command, page

pytestmark = pytest.mark.slow


def benchmark(*arguments):
    subprocess.run([sys.executable, "-m", "benchmarks.webgl", *arguments], cwd=command.BUILD.parent, check=True)


def test_saved_gpu_times_reach_the_page(tmp_path):
    saved, copy = tmp_path / "results.json", tmp_path / "performance.md"
    shutil.copy(command.BUILD.parent / "docs/performance.md", copy)
    before = page.sections(copy)
    benchmark("--egl", "--quick", "--only", "convT_hand_8", "conv9_4to3", "--json", saved)
    benchmark("--from-json", saved, "--page", copy)
    after = page.sections(copy)
    lines = page.first_table(after.pop("webgl-egl"))
    assert [line["Case"] for line in lines] == ["convT_hand_8", "conv9_4to3"]
    assert all(float(line["GPU µs"]) > 0 for line in lines)
    assert after.items() < before.items()
