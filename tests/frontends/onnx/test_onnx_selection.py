"""Operators whose shapes or branches depend on values that the GPU computes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import (
    Stored,
    assert_same,
    build,
    check_operator,
    floats,
    graph,
    node,
    run_onnxruntime,
    single_operator,
)

import anygpu


def check_runs(device, model, runs):
    with anygpu.load(model, device=device) as loaded:
        for feeds in runs:
            assert_same(list(loaded.run(feeds).values()), run_onnxruntime(model, feeds))


def detections(seed, batch=2, classes=3, count=70):
    random = np.random.default_rng(seed)
    boxes = random.integers(1, 9, (batch, count, 4)).astype(np.float32)
    return boxes, random.permutation(batch * classes * count).reshape(batch, classes, count).astype(np.float32)


def test_nonzero(device):
    model, _ = single_operator("NonZero", floats(5, 4, 6))
    check_runs(device, model, [{"x0": np.maximum(floats(5, 4, 6), least) - least} for least in (0, 1, 9)])


@pytest.mark.parametrize("x", [[3, 0, 1], [[False, True]], np.zeros((2, 0), np.float32), [np.nan, -0.0]])
def test_nonzero_of_small_inputs(x):
    check_operator("numpy", "NonZero", x)


def test_suppression(device):
    limits = Stored([5]), Stored([0.5]), Stored([390.0])
    model, _ = single_operator("NonMaxSuppression", *detections(0), *limits)
    check_runs(device, model, [dict(zip(("x0", "x1"), detections(seed))) for seed in range(3)])


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize("limits", [(), ([4],), ([2**62], [0.25]), ([9], [0.5], [1e6]), ([9], None, [100.0])])
def test_suppression_settings(limits, center_point_box):
    check_operator("numpy", "NonMaxSuppression", *detections(1), *limits, center_point_box=center_point_box)


@pytest.mark.parametrize("otherwise", [node("Abs", "x", "b"), node("Transpose", "x", "b")], ids=["alike", "unlike"])
def test_a_branch_on_a_computed_value(device, otherwise):
    branches = {"then_branch": graph([node("Neg", "x", "a")], {}, ["a"]), "else_branch": graph([otherwise], {}, ["b"])}
    nodes = [node("ReduceSum", "x", "sum"), node("Greater", "sum zero", "flag"), node("If", "flag", "y", **branches)]
    x = floats(10, 12)
    check_runs(device, build(nodes, {"x": x}, ["y"], {"zero": 0.0}), [{"x": x}, {"x": -x}, {"x": 2 * x}])
