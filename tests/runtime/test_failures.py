"""A driver that really reports a lost device, or a lack of memory."""

import json
import os
import re
import subprocess
import sys

import pytest
import stand_in
from folders import HELPERS

pytestmark = pytest.mark.slow
# An integrated GPU's staging buffers lie in the host's memory, and a discrete one's are mapped.
either_kind = pytest.mark.parametrize("as_discrete", ["", "1"], ids=["integrated", "discrete"])


@pytest.fixture(scope="module")
def attempt(tmp_path_factory):
    driver = stand_in.build(tmp_path_factory.mktemp("driver"))

    def attempt(*arguments, as_discrete="", survives=True):
        command = [sys.executable, HELPERS / "failures.py", *map(str, arguments)]
        variables = os.environ | driver | {"AS_DISCRETE": as_discrete, "RUST_BACKTRACE": "0"}
        ended = subprocess.run(command, capture_output=True, text=True, timeout=900, env=variables)
        assert (ended.returncode == 0 and "Exception ignored" not in ended.stderr) == survives, ended.stderr[-3000:]
        return ended

    return attempt


@either_kind
def test_a_loss_at_any_point_gives_a_right_result_or_an_error(attempt, as_discrete):
    ended = attempt("at_random", "dawn", 50, len(as_discrete), *stand_in.LOSSES, as_discrete=as_discrete)
    outcomes = json.loads(ended.stdout)
    assert sum(outcomes.values()) == 50 and outcomes["error"] > 25


@either_kind
def test_so_does_a_lack_of_memory(attempt, as_discrete):
    ended = attempt("at_random", "dawn", 15, len(as_discrete), *stand_in.SHORTAGES, as_discrete=as_discrete)
    assert json.loads(ended.stdout)["error"] > 5


@pytest.mark.parametrize("library", ["dawn", "wgpu"])
def test_a_model_goes_on_after_a_buffer_found_no_room(attempt, library):
    attempt("full", library, as_discrete="1")


def test_a_load_finds_a_loss_that_nothing_has_noticed_and_frees_that_device(attempt):
    attempt("lost_while_idle", "dawn")


@pytest.mark.parametrize(
    ("fault", "function"),
    [("before a submission", "wgpuQueueSubmit"), ("in a query", "wgpuQueueSubmit|wgpuDevicePoll")],
)
def test_wgpu_aborts_where_the_manual_says(attempt, fault, function):
    assert re.search(f"Error in ({function})", attempt("once", "wgpu", fault, survives=False).stderr)
