"""Standard operators that few models use, against ONNX Runtime where it has them and NumPy elsewhere."""

import numpy as np
import pytest
from onnx import helper
from onnx_models import (
    assert_same,
    check_operator,
    floats,
    integers,
    run_onnxruntime,
    run_operator,
    single_operator,
)

import anygpu


@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 5, 5)])
def test_det(shape, device):
    check_operator(device, "Det", floats(*shape))


def test_det_of_singular_and_permuted_matrices(device):
    check_operator(device, "Det", np.float32([[[0, 1, 2], [0, 3, 4], [0, 5, 7]], [[0, 0, 2], [0, 3, 0], [5, 0, 0]]]))


@pytest.mark.parametrize(("length", "attributes"), [(5, {"axis": -2}), (3, {"axis": 1}), (101, {})])
def test_compress(length, attributes, device):
    check_operator(device, "Compress", floats(3, 5, 7), integers(0, 3, length) > 0, **attributes)


def test_compress_to_nothing(device):
    check_operator(device, "Compress", floats(3, 5), [False] * 3, axis=0)


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (integers(-90, 90, 7, 211), {}),
        (integers(0, 2, 5, 41, 1, dtype=np.float32), {"axis": 1}),
        (np.float32([[0, 5], [-0.0, 1], [-0.0, 5], [0, 1]]), {"axis": 0}),
    ],
)
def test_unique(x, attributes, ordered, device):
    check_operator(device, "Unique", x, sorted=ordered, outputs=4, **attributes)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(time_axis, device):
    x = floats(5, 3, 2).swapaxes(0, time_axis)
    check_operator(device, "ReverseSequence", x, [5, 0, 3], time_axis=time_axis, batch_axis=1 - time_axis)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 4]), ("circular", [6, 12])])
def test_tensor_scatter(mode, starts, device):
    check_operator(device, "TensorScatter", floats(2, 3, 7, 5), floats(2, 3, 3, 5), starts, mode=mode, opset=24)


@pytest.mark.parametrize("start", [5, -1])
def test_tensor_scatter_outside_the_cache_is_an_error(start, device):
    with pytest.raises(anygpu.InputError):
        run_operator(device, "TensorScatter", floats(1, 7, 5), floats(1, 3, 5), [start], opset=24)


@pytest.mark.parametrize(
    ("a", "b"), [("f4", "i4"), ("f4", "u4"), ("f2", "i2"), ("f2", "u2"), ("i4", "u4"), ("i1", "u1")]
)
def test_bit_cast(a, b, device):
    x = (floats(3, 7) * 40).astype(a)
    for given, wanted in [(x, x.view(b)), (x.view(b), x)]:
        (got,) = run_operator(device, "BitCast", given, to=helper.np_dtype_to_tensor_dtype(wanted.dtype), opset=26)
        assert (got.dtype, got.tobytes()) == (wanted.dtype, wanted.tobytes())


def test_log_cum_sum_exp(device):
    x = floats(37, 3) * 200
    x[:4, 0], x[9, 1], x[20, 1] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        wanted = np.logaddexp.accumulate(x.astype(np.float64)).astype(np.float32)
    assert_same(run_operator(device, "LogCumSumExp", x, opset=29), [wanted])


def test_batch_normalization_in_training(device):
    parameters = [floats(3, seed=seed) for seed in range(4)]
    check_operator(device, "BatchNormalization", floats(2, 3, 5, 7), *parameters, training_mode=1, outputs=3)


def test_max_unpool(device):
    attributes = {"kernel_shape": [2, 3], "strides": [2, 3]}
    values, indices = run_onnxruntime(*single_operator("MaxPool", floats(2, 3, 6, 9), outputs=2, **attributes))
    check_operator(device, "MaxUnpool", values, indices, **attributes)


@pytest.mark.parametrize(
    ("x", "image", "block", "attributes"),
    [
        ((2, 18, 28), [7, 8], [3, 2], {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}),
        ((1, 12, 24), [3, 4, 5], [2, 1, 3], {}),
    ],
)
def test_col2im(x, image, block, attributes, device):
    check_operator(device, "Col2Im", floats(*x), image, block, **attributes)
