"""Operators that move, index and make tensors, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx_models import Stored, assert_same, check_operator, floats, integers, run_operator

import anygpu

X = floats(2, 3, 4)
LAST, FIRST = np.iinfo(np.int64).max, np.iinfo(np.int64).min


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Reshape", [X, [0, -1, 2]], {}),
        ("Reshape", [floats(0, 3), [3, 0]], {"allowzero": 1}),
        ("Reshape", [floats(1, 1), np.int64([])], {}),
        *(("Flatten", [X], {"axis": axis}) for axis in (0, -1, 3)),
        ("Squeeze", [floats(1, 3, 1)], {}),
        ("Squeeze", [floats(1, 3, 1)], {"axes": [-1], "opset": 11}),
        ("Squeeze", [floats(1, 3, 1), [0]], {}),
        ("Unsqueeze", [X], {"axes": [3, 0], "opset": 7}),
        ("Unsqueeze", [X, [-1, 1]], {}),
        ("Transpose", [X], {}),
        ("Transpose", [X], {"perm": [1, 2, 0]}),
        ("Transpose", [floats(2, 0, 3)], {}),
        ("Expand", [floats(3, 1), [2, 1, 4]], {}),
        ("Expand", [X, [1]], {}),
        ("Tile", [X, [2, 1, 3]], {}),
        ("Tile", [X, [1, 0, 1]], {}),
        ("Concat", [X, floats(2, 1, 4), X + 1], {"axis": -2}),
        ("Concat", [floats(1, 0, 2), floats(1, 1, 2)], {"axis": 1}),
        ("Concat", [floats(2, 3, seed=seed) for seed in range(40)], {"axis": 1}),
        ("Split", [X], {"axis": 2, "split": [1, 3], "outputs": 2, "opset": 11}),
        ("Split", [X], {"axis": 1, "outputs": 3, "opset": 13}),
        ("Split", [floats(7)], {"num_outputs": 3, "outputs": 3}),
        ("Split", [floats(3), [0, 3, 0]], {"outputs": 3}),
        ("Split", [floats(80)], {"num_outputs": 40, "outputs": 40}),
        ("Slice", [X], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 2], "opset": 9}),
        ("Slice", [X, [0, 1], [1, 3]], {}),
        ("Slice", [X, Stored([-1, 0]), Stored([FIRST, LAST]), [-1, 1], [-2, 2]], {}),
        ("Slice", [X, [-9], [-9], [1], [-1]], {}),
        ("Slice", [X, [-1], [LAST], [2], [-1]], {}),
        ("Slice", [X, [2], [1], [2]], {}),
        ("Pad", [X], {"pads": [0, 1, 2, 1, 0, 1], "value": 1.5, "opset": 7}),
        ("Pad", [X, [0, -1, 2, 0, 1, -2], 7.0], {}),
        ("Pad", [integers(0, 9, 2, 3), [1, 2], Stored(-1), [-1]], {}),
        *(("Pad", [X, [0, 2, 1, 1, 0, 3]], {"mode": mode}) for mode in ("reflect", "edge", "wrap")),
        ("Trilu", [X], {}),
        ("Trilu", [X > 0, 1], {}),
        ("Trilu", [X, Stored(-1)], {"upper": 0}),
        *(("DepthToSpace", [floats(2, 12, 2, 3)], {"blocksize": 2, "mode": mode}) for mode in ("DCR", "CRD")),
        ("SpaceToDepth", [floats(2, 2, 6, 3)], {"blocksize": 3}),
    ],
)
def test_movement(device, op_type, inputs, attributes):
    check_operator(device, op_type, *inputs, **attributes)


def test_padding_wider_than_the_axis(device):
    assert_same(run_operator(device, "Pad", [1, 2, 3], [4, 0], mode="reflect"), [[1, 2, 3, 2, 1, 2, 3]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Shape", [X], {}),
        ("Shape", [X], {"start": -2, "end": 9}),
        ("Shape", [1.0], {}),
        ("Size", [X], {}),
        ("Constant", [], {"value": numpy_helper.from_array(X)}),
        ("Constant", [], {"value_float": 1.5}),
        ("Constant", [], {"value_floats": [1.0, 2.0]}),
        ("Constant", [], {"value_int": 3}),
        ("Constant", [], {"value_ints": [3, 4]}),
        ("ConstantOfShape", [[2, 3]], {}),
        ("ConstantOfShape", [[2, 0]], {"value": numpy_helper.from_array(np.int32([7]))}),
        ("ConstantOfShape", [np.int64([])], {"value": numpy_helper.from_array(np.array([True]))}),
        ("EyeLike", [floats(3, 4)], {"k": 1}),
        ("EyeLike", [floats(4, 3)], {"k": -2, "dtype": TensorProto.INT64}),
        *(("Range", bounds, {}) for bounds in ([3, 10, 3], [10, 3, -2], [5, 2, 1], [0.5, 2.0, 0.4], [1.0, 6.0, 2.0])),
    ],
)
def test_shapes_and_constants(device, op_type, inputs, attributes):
    check_operator(device, op_type, *inputs, **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gather", [X, integers(-3, 3, 2, 5)], {"axis": 1}),
        ("Gather", [X, np.int32(-1)], {"axis": -1}),
        ("Gather", [X, Stored([1, -2, 0])], {}),
        ("Gather", [X, np.int64([])], {}),
        ("GatherElements", [X, integers(-4, 4, 2, 2, 6)], {"axis": -1}),
        ("GatherND", [X, integers(-2, 2, 5, 2)], {}),
        ("GatherND", [X, integers(0, 3, 2, 5, 1)], {"batch_dims": 1}),
        ("GatherND", [floats(1, 1, 2, 2, 2), [[[[1, 0]]]]], {"batch_dims": 2}),
        ("Scatter", [floats(2, 4), [[1, 3], [0, 2]], floats(2, 2)], {"axis": 1, "opset": 9}),
        ("ScatterElements", [floats(3, 4), [[-1, 0, 1]], floats(1, 3)], {}),
        ("ScatterND", [X, [[1, -1], [0, 1]], floats(2, 4)], {}),
        ("OneHot", [[[0, -1], [7, 2]], 4, [0.5, 2.0]], {}),
        ("OneHot", [[0.0, 2.0], [3.0], Stored([0.0, 1.0])], {"axis": 0}),
    ],
)
def test_indexing(device, op_type, inputs, attributes):
    check_operator(device, op_type, *inputs, **attributes)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_merges_duplicates(device, reduction):
    check_operator(device, "ScatterND", floats(2), [[0], [0], [1]], [1.0, 2.0, 3.0], reduction=reduction)
    check_operator(device, "ScatterElements", floats(2, 3), integers(0, 2, 5, 3), floats(5, 3), reduction=reduction)


def test_scatter_mean_counts_the_old_value_and_rounds_down(device):
    result = run_operator(device, "ScatterND", [1, 5, -2], [[0], [0], [2]], [3, 6, -1], reduction="mean", opset=29)
    assert_same(result, [[3, 5, -2]])


def test_an_index_out_of_range_names_its_node(device):
    with pytest.raises(anygpu.InputError, match="lookup"):
        run_operator(device, "Gather", Stored(floats(300, 4)), [5, 99999], name="lookup")
