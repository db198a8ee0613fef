"""Reductions, running totals and norms, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import Stored, assert_same, check_operator, floats, integers, run_operator

X = floats(2, 6, 3, 5)
KINDS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
def test_reduce_takes_axes_as_attribute_or_input(device, kind):
    x = abs(X) + 0.5 if kind == "LogSum" else X
    check_operator(device, f"Reduce{kind}", x, axes=[1, -1], keepdims=0, opset=11)
    check_operator(device, f"Reduce{kind}", x, [-2], opset=18)


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "L1", "L2"])
def test_reduce_integers(device, kind):
    check_operator(device, f"Reduce{kind}", integers(-9, 9, 4, 5, dtype=np.int32), Stored([1]))


@pytest.mark.parametrize("noop", [0, 1])
def test_reduce_without_axes(device, noop):
    check_operator(device, "ReduceSum", X, np.int64([]), noop_with_empty_axes=noop)
    check_operator(device, "ReduceMax", X, noop_with_empty_axes=noop, keepdims=0)


@pytest.mark.parametrize("kind", ["Sum", "Prod", "Max", "Min", "LogSumExp"])
def test_reduce_an_empty_axis(device, kind):
    check_operator(device, f"Reduce{kind}", floats(2, 0, 3), Stored([1]))


def test_log_sum_exp_does_not_overflow(device):
    result = run_operator(device, "ReduceLogSumExp", [[1000.0, 1000.0], [-np.inf, -np.inf]], Stored([1]), keepdims=0)
    assert_same(result, [[1000.6931, -np.inf]])


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("attributes", [{}, {"axis": -1, "keepdims": 0}, {"axis": 1, "select_last_index": 1}])
def test_arg_reduce_with_ties(device, op_type, attributes):
    check_operator(device, op_type, integers(0, 3, 4, 7, 5, dtype=np.float32), **attributes)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_cum_sum(device, exclusive, reverse):
    check_operator(device, "CumSum", X, np.int32(-3), exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize(
    ("k", "attributes"),
    [((), {"k": 2, "opset": 9}), (([3],), {"axis": 1, "largest": 0}), ((Stored([5]),), {}), (([0],), {})],
)
def test_top_k_with_ties(device, k, attributes):
    check_operator(device, "TopK", np.round(X), *k, outputs=2, **attributes)


def test_top_k_keeps_the_order_of_infinities(device):
    result = run_operator(device, "TopK", [-np.inf, 1.0, -np.inf], [3], outputs=2)
    assert_same(result, [[1.0, -np.inf, -np.inf], [1, 0, 2]])


@pytest.mark.parametrize(("shape", "opset"), [((4, 6), 15), ((2, 6, 5), 9), ((2, 6, 3, 5), 7)])
def test_batch_normalization(device, shape, opset):
    scale, bias, mean, variance = (floats(6, seed=seed) for seed in range(4))
    inputs = [floats(*shape), Stored(scale), Stored(bias), mean, abs(variance)]
    check_operator(device, "BatchNormalization", *inputs, epsilon=0.01, momentum=0.5, opset=opset)


def test_batch_normalization_by_position(device):
    parameters = [abs(floats(6, 3, 5, seed=seed)) for seed in range(4)]
    check_operator(device, "BatchNormalization", X, *parameters, spatial=0, opset=7)


@pytest.mark.parametrize("shape", [(2, 6, 7), (2, 6, 3, 5), (1, 6, 2, 3, 4)])
def test_instance_and_group_normalization(device, shape):
    inputs = [floats(*shape), floats(6), floats(6, seed=1)]
    check_operator(device, "InstanceNormalization", *inputs, epsilon=0.01)
    check_operator(device, "GroupNormalization", *inputs, num_groups=2)


def test_group_normalization_of_opset_18_scales_by_group(device):
    scale, bias = floats(2), floats(2, seed=1)
    old = run_operator(device, "GroupNormalization", X, scale, bias, num_groups=2, opset=18)
    assert_same(old, run_operator("numpy", "GroupNormalization", X, scale.repeat(3), bias.repeat(3), num_groups=2))


@pytest.mark.parametrize("axis", [-1, 1])
def test_layer_and_rms_normalization(device, axis):
    scale = floats(*X.shape[axis:])
    check_operator(device, "LayerNormalization", X, scale, scale + 1, axis=axis, epsilon=0.01, outputs=3)
    check_operator(device, "RMSNormalization", X, scale, axis=axis, opset=23)


def test_layer_normalization_in_an_opset_before_its_first(device):
    check_operator(device, "LayerNormalization", X, floats(5), floats(5), opset=14)


def test_variance_is_not_a_mean_of_squares(device):
    result = run_operator(device, "LayerNormalization", [10000.0, 10001.0, 10002.0, 10003.0], Stored([1.0] * 4))
    assert_same(result, [[-1.341635, -0.447212, 0.447212, 1.341635]])


def test_float16_statistics_do_not_overflow(device):
    x = np.tile(np.float16([100, 102]), (1, 1, 32))
    assert_same(run_operator(device, "InstanceNormalization", x, np.float16([1]), np.float16([0])), [x - 101])
    assert_same(run_operator(device, "ReduceL2", np.float16([300, 400])), [np.float16([500])])


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("LpNormalization", {}),
        ("LpNormalization", {"p": 1, "axis": 1}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"axes": [2, 3]}),
        ("LRN", {"size": 3}),
        ("LRN", {"size": 5, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
    ],
)
def test_other_norms(device, op_type, attributes):
    check_operator(device, op_type, X * (np.arange(3) > 0)[:, None], **attributes)


def test_log_softmax_keeps_a_probability_close_to_one():
    x = np.float32([[0, -18, -19, -60, -np.inf], [4, 4, 4, -9, 4], [0, -200, -200, -200, -200], [1, np.nan, 0, 1, 2]])
    with np.errstate(invalid="ignore"):
        wanted = x - np.logaddexp.reduce(x.astype(np.float64), 1, keepdims=True)
    np.testing.assert_allclose(run_operator("webgpu", "LogSoftmax", x)[0], wanted.astype(np.float32), rtol=1e-5)
