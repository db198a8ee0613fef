"""The benchmark of language models, on its tiny twin and beside a stand-in for llama-bench."""

import json
import shutil
import subprocess
import sys

import pytest
from folders import ROOT

from benchmarks import page
from benchmarks.results import Results

# Prompt tokens, generated tokens, depth, and each round's tokens a second.
TESTS = [(32, 0, 0, [5, 7]), (0, 4, 0, [3]), (32, 0, 64, [99]), (0, 4, 64, [2, 1]), (32, 0, 0, [6]), (0, 4, 0, [4])]


def benchmark(*options):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.language", *options], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_quick_run_is_checked_and_takes_the_peers_best_rounds(tmp_path):
    facts = {"backends": "Vulkan", "gpu_info": "a card", "build_commit": "abc"}
    tests = [facts | dict(zip(("n_prompt", "n_gen", "n_depth", "samples_ts"), test)) for test in TESTS]
    program, saved = tmp_path / "llama-bench", tmp_path / "saved.json"
    program.write_text(f"#!/bin/sh\necho '{json.dumps(tests)}'\n")
    program.chmod(0o755)
    finished = benchmark("--quick", "--llama-bench", program, "--json", saved)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    (row,) = Results.load(saved).rows
    assert row.cells["llama.cpp"].figures == {"prompt": 7, "generating": 4, "deep": 2}
    assert row.figure("anygpu", name="deviation") < 1e-2
    assert row.figure("anygpu", name="plans") <= 3

    copy = tmp_path / "page.md"
    shutil.copy(ROOT / "docs/performance.md", copy)
    assert benchmark("--from-json", saved, "--page", copy).returncode == 0
    assert page.first_table(page.sections(copy)["language"])[0]["At depth: llama.cpp"] == "2"


def test_a_missing_llama_bench_is_named_at_once(tmp_path):
    assert "--llama-bench" in benchmark("--llama-bench", tmp_path / "absent").stderr.splitlines()[-1]
