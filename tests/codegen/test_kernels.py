"""Every kernel candidate, whichever one an adapter would pick: right in wgpu, and accepted by Chromium."""

# ruff: noqa: E501

import dataclasses
import re

import numpy as np
import pytest
from onnx_models import Stored, build, floats, integers, node, run_onnxruntime, single_operator
from plans import Runner, plan_of

import anygpu
from anygpu.codegen.target import Target


def attention(heads, queries, keys, depth, width, masked):
    feeds = {"q": floats(heads, queries, depth), "k": floats(heads, depth, keys), "v": floats(heads, keys, width)}
    nodes = [node("MatMul", "q k", "raw"), node("Mul", "raw scale", "scaled")]
    if masked:
        feeds |= {"keep": integers(0, 4, queries, keys) > 0, "bias": floats(heads, 1, keys)}
        nodes += [node("Where", "keep scaled low", "kept"), node("Add", "kept bias", "scores")]
    nodes += [node("Softmax", "scores" if masked else "scaled", "weights"), node("MatMul", "weights v", "y")]
    return build(nodes, feeds, ["y"], {"scale": 0.3, "low": -np.inf}), feeds


def conv(op_type, x, w, **attributes):
    return single_operator(op_type, floats(*x), Stored(floats(*w) / 4), **attributes)


def layer(op_type, gates, units, outputs, **attributes):
    weights = [Stored(floats(2, gates * units, size) / 6) for size in (5, units)]
    operands = [
        floats(7, 3, 5),
        *weights,
        Stored(floats(2, 2 * gates * units)),
        np.int32([7, 2, 5]),
        floats(2, 3, units),
    ]
    return single_operator(
        op_type, *operands, outputs=outputs, hidden_size=units, direction="bidirectional", **attributes
    )


def ties(*shape):
    return integers(-20, 20, *shape).astype(np.float32)


# Sizes are odd, so that every edge test matters. Of the tilings, which families share, a case takes each nth.
CASES = {
    "matmul": (lambda: single_operator("MatMul", floats(37, 139), Stored(floats(139, 22) / 8)), 1),
    "matmul, deep": (lambda: single_operator("MatMul", floats(2, 3, 2100), floats(2, 2100, 8) / 32), 11),
    "matmul, integers": (lambda: single_operator("MatMul", integers(-9, 9, 9, 33), integers(-9, 9, 33, 5)), 13),
    "conv": (lambda: conv("Conv", (2, 8, 9, 7), (12, 8, 3, 2), strides=[2, 1], pads=[1, 0, 1, 1]), 9),
    "conv, grouped": (lambda: conv("Conv", (1, 6, 7, 9), (10, 3, 2, 3), group=2, dilations=[2, 1], pads=[1] * 4), 15),
    "conv, 3 by 3": (lambda: single_operator("Conv", floats(2, 33, 7, 6), Stored(floats(35, 33, 3, 3) / 32), pads=[1, 2, 0, 1]), 41),
    "conv, patches": (lambda: conv("Conv", (2, 3, 29, 37), (5, 3, 5, 4), pads=[2, 1, 0, 3], dilations=[1, 2]), 83),
    "conv, wide": (lambda: conv("Conv", (1, 3, 40), (2, 3, 26), pads=[4, 3]), 41),
    "conv, 3-D": (lambda: conv("Conv", (1, 5, 4, 5, 6), (4, 5, 2, 3, 2), pads=[1, 0, 1] * 2), 41),
    "depthwise": (lambda: conv("Conv", (2, 8, 7, 9), (8, 1, 3, 3), group=8, strides=[1, 2], pads=[1] * 4), 41),
    "depthwise, multiplied": (lambda: conv("Conv", (1, 3, 8, 15), (6, 1, 3, 13), group=3), 41),
    "transposed": (lambda: conv("ConvTranspose", (1, 12, 4, 5), (12, 6, 3, 4), strides=[2, 3], pads=[1, 0, 0, 2]), 9),
    "transposed, sparse": (lambda: conv("ConvTranspose", (2, 6, 5), (6, 2, 2), strides=[4], dilations=[2], group=2), 15),
    "transposed, deep": (lambda: conv("ConvTranspose", (2, 34, 5, 4), (34, 3, 4, 5), strides=[2, 3], pads=[1, 2, 0, 1]), 41),
    "transposed, depthwise": (lambda: conv("ConvTranspose", (1, 8, 5, 4), (8, 1, 3, 4), strides=[2, 2], group=8, output_padding=[1, 0]), 41),
    "conv, odd channels": (lambda: conv("Conv", (1, 34, 6, 5), (10, 17, 3, 2), group=2, pads=[1, 0, 1, 1]), 41),
    "max pool": (lambda: single_operator("MaxPool", floats(1, 5, 9, 8), kernel_shape=[3, 2], strides=[2, 1]), 1),
    "average pool": (lambda: single_operator("AveragePool", floats(1, 4, 20, 19), kernel_shape=[9, 13], pads=[2] * 4), 1),
    "attention": (lambda: attention(2, 37, 70, 16, 16, masked=False), 1),
    "attention, masked": (lambda: attention(2, 5, 131, 6, 7, masked=True), 5),
    "softmax, rows": (lambda: single_operator("Softmax", floats(3, 4099) * 4), 1),
    "softmax, columns": (lambda: single_operator("LogSoftmax", floats(2, 1100, 7), axis=1), 1),
    "layer norm": (lambda: single_operator("LayerNormalization", floats(5, 4400) + 9, Stored(floats(4400))), 1),
    "RMS norm": (lambda: single_operator("RMSNormalization", floats(7, 30), Stored(floats(30)), opset=23), 1),
    "mean": (lambda: single_operator("ReduceMean", floats(33, 3, 41, 5), Stored([0, 2])), 1),
    "max": (lambda: single_operator("ReduceMax", integers(-9999, 0, 2, 4101), Stored([1])), 1),
    "argmin": (lambda: single_operator("ArgMin", ties(3, 4203), axis=1), 1),
    "argmax, columns": (lambda: single_operator("ArgMax", ties(1203, 3), axis=0), 1),
    "scan": (lambda: single_operator("CumSum", integers(-5, 6, 3, 5001), Stored(1)), 1),
    "top-k": (lambda: single_operator("TopK", ties(2, 1001), Stored([37]), outputs=2), 1),
    "top-k, large k": (lambda: single_operator("TopK", ties(2, 2303), Stored([300]), outputs=2, largest=0), 1),
    "LSTM": (lambda: layer("LSTM", 4, 37, outputs=3), 1),
    "GRU": (lambda: layer("GRU", 3, 19, outputs=2), 1),
    "scatter": (lambda: single_operator("ScatterND", floats(4, 3), integers(-4, 4, 9, 1), floats(9, 3), reduction="add"), 1),
}  # fmt: skip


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
@pytest.mark.parametrize("where", ["opengl", "browser limits"])
def test_default_kernels_on_other_targets(case, where, browser_limits):
    model, feeds = CASES[case][0]()
    runner = Runner(model, browser_limits if where == "browser limits" else where)
    for got, wanted in zip(runner.run(feeds), run_onnxruntime(model, feeds)):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)


def test_the_software_adapters_large_tiles():
    model, feeds = single_operator("MatMul", floats(515, 1023), Stored(floats(1023, 517) / 32))
    with anygpu.load(model, device="webgpu") as loaded:
        np.testing.assert_allclose(loaded(feeds["x0"]), run_onnxruntime(model, feeds)[0], rtol=2e-5, atol=2e-5)
