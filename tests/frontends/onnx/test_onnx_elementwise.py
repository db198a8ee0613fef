"""Arithmetic, logic, casts and activations, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import Stored, assert_same, check_operator, floats, integers, run_operator

X = floats(3, 7) * 3
UNIT = np.tanh(floats(3, 7)) * 0.99


@pytest.mark.parametrize(
    ("op_type", "x"),
    [
        *((name, X) for name in ("Abs", "Asinh", "Atan", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor", "Neg", "Relu")),
        *((name, X) for name in ("Reciprocal", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Tanh")),
        *((name, X) for name in ("HardSwish", "Mish", "Identity")),
        *((name, UNIT) for name in ("Acos", "Asin", "Atanh", "Tan")),
        *((name, abs(X) + 1) for name in ("Acosh", "Log", "Sqrt")),
        *((name, integers(-9, 9, 11, dtype=np.int32)) for name in ("Abs", "Neg", "Sign", "Relu", "BitwiseNot")),
        ("Round", [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.6]),
        ("IsNaN", [np.nan, np.inf, 0.0]),
        ("Not", X > 0),
    ],
)
def test_unary(device, op_type, x):
    check_operator(device, op_type, x)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        *((name, {}) for name in ("LeakyRelu", "Elu", "Selu", "HardSigmoid", "ThresholdedRelu", "Shrink", "Gelu")),
        *((name, {"alpha": 1.7}) for name in ("LeakyRelu", "Elu", "Celu", "ThresholdedRelu")),
        ("Selu", {"alpha": 2.0, "gamma": 3.0}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.6}),
        ("Shrink", {"bias": 1.5, "lambd": 2.0}),
        ("Gelu", {"approximate": "tanh"}),
        ("Swish", {"alpha": 0.7, "opset": 24}),
    ],
)
def test_activation(device, op_type, attributes):
    check_operator(device, op_type, X, **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(
    "op_type", ["Add", "Sub", "Mul", "Div", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
)
def test_binary_operators_broadcast(device, op_type, dtype):
    check_operator(device, op_type, integers(-7, 8, 2, 1, 5, dtype=dtype), np.array([[-3], [2], [5]], dtype))


@pytest.mark.parametrize("op_type", ["And", "Or", "Xor"])
def test_logic_on_booleans_and_bits(device, op_type):
    check_operator(device, op_type, [[True], [False]], [True, False])
    check_operator(device, f"Bitwise{op_type}", *(integers(-99, 99, 9, seed=seed, dtype=np.int16) for seed in (0, 1)))


@pytest.mark.parametrize("op_type", ["Max", "Min", "Sum", "Mean"])
def test_any_number_of_inputs(device, op_type):
    check_operator(device, op_type, X)
    check_operator(device, op_type, X, floats(7), floats(2, 1, 1))


@pytest.mark.parametrize(("dtype", "fmod"), [(np.int32, 0), (np.int32, 1), (np.float32, 1)])
def test_mod_signs(device, dtype, fmod):
    check_operator(device, "Mod", np.array([-7, 7, -7, 7, 6], dtype), np.array([3, -3, -3, 3, -3], dtype), fmod=fmod)


@pytest.mark.parametrize(
    ("base", "exponent"),
    [([1.5, 2.0, 3.0], [2, -1, 3]), ([2, 3, 10], [10.0, 5.0, 0.5]), (np.int32([2, -3, 7]), [10, 3, 0])],
)
def test_pow_keeps_the_dtype_of_its_base(device, base, exponent):
    check_operator(device, "Pow", base, exponent)


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_bit_shift(device, direction):
    check_operator(device, "BitShift", np.uint8([1, 200, 255]), np.uint8([3, 1, 7]), direction=direction)


@pytest.mark.parametrize(("negative", "positive"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_is_inf(device, negative, positive):
    check_operator(device, "IsInf", [-np.inf, np.inf, np.nan, 1], detect_negative=negative, detect_positive=positive)


def test_where_and_prelu_broadcast(device):
    check_operator(device, "Where", X > 0, floats(7), floats(2, 1, 1))
    check_operator(device, "PRelu", floats(2, 3, 4, 5), Stored(floats(3, 1, 1)))


@pytest.mark.parametrize(
    ("bounds", "attributes"),
    [
        ((), {"min": -1.0, "max": 2.0, "opset": 7}),
        ((), {"max": 2.0, "opset": 10}),
        ((-1.0, 2.0), {"opset": 11}),
        ((None, Stored(0.5)), {}),
        ((2.0, -1.0), {}),
        ((), {}),
    ],
)
def test_clip(device, bounds, attributes):
    check_operator(device, "Clip", X, *bounds, **attributes)


@pytest.mark.parametrize("to", ["BOOL", "INT8", "INT32", "INT64", "FLOAT16", "FLOAT"])
def test_cast(device, to):
    check_operator(device, "Cast", [-2.7, -0.5, 0.0, 0.5, 100.9], to=getattr(TensorProto, to))
    check_operator(device, "Cast", [-300, 0, 1, 200], to=getattr(TensorProto, to))


def test_cast_like(device):
    check_operator(device, "CastLike", X, np.int32([1]))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("attributes", [{"opset": 11}, {"opset": 13}, {"opset": 12, "axis": 0}, {"axis": -2}])
def test_softmax_changes_meaning_at_opset_13(device, op_type, attributes):
    check_operator(device, op_type, floats(2, 3, 5), **attributes)


def test_dropout_passes_its_input_on(device):
    check_operator(device, "Dropout", X, ratio=0.3, opset=7)
    check_operator(device, "Dropout", X, 0.3, False, outputs=2)


LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("op_type", "inputs", "expected"),
    [
        ("Tanh", [[50.0, 1000.0, -1000.0]], [1.0, 1.0, -1.0]),
        ("Softplus", [[100.0, -100.0]], [100.0, 0.0]),
        ("Mish", [[1000.0, -1000.0]], [1000.0, 0.0]),
        ("Elu", [[1000.0, -1000.0]], [1000.0, -1.0]),
        ("Pow", [[-2.0, -2.0, 0.0, -2.0], [2.0, 3.0, 0.0, 0.5]], [4.0, -8.0, 1.0, np.nan]),
        ("Softmax", [[[LOWEST, LOWEST], [-np.inf, 0.0]]], [[0.5, 0.5], [0.0, 1.0]]),
        ("Max", [[np.nan, 1.0], [1.0, np.nan]], [np.nan, np.nan]),
    ],
)
def test_extreme_values(device, op_type, inputs, expected):
    assert_same(run_operator(device, op_type, *inputs), [expected])
