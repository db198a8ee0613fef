"""`y[mask] = f(x[mask])` needs no read-back, and every other use of a mask's count still gets one."""

import numpy as np
import pytest
from onnx_models import assert_same, build, floats, integers, node, run_onnxruntime

import anygpu

SELECT = [
    node("Greater", "key zero", "mask"),
    node("NonZero", "mask", "columns"),
    node("Transpose", "columns", "places"),
    node("GatherND", "x places", "rows"),
    node("Shape", "rows", "count", end=1),
]
WEIGHTS = {"zero": 0.0, "none": [0], "one": [1], "last": [-1], "w": floats(4, 4), "table": floats(3, 4), "step": 1}
# Each makes "new" from "rows", and says whether it needs the count.
MIDDLES = {
    "arithmetic": ([node("MatMul", "rows w", "mixed"), node("Softmax", "mixed", "new")], False),
    "lookup": ([node("GatherND", "ids places", "chosen"), node("Gather", "table chosen", "new")], False),
    "other rows": ([node("GatherND", "ids places", "chosen"), node("Gather", "rows chosen", "new")], False),
    "a column assigned": (
        [
            node("Squeeze", "count", "length"),
            node("Sub", "length length", "origin"),
            node("Range", "origin length step", "numbers"),
            node("Unsqueeze", "numbers one", "first"),
            node("Expand", "one count", "flat"),
            node("Unsqueeze", "flat one", "second"),
            node("Concat", "first second", "cells", axis=1),
            node("ReduceSum", "rows one", "sums", keepdims=0),
            node("ScatterND", "rows cells sums", "new"),
        ],
        False,
    ),
    "sum of rows": ([node("ReduceSum", "rows none", "total"), node("Add", "rows total", "new")], True),
    "softmax of rows": ([node("Softmax", "rows", "new", axis=0)], True),
    "reversed": ([node("Slice", "rows last far none last", "new")], True),
    "count as data": ([node("Cast", "count", "factor", to=1), node("Mul", "rows factor", "new")], True),
}


def model_of(nodes, outputs=("y",)):
    inputs = {"key": (np.float32, ["n", 40]), "x": (np.float32, ["n", 40, 4]), "ids": (np.int64, ["n", 40])}
    return build([*SELECT, *nodes], inputs, list(outputs), WEIGHTS | {"far": [-(2**40)]})


def feeds_of(rows, shift):
    key = floats(rows, 40) + np.float32(shift)
    # Outside the mask the ids are out of range, which must go unnoticed.
    return {"key": key, "x": floats(rows, 40, 4), "ids": np.where(key > 0, integers(-3, 3, rows, 40), 77)}


@pytest.mark.parametrize("case", MIDDLES)
def test_rows_that_go_back_under_their_mask(case, device):
    nodes, needs_count = MIDDLES[case]
    model = model_of([*nodes, node("ScatterND", "x places new", "y")])
    with anygpu.load(model, device=device) as loaded:
        for rows, shift in [(2, 0), (3, 9), (4, -1)] + [(3, -9)] * (case in ("arithmetic", "lookup")):
            feeds = feeds_of(rows, shift)
            assert_same(list(loaded.run(feeds).values()), run_onnxruntime(model, feeds))
        if device != "numpy":
            assert loaded.statistics(feeds).read_backs == needs_count


def test_a_count_that_is_compared_may_be_zero():
    nodes = [node("Greater", "count none", "any"), node("ScatterND", "x places rows", "y")]
    model = model_of(nodes, ["any", "y"])
    with anygpu.load(model, device="webgpu") as loaded:
        assert [loaded.run(feeds_of(2, shift))["any"].item() for shift in (0, -9)] == [True, False]


def test_a_bad_index_under_the_mask_is_still_reported():
    model = model_of([*MIDDLES["lookup"][0], node("ScatterND", "x places new", "y")])
    with anygpu.load(model, device="webgpu") as loaded, pytest.raises(anygpu.InputError, match="index 77"):
        loaded.run(feeds_of(2, 0) | {"key": np.ones((2, 40), np.float32)})
