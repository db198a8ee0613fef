"""The kernels on matrix units, against ONNX Runtime. Operands fit float16 exactly, so only the sums may differ."""

import dataclasses

import numpy as np
import pytest
from onnx_models import Stored, build, floats, integers, node, run_onnxruntime, single_operator
from plans import Runner

import anygpu
from anygpu.codegen.target import MatrixShape
from anygpu.graph.precision import HALF


def halves(*shape, seed=0):
    return np.round(floats(*shape, seed=seed) * 32) / 32


def conv(op_type, x, w, **attributes):
    return single_operator(op_type, halves(*x), Stored(halves(*w)), **attributes)


def layers(first, second):
    """The tensor between them is stored in float16, which holds its small integers exactly."""
    feeds = {"x": integers(-2, 3, *first, dtype=np.float32)}
    weights = {
        "w": integers(-1, 2, first[-1], second[0], dtype=np.float32),
        "v": halves(*second),
        "b": halves(second[1]),
    }
    nodes = [node("MatMul", "x w", "p"), node("Relu", "p", "r"), node("MatMul", "r v", "q"), node("Add", "q b", "y")]
    return build(nodes, feeds, ["y"], weights), feeds


def residual(rows, depth, columns):
    feeds = {"x": halves(rows, depth), "r": halves(rows, columns, seed=1)}
    return build(
        [node("MatMul", "x w", "p"), node("Add", "p r", "y")], feeds, ["y"], {"w": halves(depth, columns)}
    ), feeds


def attention(heads, queries, keys, depth, width, masked=False, rising=False):
    feeds = {
        "q": halves(heads, queries, depth),
        "k": halves(heads, keys, depth, seed=1),
        "v": halves(heads, keys, width, seed=2),
    }
    if rising:
        # The maximum then has to catch up again and again.
        feeds["q"][..., 0], feeds["k"][..., 0] = 2, np.arange(keys)
    nodes = [
        node("Transpose", "k", "t", perm=[0, 2, 1]),
        node("MatMul", "q t", "raw"),
        node("Mul", "raw scale", "scaled"),
    ]
    if masked:
        feeds |= {"keep": integers(0, 4, queries, keys) > 0, "bias": floats(heads, 1, keys)}
        feeds["keep"][0, :-1], feeds["keep"][0, -1] = False, True
        nodes += [node("Where", "keep scaled low", "kept"), node("Add", "kept bias", "scores")]
    nodes += [node("Softmax", "scores" if masked else "scaled", "weights"), node("MatMul", "weights v", "y")]
    return build(nodes, feeds, ["y"], {"scale": 0.25, "low": -np.inf}), feeds


# Of the tilings, which the products share, a case takes each nth.
CASES = {
    "matmul": (lambda: layers((2, 37, 24), (136, 43)), 1),
    "matmul, residual": (lambda: residual(37, 24, 44), 2),
    "matmul, odd residual": (lambda: residual(70, 72, 19), 5),
    "matmul, odd depth": (lambda: single_operator("MatMul", halves(37, 139), Stored(halves(139, 22))), 5),
    "matmul of two inputs": (lambda: single_operator("MatMul", halves(2, 19, 45), halves(2, 45, 27)), 5),
    "matmul, constant first": (lambda: single_operator("MatMul", Stored(halves(33, 20)), halves(3, 20, 16)), 7),
    "matmul, transposed": (lambda: single_operator("Gemm", halves(40, 21), halves(18, 40), transA=1, transB=1), 7),
    "conv": (lambda: conv("Conv", (2, 16, 9, 7), (24, 16, 3, 2), strides=[2, 1], pads=[1, 0, 1, 1]), 5),
    "conv, three channels": (lambda: conv("Conv", (1, 3, 17, 15), (20, 3, 5, 5), strides=[2, 2], pads=[2] * 4), 5),
    "conv, odd channels": (lambda: conv("Conv", (1, 19, 6, 7), (17, 19, 3, 3), dilations=[1, 2], pads=[1] * 4), 7),
    "conv, grouped": (lambda: conv("Conv", (1, 34, 6, 5), (36, 17, 3, 2), group=2, pads=[1, 0, 1, 1]), 7),
    "conv, 3-D": (lambda: conv("Conv", (1, 8, 4, 5, 6), (16, 8, 2, 3, 2), pads=[1, 0, 1] * 2), 11),
    "transposed": (lambda: conv("ConvTranspose", (1, 20, 4, 5), (20, 18, 3, 4), strides=[2, 3], pads=[1, 0, 0, 2]), 5),
    "attention": (lambda: attention(2, 37, 70, 16, 16), 1),
    "attention, masked": (lambda: attention(2, 21, 131, 20, 27, masked=True), 3),
    "attention, rising": (lambda: attention(1, 18, 150, 16, 40, rising=True), 3),
    "attention, wide": (lambda: attention(1, 17, 33, 80, 72), 5),
}  # fmt: skip


