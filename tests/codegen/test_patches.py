"""Seeded convolutions with few outputs, on each shape of patch."""

import numpy as np
import pytest
from onnx_models import build, node, run_onnxruntime
from plans import Runner


def layer(seed):
    """A convolution with an input and an epilogue to fuse. Gives the model, and feeds of two sizes."""
    random = np.random.default_rng(seed)
    inputs, outputs, height, width = map(int, random.integers([1, 1, 2, 1], [11, 11, 8, 7]))
    geometry = {name: random.choice([1, 1, 2], 2).tolist() for name in ("strides", "dilations")}
    sizes = random.integers([1, 14, 12], [3, 60, 70], (2, 3)).tolist()
    feeds = [{"x": random.standard_normal((n, inputs, h, w), np.float32)} for n, h, w in sizes]
    weights = {"w": random.standard_normal((outputs, inputs, height, width), np.float32) / 8, "one": np.float32(1)}
    nodes = [
        node("Add", "x one", "shifted"),
        node("Conv", "shifted w", "sum", pads=random.integers(0, 5, 4).tolist(), **geometry),
        node("Abs", "sum", "y"),
    ]
    return build(nodes, {"x": (np.float32, ["n", inputs, "h", "w"])}, ["y"], weights), feeds


def some_patch(seed):
    def choose(node, candidates):
        patches = [found for found in candidates if found.name.startswith("patch")] or candidates[:1]
        return patches[seed % len(patches)]

    return choose


@pytest.mark.parametrize("seed", range(18))
def test_a_patch_agrees_with_onnxruntime(seed):
    model, all_feeds = layer(seed)
    runner = Runner(model, choose=some_patch(seed))
    for feeds in all_feeds:
        assert any(step.kernel.startswith("patch") for step in runner.plan(feeds).steps)
        np.testing.assert_allclose(runner.run(feeds)[0], run_onnxruntime(model, feeds)[0], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_nan_reaches_only_the_windows_that_hold_it(seed):
    model, (feeds, _) = layer(seed)
    feeds["x"][0, -1, 6:8, 6:8] = np.nan
    got, wanted = Runner(model, choose=some_patch(seed)).run(feeds)[0], run_onnxruntime(model, feeds)[0]
    assert np.isnan(wanted).any()
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)
