"""Every kernel candidate, whichever one an adapter would pick: right in wgpu, and accepted by Chromium."""

import dataclasses
import re

import numpy as np
import pytest
from kernel_cases import CASES
from onnx_models import Stored, floats, run_onnxruntime, single_operator
from plans import Runner, plan_of

import anygpu
from anygpu.codegen.target import Target

pytestmark = pytest.mark.slow


def candidate_names(case, target):
    """One name for each shape of kernel. A split one stands for the other numbers of splits."""
    make, every = CASES[case]
    offered = []
    plan_of(*make(), target, lambda node, candidates: offered.append(candidates) or candidates[0])
    # A recurrent layer has a product before it, with more candidates than its own.
    offered = [found for found in offered if found[0].name.startswith("recurrent")] or offered
    names = [candidate.name for candidate in max(offered, key=len)]
    is_tiling = re.compile(r"(matmul|implicit GEMM|by phase|by columns|streaming attention):").match
    plain, tilings = [name for name in names if not is_tiling(name)], sorted(filter(is_tiling, names))
    whole, split = ([name for name in tilings if ("splits" in name) == wanted] for wanted in (False, True))
    return plain + whole[::every] + split[:: max(2 * every, 7)]


def chooser(name):
    return lambda node, candidates: next((found for found in candidates if found.name == name), candidates[0])


@pytest.mark.parametrize("case", CASES)
def test_every_candidate_agrees_with_onnxruntime(case):
    model, feeds = CASES[case][0]()
    expected = run_onnxruntime(model, feeds)
    for name in candidate_names(case, Runner(model).engine.target):
        runner = Runner(model, choose=chooser(name))
        assert name in [step.kernel for step in runner.plan(feeds).steps]
        for got, wanted in zip(runner.run(feeds), expected):
            np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_every_candidate_compiles_in_chromium(case, chromium):
    model, feeds = CASES[case][0]()
    symbolic = [{name: (array.shape[0] + 1, *array.shape[1:]) for name, array in feeds.items()}]
    shaders = list(plan_of(model, feeds, earlier=symbolic).shaders)
    for name in candidate_names(case, Target(is_software=True)):
        shaders += plan_of(model, feeds, Target(is_software=True), chooser(name)).shaders
    assert chromium.problems(shaders) == []


def test_tilings_beyond_browser_limits_are_valid_wgsl_in_chromium(chromium):
    """A browser grants more workgroup memory on request, so that is all that it may object to."""
    roomy = dataclasses.replace(Target(), workgroup_bytes=48 << 10)
    shaders = []
    for case in ("matmul", "attention"):
        for name in set(candidate_names(case, roomy)) - set(candidate_names(case, Target())):
            shaders += plan_of(*CASES[case][0](), roomy, chooser(name)).shaders
    assert [problem for problem in chromium.problems(shaders) if "workgroup storage" not in problem] == []


def test_chromium_does_refuse_what_wgpu_accepts(chromium):
    infinite = "// sample\n@compute @workgroup_size(1) fn main() { let x = bitcast<f32>(0x7f800000u); }"
    assert len(chromium.problems([infinite])) == 1


@pytest.mark.parametrize(
    ("declarations", "threads", "limit"),
    [
        ("var<workgroup> tile: array<f32, 4100>;", 1, "workgroup storage"),
        ("", 257, "size"),
        ("".join(f"@group(0) @binding({i}) var<storage, read> input{i}: array<f32>;" for i in range(9)), 1, "buffers"),
    ],
    ids=["memory", "threads", "buffers"],
)
def test_chromium_does_refuse_what_passes_its_limits(chromium, declarations, threads, limit):
    (problem,) = chromium.problems([f"// sample\n{declarations}\n@compute @workgroup_size({threads}) fn main() {{}}"])
    assert limit in problem


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("where", ["wgpu", "opengl", "browser limits"])
def test_default_kernels_on_other_targets(case, where, browser_limits):
    model, feeds = CASES[case][0]()
    runner = Runner(model, browser_limits if where == "browser limits" else where)
    for got, wanted in zip(runner.run(feeds), run_onnxruntime(model, feeds)):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)


def test_the_software_adapters_large_tiles():
    model, feeds = single_operator("MatMul", floats(515, 1023), Stored(floats(1023, 517) / 32))
    with anygpu.load(model, device="webgpu") as loaded:
        np.testing.assert_allclose(loaded(feeds["x0"]), run_onnxruntime(model, feeds)[0], rtol=2e-5, atol=2e-5)
