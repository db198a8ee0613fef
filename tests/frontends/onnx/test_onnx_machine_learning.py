"""The plain operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import Stored, assert_same, check_model, floats, integers, run, run_onnxruntime, single_operator

import anygpu

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
TYPED = [floats(5, 3), floats(5, 3, dtype=np.float64), integers(-9, 9, 5, 3), integers(-9, 9, 5, 3, dtype=np.int32)]


def one(op_type, *inputs, open_rows=False, **options):
    model, feeds = single_operator(op_type, *inputs, domain="ai.onnx.ml", **options)
    proto = onnx.load_from_string(model)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    if open_rows:
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return proto.SerializeToString(), feeds


def check(device, op_type, *inputs, **options):
    check_model(*one(op_type, *inputs, **options), device)


def listed(*shape, seed=0):
    return floats(*shape, seed=seed).ravel().tolist()


@pytest.mark.parametrize("x", [*TYPED, floats(3)], ids=lambda x: f"{x.dtype}{x.shape}")
def test_scaler(device, x):
    check(device, "Scaler", x, offset=listed(3), scale=listed(3, seed=1))


def test_scaler_takes_one_value_for_all_and_subtracts_doubles_before_it_rounds(device):
    check(device, "Scaler", 1e9 + floats(2, 3, dtype=np.float64), offset=[1e9], scale=[2.0])


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
@pytest.mark.parametrize("x", [[[-3.0, 1], [0, 0], [-1, -2], [0, -4]], [3, -4]], ids=["rows", "one row of integers"])
def test_normalizer(device, norm, x):
    check(device, "Normalizer", x, norm=norm)


def test_binarizer(device):
    check(device, "Binarizer", [[-1.0, 0.5, 0.6], [np.inf, -np.inf, 0]], threshold=0.5)


@pytest.mark.parametrize("threshold", [-0.5, 0.0, 2.0**24, 1e30, -1e30])
def test_binarizer_compares_integers_exactly(device, threshold):
    x = np.array([-1, 0, 1, 2**24, 2**24 + 1], np.int32)
    expected = np.array([value > threshold for value in x.tolist()], np.int32)
    assert_same(run(*one("Binarizer", x, threshold=threshold), device), [expected])


@pytest.mark.parametrize("replaced", [np.nan, 2.0])
@pytest.mark.parametrize("imputed", [[7.0], [7.0, 8.0, 9.0]])
def test_imputer(device, replaced, imputed):
    x = [[1, np.nan, 2], [np.nan, 2, np.inf]]
    check(device, "Imputer", x, replaced_value_float=replaced, imputed_value_floats=imputed)


def test_imputer_of_integers(device):
    x = [[-1, 2**40], [2**32 - 1, -1]]
    check(device, "Imputer", x, replaced_value_int64=-1, imputed_value_int64s=[2**53 + 1, 5])


@pytest.mark.parametrize(
    ("x", "indices"), [(floats(4), [3, 0]), (floats(2, 4), [[1], [1], [2]]), (integers(0, 9, 2, 3, 4), Stored(2))]
)
def test_array_feature_extractor(device, x, indices):
    check(device, "ArrayFeatureExtractor", x, indices)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_regressor(device, transform):
    weights = {"coefficients": [*listed(3, 3), 0.0, 0.0, 0.0], "intercepts": [*listed(3), 0.0]}
    check(device, "LinearRegressor", floats(5, 3), targets=4, post_transform=transform, open_rows=True, **weights)


def test_linear_regressor_of_one_row_and_one_target(device):
    check(device, "LinearRegressor", floats(3), coefficients=listed(3))


def test_probit(device):
    x = np.array([[0.001], [0.1], [0.3], [0.5], [0.6], [0.95], [0], [1]], np.float32)
    model, feeds = one("LinearRegressor", x, coefficients=[1.0], post_transform="PROBIT")
    # ONNX Runtime has five digits of pi there.
    np.testing.assert_allclose(run(model, feeds, device)[0], run_onnxruntime(model, feeds)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("x", "transform"), list(zip(TYPED, TRANSFORMS)))
def test_linear_classifier(device, x, transform):
    weights = {"coefficients": listed(4, 3), "intercepts": listed(4), "classlabels_ints": [7, -1, 2**40, 3]}
    check(device, "LinearClassifier", x, outputs=2, post_transform=transform, multi_class=1, open_rows=True, **weights)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_linear_classifier_of_two_classes_with_one_row(device, transform):
    weights = {"coefficients": listed(3), "intercepts": [0.1], "classlabels_ints": [4, 7]}
    check(device, "LinearClassifier", floats(9, 3), outputs=2, post_transform=transform, **weights)


def test_a_tie_goes_to_the_first_class(device):
    weights = {"coefficients": [0.0, 1.0, 1.0], "intercepts": [0.0] * 3, "classlabels_ints": [4, 7, 9]}
    check(device, "LinearClassifier", [[0.0], [1.0]], outputs=2, **weights)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Scaler", {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "offset has 2 values"),
        ("Scaler", {"offset": [1], "scale": [1.0]}, "FLOATS is expected"),
        ("Imputer", {"imputed_value_int64s": [1]}, "imputed_value_floats has 0 values"),
        ("Normalizer", {"norm": "L3"}, 'norm="L3"'),
        ("LinearRegressor", {"coefficients": [1.0] * 5, "targets": 2}, "5 coefficient"),
        ("LinearRegressor", {"coefficients": [1.0] * 3, "targets": 0}, "for 0 rows"),
        ("LinearRegressor", {"coefficients": [1.0] * 3, "post_transform": "LOGISTIC"}, "runtimes disagree"),
        ("LinearClassifier", {"coefficients": [1.0] * 6, "classlabels_strings": ["a", "b"]}, "classlabels_strings"),
        ("LinearClassifier", {"coefficients": [1.0] * 9, "classlabels_ints": [1, 2]}, "2 class label"),
    ],
)
def test_what_does_not_fit_is_named(op_type, attributes, message):
    model, feeds = one(op_type, floats(2, 3), outputs=1 + (op_type == "LinearClassifier"), **attributes)
    with pytest.raises(anygpu.Error, match=message):
        run(model, feeds, "numpy")
