"""Convolutions and pools, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import Stored, assert_same, check_operator, floats, run_operator


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 3, 11), (5, 3, 3), {"pads": [2, 1], "strides": [2], "dilations": [2]}),
        ((1, 3, 7, 8), (4, 3, 3, 2), {"kernel_shape": [3, 2], "pads": [0, 1, 2, 0], "opset": 7}),
        ((1, 6, 7, 8), (4, 3, 3, 3), {"group": 2, "dilations": [2, 1], "auto_pad": "VALID"}),
        ((2, 3, 6, 7), (6, 1, 3, 3), {"group": 3, "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 6, 7), (3, 2, 2, 4), {"auto_pad": "SAME_UPPER"}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1], "strides": [1, 2, 2]}),
    ],
)
def test_conv(device, x, w, attributes):
    check_operator(device, "Conv", floats(*x), floats(*w), floats(w[0]), **attributes)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        *(((1, channels, 3, 4), (channels, 2, 3, 3), {"strides": [2, 2]}) for channels in range(1, 6)),
        ((2, 3, 5), (3, 2, 4), {"strides": [3], "pads": [1, 2], "output_padding": [2]}),
        ((1, 4, 3, 4), (4, 3, 2, 3), {"group": 2, "dilations": [2, 1], "pads": [1, 0, 0, 1]}),
        ((1, 2, 3, 4), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 3, 4), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 3, 4), (2, 3, 3, 3), {"strides": [2, 2], "output_shape": [6, 10]}),
        ((1, 2, 3, 4), (2, 3, 3, 3), {"strides": [3, 2], "output_shape": [7, 8], "output_padding": [1, 1]}),
        ((1, 2, 2, 3, 2), (2, 3, 2, 2, 3), {"strides": [2, 1, 2], "auto_pad": "VALID"}),
    ],
)
def test_conv_transpose(device, x, w, attributes):
    bias = floats(w[1] * attributes.get("group", 1))
    check_operator(device, "ConvTranspose", floats(*x), Stored(floats(*w)), Stored(bias), **attributes)


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 10), {"kernel_shape": [3], "strides": [2], "dilations": [2], "ceil_mode": 1}),
        ((1, 2, 7, 8), {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 2, 1], "ceil_mode": 1}),
        ((1, 2, 6, 7), {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 4, 5, 3), {"kernel_shape": [2, 2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_pool(device, op_type, options, shape, attributes):
    check_operator(device, op_type, np.round(floats(*shape) * 2), **options, **attributes)


def test_max_pool_indices_in_column_major_order(device):
    check_operator(device, "MaxPool", np.round(floats(2, 2, 5, 4)), kernel_shape=[2, 3], storage_order=1, outputs=2)


def test_max_pool_of_negative_bytes_ignores_its_padding(device):
    check_operator(device, "MaxPool", -counting(1, 1, 3, 3).astype(np.int8), kernel_shape=[2, 2], pads=[1] * 4)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 2, 3, 4, 5)])
def test_global_pool(device, op_type, shape):
    check_operator(device, op_type, floats(*shape))


CEIL = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        (
            "ConvTranspose",
            [counting(1, 2, 3), ones(2, 1, 3)],
            {"strides": [2], "pads": [1, 1], "output_padding": [1], "group": 2},
            [[[1, 3, 2, 5, 3, 3], [4, 9, 5, 11, 6, 6]]],
        ),
        ("ConvTranspose", [ones(1, 1, 2, 2, 2)] * 2, {"strides": [2, 2, 2]}, ones(1, 1, 4, 4, 4)),
        (
            "Conv",
            [counting(1, 1, 4, 4), ones(1, 1, 3, 3)],
            {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
            [[[[54, 45], [72, 54]]]],
        ),
        ("MaxPool", [counting(1, 1, 3, 3)], CEIL, [[[[5, 6], [8, 9]]]]),
        ("AveragePool", [counting(1, 1, 3, 3)], {**CEIL, "count_include_pad": 1}, [[[[3, 4.5], [7.5, 9]]]]),
    ],
)
def test_known_results(device, op_type, inputs, attributes, expected):
    assert_same(run_operator(device, op_type, *inputs, **attributes), [np.float32(expected)])
