"""Inputs of the kinds that break other GPU engines, at the limits of a browser.

Each kind has its best-known input, and relatives: the same fault in another operator, in a fused kernel, or at a size
that takes another path. Binding size is in test_split, texture size in test_draws, and the rest in test_threads and
test_lifetime.
"""

import numpy as np
import pytest
from onnx_models import Stored, assert_same, build, check_operator, floats, node, run, run_operator

import anygpu

NAN, INF, LOWEST = np.nan, np.inf, np.finfo(np.float32).min


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def row_with(value, length, place):
    row = floats(length)
    row[place] = value
    return row


def ones(*shape):
    return np.ones(shape, np.float32)


POOLING = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}
KNOWN = {
    "tanh of large numbers": ("Tanh", [[50.0, 1000.0, -1000.0]], {}, [1.0, 1.0, -1.0]),
    "softplus of large numbers": ("Softplus", [[100.0, -100.0]], {}, [100.0, 0.0]),
    "negative base": ("Pow", [[-2.0, -2.0, 0.0, -2.0], [2.0, 3.0, 0.0, 0.5]], {}, [4.0, -8.0, 1.0, NAN]),
    "masked rows": ("Softmax", [[[LOWEST, LOWEST], [-INF, 0]]], {}, [[0.5, 0.5], [0.0, 1.0]]),
    "NaN in a maximum": ("Max", [[NAN, 1.0], [1.0, NAN]], {}, [NAN, NAN]),
    "variance far from zero": (
        "LayerNormalization",
        [9999 + counting(4), ones(4)],
        {},
        (counting(4) - 2.5) / 1.25**0.5,
    ),
    "float16 product": (
        "MatMul",
        [np.float16([[300] * 4 + [-300] * 4]), np.float16([[100]] * 8)],
        {},
        np.float16([[0]]),
    ),
    "float16 norm": (
        "InstanceNormalization",
        [np.float16([[[100, 102] * 32]]), np.float16([1]), np.float16([0])],
        {},
        np.float16([[[-1, 1] * 32]]),
    ),
    "forty inputs": ("Concat", list(counting(40, 2)), {"axis": 0}, counting(80)),
    "an empty input": ("Concat", [ones(1, 0, 2), counting(1, 1, 2)], {"axis": 1}, counting(1, 1, 2)),
    "an empty transpose": ("Transpose", [ones(2, 0, 3)], {}, ones(3, 0, 2)),
    "an empty sum": ("MatMul", [ones(2, 0), ones(0, 2)], {}, 0 * ones(2, 2)),
    "1-D attributes": (
        "ConvTranspose",
        [counting(1, 2, 3), ones(2, 1, 3)],
        {"strides": [2], "pads": [1, 1], "output_padding": [1], "group": 2},
        np.float32([[[1, 3, 2, 5, 3, 3], [4, 9, 5, 11, 6, 6]]]),
    ),
    "three dimensions": ("ConvTranspose", [ones(1, 1, 2, 2, 2)] * 2, {"strides": [2] * 3}, ones(1, 1, 4, 4, 4)),
    "auto_pad with a stride": (
        "Conv",
        [counting(1, 1, 4, 4), ones(1, 1, 3, 3)],
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        np.float32([[[[54, 45], [72, 54]]]]),
    ),
    "ceil_mode, largest": ("MaxPool", [counting(1, 1, 3, 3)], POOLING, np.float32([[[[5, 6], [8, 9]]]])),
    "ceil_mode, mean": (
        "AveragePool",
        [counting(1, 1, 3, 3)],
        {**POOLING, "count_include_pad": 1},
        np.float32([[[[3, 4.5], [7.5, 9]]]]),
    ),
    "reflecting wider than the axis": (
        "Pad",
        [counting(3), [4, 0]],
        {"mode": "reflect"},
        np.float32([1, 2, 3, 2, 1, 2, 3]),
    ),
    "sigmoid of large numbers": ("Sigmoid", [[1000.0, -1000.0, INF, -INF]], {}, [1.0, 0.0, 1.0, 0.0]),
    "tanh of infinity": ("Tanh", [[INF, -INF]], {}, [1.0, -1.0]),
    "gelu of large numbers": ("Gelu", [[1e20, -1e20]], {"approximate": "tanh"}, [1e20, 0.0]),
    "log softmax of large numbers": ("LogSoftmax", [[1000.0, 0.0]], {}, [0.0, -1000.0]),
    "negative base, stored exponent": ("Pow", [[-2.0, 0.0], Stored(5.0)], {}, [-32.0, 0.0]),
    "negative base, integer exponent": ("Pow", [[-2.0, -2.0, -1.0], [-1, 0, 101]], {}, [-0.5, 1.0, -1.0]),
    "a long masked row": ("Softmax", [np.full(4096, LOWEST)], {}, np.full(4096, 1 / 4096, np.float32)),
    "a row masked but for its end": ("Softmax", [[-INF] * 4999 + [0.0]], {}, [0.0] * 4999 + [1.0]),
    "NaN in a minimum": ("Min", [[NAN, 1.0], [1.0, NAN]], {}, [NAN, NAN]),
    "NaN in relu": ("Relu", [[NAN, -1.0]], {}, [NAN, 0.0]),
    "NaN in a clip": ("Clip", [[NAN, 9.0], Stored(0.0), Stored(6.0)], {}, [NAN, 6.0]),
    "NaN in a long reduction": ("ReduceMax", [row_with(NAN, 5000, 4321)], {}, [NAN]),
    "float16 mean": ("ReduceMean", [np.full(4096, 60000, np.float16)], {}, np.float16([60000])),
    "float16 convolution": (
        "Conv",
        [np.float16([[[300] * 4 + [-300] * 4]]), np.full((1, 1, 8), 100, np.float16)],
        {},
        np.float16([[[0]]]),
    ),
    "high rank": ("GatherND", [counting(1, 1, 2, 2, 2), [[[[1, 0]]]]], {"batch_dims": 2}, [[[[5.0, 6.0]]]]),
    "broadcast": ("MatMul", [counting(1, 3, 5), np.ones((5, 1), np.float32)], {}, [[[15.0], [40.0], [65.0]]]),
    "duplicate indices": (
        "ScatterND",
        [[0.0, 0.0], [[0], [0], [1]], [1.0, 2.0, 3.0]],
        {"reduction": "add"},
        [3.0, 3.0],
    ),
    "thousands of duplicates": (
        "ScatterElements",
        [[0.0], np.zeros(5000, np.int64), np.ones(5000, np.float32)],
        {"reduction": "add"},
        [5000.0],
    ),
    "unsigned zero point": (
        "DequantizeLinear",
        [np.arange(8, dtype=np.uint8), 0.5, np.uint8(4)],
        {},
        [-2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5],
    ),
    "wrapping wider than the axis": ("Pad", [[1, 2, 3], [4, 4]], {"mode": "wrap"}, [3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1]),
    "reflecting one element": ("Pad", [[7], [2, 2]], {"mode": "reflect"}, [7] * 5),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_results(browser_limits, name):
    op_type, inputs, attributes, expected = KNOWN[name]
    assert_same(run_operator(browser_limits, op_type, *inputs, **attributes), [expected])


def test_empty_parts_of_a_split(browser_limits):
    parts = run_operator(browser_limits, "Split", counting(3), Stored([0, 3, 0]), outputs=3)
    assert_same(parts, [ones(0), counting(3), ones(0)])


def test_an_empty_picture_cannot_be_sampled(browser_limits):
    with pytest.raises(anygpu.Error, match="nothing to index"):
        run_operator(browser_limits, "GridSample", ones(1, 1, 0, 7), ones(1, 2, 2, 2))


def test_a_sort_does_not_take_its_own_padding(browser_limits):
    assert_same(run_operator(browser_limits, "TopK", [-INF, 1.0, -INF], [3], outputs=2), [[1, -INF, -INF], [1, 0, 2]])


def test_a_long_row_far_from_zero_keeps_its_variance(browser_limits):
    signs = np.tile(np.float32([-1, 1]), 1024)
    scale = Stored(np.ones(2048, np.float32))
    assert_same(run_operator(browser_limits, "LayerNormalization", 1000 + signs, scale, epsilon=0.0), [signs])


@pytest.mark.parametrize("penalty", [LOWEST, -INF])
def test_a_masked_softmax_inside_fused_attention(browser_limits, penalty):
    """The first row is hidden but for its last key. The second is all at the lowest number, so its keys count alike."""
    nodes = [
        node("MatMul", "q k", "s"),
        node("Add", "s mask", "m"),
        node("Softmax", "m", "w"),
        node("MatMul", "w v", "y"),
    ]
    mask = np.float32([[penalty] * 299 + [0], [LOWEST] * 300])
    feeds = {"q": floats(2, 8), "k": floats(8, 300), "v": floats(300, 8), "mask": mask}
    assert_same(
        run(build(nodes, feeds, ["y"]), feeds, browser_limits), [np.stack([feeds["v"][-1], feeds["v"].mean(0)])]
    )


@pytest.mark.parametrize("masked", [False, True])
def test_nan_passes_through_attention(browser_limits, masked):
    """Only a row with no key to attend to becomes zeros."""
    q, k, v = floats(1, 1, 3, 8), floats(1, 1, 40, 8), floats(1, 1, 40, 8, seed=1)
    q[0, 0, 1, 2] = NAN
    (y,) = run_operator(browser_limits, "Attention", q, k, v, is_causal=int(masked), opset=23)
    np.testing.assert_array_equal(np.isnan(y[0, 0]).all(-1), [False, True, False])


def test_relu_past_the_grid_limit(browser_limits):
    x = np.resize(np.float32([1, -1, 2]), 16_777_217)
    assert np.array_equal(run_operator(browser_limits, "Relu", x)[0], np.maximum(x, 0))


def test_more_rows_than_the_grid_limit(browser_limits):
    check_operator(browser_limits, "Softmax", floats(70_000, 3))


def test_forty_outputs_fit_eight_bindings(browser_limits):
    x = counting(2, 80)
    assert_same(run_operator(browser_limits, "Split", x, axis=1, num_outputs=40, outputs=40), np.split(x, 40, 1))


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
def test_conv_transpose_of_few_channels(browser_limits, channels):
    check_operator(
        browser_limits, "ConvTranspose", floats(1, channels, 4, 5), floats(channels, 3, 3, 3), strides=[2, 2]
    )


OUT_OF_RANGE = {
    "a vocabulary": ("Gather", [Stored(floats(30522, 4)), [99999]]),
    "one past the end": ("Gather", [floats(5, 4), [0, 5]]),
    "one before the start": ("Gather", [floats(5, 4), [0, -6]]),
    "a table of one row": ("Gather", [floats(1, 4), [0, 1]]),
    "a stored table of one number": ("Gather", [Stored([0.0]), [0, 1]]),
    "elements": ("GatherElements", [floats(2, 3), [[0, 2, 0]]]),
    "an inner axis, inside the tensor": ("GatherND", [floats(4, 3), [[0, 3]]]),
    "scattered elements": ("ScatterElements", [floats(3), [3], [1.0]]),
    "scattered rows": ("ScatterND", [floats(3, 2), [[-4]], floats(1, 2)]),
    "scattered into one row": ("ScatterND", [floats(1, 2), [[1]], floats(1, 2)]),
}


def test_an_index_into_a_broadcast_table_is_checked(browser_limits):
    nodes = [node("Expand", "row shape", "table"), node("Gather", "table ids", "y", name="lookup")]
    row = floats(4)
    model = build(nodes, {"row": row, "ids": (np.int64, [1])}, ["y"], {"shape": [5, 4]})
    with anygpu.load(model, device=browser_limits) as loaded:
        assert_same([loaded(row, [-5])], [row[None]])
        with pytest.raises(anygpu.InputError, match="lookup"):
            loaded(row, [5])


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_names_its_node(browser_limits, name):
    op_type, inputs = OUT_OF_RANGE[name]
    with pytest.raises(anygpu.InputError, match="lookup"):
        run_operator(browser_limits, op_type, *inputs, name="lookup")
