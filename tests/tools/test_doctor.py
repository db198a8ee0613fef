"""`anygpu doctor` passes on a sound device, and names a kernel that is broken."""

import dataclasses
import getpass
import json
import platform
from pathlib import Path

import numpy as np
import pytest
from command_line import assert_fails
from command_line import command as command

from anygpu.codegen.target import GPU_CLASSES, Target
from anygpu.codegen.wgsl import kernels
from anygpu.codegen.wgsl.kernels.registry import FAMILIES, HALF_FAMILIES
from anygpu.compiler import compile_graph
from anygpu.profiling.ceilings import Ceilings
from anygpu.profiling.doctor import examination
from anygpu.profiling.doctor.check import Check
from anygpu.profiling.doctor.kernels import kernel_checks
from anygpu.runtime import select
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.tracing import examples_of, trace


@pytest.fixture
def only(monkeypatch):
    """Leaves the doctor the checks of these names, and nothing to measure."""

    def keep(*names):
        for listing in ("kernel_checks", "promise_checks"):
            kept = [check for check in getattr(examination, listing)() if check.name in names]
            monkeypatch.setattr(examination, listing, lambda kept=kept: kept)
        monkeypatch.setattr(examination, "ceilings", lambda engine: Ceilings(1e9, 1e9, 0.01))

    return keep


def break_kernel(monkeypatch, name, old, new):
    """As a faulty driver would: the shaders of the candidates whose names begin so are changed."""
    offer = kernels.candidates

    def broken(candidate):
        def build(task):
            launches = candidate.build(task)
            return [dataclasses.replace(launch, code=launch.code.replace(old, new)) for launch in launches]

        return dataclasses.replace(candidate, build=build) if candidate.name.startswith(name) else candidate

    monkeypatch.setattr(kernels, "candidates", lambda *given: list(map(broken, offer(*given))))


@pytest.mark.slow
def test_a_sound_device_passes_and_the_report_holds_nothing_private(command):
    outcome = command("doctor --seconds 0 --json")
    report, device = outcome.json, select("webgpu")
    assert report["ok"] and report["device"]["name"] == device.name and report["ceilings"]["flops_per_s"] > 0
    assert len(report["checks"]) > 40 and report["untried"] > 40
    private = [str(Path.home()), str(Path.cwd()), f'"{platform.node()}"', f'"{getpass.getuser()}"', device.uuid]
    assert [text for text in private if text and text in outcome.out] == []


def test_every_family_has_a_check(dawn):
    reached, in_half = set(), set()
    for check in kernel_checks():
        engine = GpuEngine(check, dawn)
        feeds = {name: engine.upload(x) if check.is_on_device else x for name, x in check.feeds.items()}
        traced = engine.trace(examples_of(feeds), check.names)
        for group in compile_graph(traced.graph, traced.signature, engine.target, precision=check.precision).groups:
            (in_half if group.may_round else reached).add(type(group.root.primitive))
    assert set(FAMILIES) - reached == set(HALF_FAMILIES) - in_half == set()


@pytest.mark.parametrize("gpu", GPU_CLASSES)
def test_each_class_of_gpu_has_its_joined_convolutions_checked(gpu):
    (check,) = (check for check in kernel_checks() if check.name == "separable convolution")
    traced = trace(check, examples_of(check.feeds), check.names, ())
    (group,) = compile_graph(traced.graph, traced.signature, Target().suited_to(GPU_CLASSES[gpu])).groups
    assert group.depthwise is not None


def test_a_broken_default_kernel_is_named(command, monkeypatch, only):
    only("elementwise", "running sum")
    assert "All 3 checks passed" in command("doctor").out
    break_kernel(monkeypatch, "scan", "other < thread", "other <= thread")
    outcome = command("doctor")
    (failure,) = (line for line in outcome.out.splitlines() if line.startswith("FAILED"))
    assert outcome.status == 1 and failure.startswith("FAILED running sum, with [scan: 256 threads a row]: the result")
    assert "1 of 3 checks failed" in outcome.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [("a.y < b.y", "a.y > b.y", "is wrong in"), ("fn better", "fn worse", "better")],
    ids=["wrong", "refused"],
)
def test_a_broken_kernel_that_is_not_the_default_is_named(command, monkeypatch, only, old, new, problem):
    only("elementwise", "top-k")
    break_kernel(monkeypatch, "bitonic top-k", old, new)
    outcome = command("doctor --seconds 9999 --json")
    passed, failed, _ = json.loads(outcome.out)["checks"]
    assert outcome.status == 1 and passed["ok"] and len(failed["kernels"]) > len(failed["failures"]) > 0
    assert all(x["kernels"][0].startswith("bitonic top-k") and problem in x["problem"] for x in failed["failures"])


def test_a_broken_promise_is_named(command, monkeypatch, only):
    only("elementwise", "rounding goes to even")
    break_kernel(monkeypatch, "pointwise", "round(", "floor(0.5 + ")
    assert "FAILED rounding goes to even, with [pointwise]" in command("doctor").out


@pytest.mark.parametrize("got", [[1, np.nan], [1, np.inf], [1, 2.001], [1], [np.nan, np.nan]])
def test_what_counts_as_wrong(got):
    check, right = Check("", None, []), np.float32([1, 2])
    assert check.judged([right + np.float32(1e-6)], [right])[1] == ""
    assert check.judged([np.float32(got)], [right])[1] != ""


def test_numpy_is_no_device_to_check(command):
    assert_fails(command("doctor -d numpy"), "no adapter to check")
