"""Exports with declared sizes, in Chromium and on the command line."""

import json

import numpy as np
import pytest
from onnx_models import assert_same, build, floats, node, run_onnxruntime

import anygpu

MODEL = build([node("MatMul", "x w", "y")], {"x": (np.float32, ["batch", "length", 64])}, ["y"], {"w": floats(64, 64)})
EXAMPLE = {"x": floats(2, 5, 64)}
SIZES = {"batch": (1, 16), "length": (2, 256)}


@pytest.mark.parametrize("backend", ["webgpu", "webgl"])
def test_a_page_serves_its_ranges_and_refuses_the_rest(site, backend):
    name = site.export(MODEL, EXAMPLE, sizes=SIZES, backends=[backend])
    assert len(list((site.folder / name).glob("plan-*"))) > 1
    runs = [{"x": floats(*shape, 64)} for shape in [(1, 2), (9, 256), (16, 3), (17, 2), (3, 1), (1, 257)]]
    *served, many, short, long = site.run(name, *runs)
    for outputs, feeds in zip(served, runs):
        assert_same([outputs["y"]], run_onnxruntime(MODEL, feeds))
    assert "16 >= batch" in many and "length >= 2" in short and "256 >= length" in long


def first_plan(folder):
    plans = (json.loads(path.read_text()) for path in folder.glob("plan-*"))
    return next(plan for plan in plans if "model" in plan)


@pytest.mark.parametrize(
    ("loading", "exporting", "shape"),
    [
        ({"batch": 2}, {}, [2, "length", 64]),
        ({"batch": 2}, {"sizes": {}}, ["batch", "length", 64]),
        (None, {"sizes": {"batch": (0, 4)}, "dynamic": False}, ["batch", 5, 64]),
    ],
)
def test_which_dimensions_stay_open(tmp_path, loading, exporting, shape):
    anygpu.load(MODEL, "numpy", sizes=loading).export(tmp_path, EXAMPLE, ["webgpu"], **exporting)
    assert first_plan(tmp_path)["model"]["inputs"][0]["shape"] == shape


def test_the_example_must_lie_in_the_ranges(tmp_path):
    with pytest.raises(anygpu.InputError, match=r'"batch" = 2.*outside the ranges'):
        anygpu.load(MODEL, "numpy").export(tmp_path, EXAMPLE, sizes={"batch": (4, 8)})


def test_a_count_that_is_read_back_has_a_plan_for_none_too(site):
    model = build([node("NonZero", "x", "y")], {"x": (np.float32, ["n"])}, ["y"])
    runs = [{"x": np.float32(x)} for x in ([0, 0, 0], [1, 0, 2, 3], [0] * 20, [5] * 20)]
    for outputs, feeds in zip(site.run(site.export(model, runs[1], sizes={"n": (2, 20)}), *runs), runs):
        np.testing.assert_array_equal(outputs["y"], np.nonzero(feeds["x"]))