def runner_of(model, device, choose):
    runner = Runner(model, device, choose, HALF)
    # The large tilings take a software adapter minutes to compile.
    runner.engine.target = dataclasses.replace(runner.engine.target, is_software=not device.is_hardware)
    return runner


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_candidate_agrees_with_onnxruntime(case, dawn):
    (model, feeds), offered = CASES[case][0](), []
    runner_of(model, dawn, lambda node, candidates: offered.append(candidates) or candidates[0]).plan(feeds)
    names = sorted(found.name for found in offered[-1] if "matrix units" in found.name)
    whole, split = ([name for name in names if ("splits" in name) == wanted] for wanted in (False, True))
    (expected,), every = run_onnxruntime(model, feeds), CASES[case][1] if dawn.is_hardware else 1
    assert whole
    for name in whole[::every] + split[:: 4 * every]:
        runner = runner_of(
            model, dawn, lambda node, found, name=name: next((x for x in found if x.name == name), found[0])
        )
        # Attention rounds its weights to float16.
        np.testing.assert_allclose(
            runner.run(feeds)[0], expected, 1e-6, 2e-3 if "attention" in case else 0, err_msg=name
        )
        assert name in [step.kernel for step in runner.plan(feeds).steps]


@pytest.mark.slow
def test_one_plan_serves_other_sizes(dawn):
    nodes = [node("MatMul", "x w", "q"), node("Transpose", "q", "k", perm=[0, 2, 1]), node("MatMul", "q k", "s")]
    nodes += [node("Softmax", "s", "p"), node("MatMul", "p q", "a"), node("MatMul", "a v", "y")]
    weights = {"w": floats(128, 64) / 32, "v": floats(64, 96)}
    model = build(nodes, {"x": (np.float32, ["batch", "length", 128])}, ["y"], weights)
    with anygpu.load(model, dawn, precision="f16") as loaded:
        for feeds in ({"x": floats(*shape, 128)} for shape in ((2, 40), (3, 70), (1, 1), (2, 33))):
            np.testing.assert_allclose(loaded.run(feeds)["y"], run_onnxruntime(model, feeds)[0], atol=0.02)


@pytest.mark.parametrize("shape", [(16, 16, 16, 32), (16, 8, 16, 32), (8, 8, 8, 32), (8, 16, 16, 16), (16, 16, 16, 64)])
@pytest.mark.parametrize("case", ["matmul", "conv", "attention"])
def test_the_matrix_shape_comes_from_the_target(case, shape, dawn):
    (model, feeds), (rows, columns, depth, _) = CASES[case][0](), shape
    runner = Runner(model, dawn, lambda node, found: next(x for x in found if "matrix units" in x.name), HALF)
    runner.engine.target = dataclasses.replace(runner.engine.target, matrix_shapes=(MatrixShape("f16", *shape),))
    code = runner.compiled(feeds).shaders[-1]
    assert f"subgroup_matrix_left<f16, {depth}, {rows}>" in code and f"result<f32, {columns}, {rows}>" in code
