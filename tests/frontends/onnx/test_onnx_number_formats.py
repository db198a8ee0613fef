"""bfloat16, the small floats and integers, and packed streams, against ml_dtypes and ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, load_from_string, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import Stored, build, floats, integers, model_proto, node, run, single_operator
from plans import plan_of

import anygpu
from anygpu.graph.ir import GGUF_LAYOUTS

BFLOAT16, E8M0 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e8m0fnu)
SMALL_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float6_e2m3fn", "float6_e3m2fn"]
FLOATS = [*SMALL_FLOATS, "float4_e2m1fn", "bfloat16"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
OPSET = 29

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(name):
    dtype = np.dtype(name)
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits, dtype=f"u{dtype.itemsize}").view(dtype)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def check_exactly(device, op_type, *inputs, **attributes):
    model, feeds = single_operator(op_type, *inputs, opset=OPSET, **attributes)
    assert_identical(run(model, feeds, device)[0], ReferenceEvaluator(load_from_string(model)).run(None, feeds)[0])


@pytest.mark.parametrize("name", [*FLOATS, E8M0.name, *INTEGERS])
def test_every_code_is_read(device, name):
    check_exactly(device, "Cast", every_value(name), to=element_type(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", FLOATS)
def test_rounding_on_and_beside_every_tie(device, name, saturate):
    values = every_value(name).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    past_the_end = 1.5 * values[-1] - 0.5 * values[-2]
    ties = np.concatenate([(values[1:] + values[:-1]) / 2, [past_the_end, -past_the_end]]).astype(np.float32)
    odd = np.array([np.inf, -np.inf, np.nan, 3e38, 0], np.float32)
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), odd])
    check_exactly(device, "Cast", x, to=element_type(name), saturate=saturate)


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_rounding_to_a_power_of_two(device, round_mode):
    powers = np.ldexp(np.float32([[1], [1.25], [1.5], [1.75]]), np.arange(-129, 128)).ravel()
    x = np.concatenate([powers, np.float32([0, np.nan])])
    check_exactly(device, "Cast", x, to=element_type(E8M0), round_mode=round_mode)


@pytest.mark.parametrize("name", INTEGERS)
def test_small_integers_wrap(device, name):
    check_exactly(device, "Cast", np.arange(-20, 20, dtype=np.int8), to=element_type(name))


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS])
def test_weights_in_either_encoding(name, raw):
    values = every_value(name)[:255][:-1]
    proto = model_proto([node("Identity", "w", "y")], {}, ["y"], opset=OPSET)
    typed = helper.make_tensor("w", element_type(name), values.shape, values)
    proto.graph.initializer.append(numpy_helper.from_array(values, "w") if raw else typed)
    assert_identical(run(proto.SerializeToString(), {}, "webgpu")[0], numpy_helper.to_array(proto.graph.initializer[0]))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_narrow_float_weights_stay_narrow(name):
    x, w = floats(3, 96), floats(96, 70).astype(name)
    model = build([node("CastLike", "w x", "wide"), node("MatMul", "x wide", "y")], {"x": x}, ["y"], {"w": w})
    with anygpu.load(model, device="webgpu") as loaded:
        np.testing.assert_allclose(loaded(x), x @ w.astype(np.float32), atol=1e-4)
        assert loaded.statistics({"x": x}).weight_bytes < 1.1 * w.nbytes


def test_arithmetic_in_bfloat16(device):
    x, w = floats(5, 96).astype(BFLOAT16), (floats(96, 70) / 10).astype(BFLOAT16)
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "b"), node("Greater", "a b", "c")]
    a, b, c = run(build(nodes, {"x": x}, ["a", "b", "c"], {"w": w}), {"x": x}, device)
    assert (a.dtype, b.dtype, c.dtype) == (BFLOAT16, BFLOAT16, bool)
    np.testing.assert_allclose(a.astype(float), x.astype(float) @ w.astype(float), rtol=2**-8, atol=1e-5)
    powers = np.exp(a.astype(float))
    np.testing.assert_allclose(b.astype(float), powers / powers.sum(1, keepdims=True), rtol=2**-8)
    np.testing.assert_array_equal(c, a > b)


def test_an_export_that_takes_bfloat16_is_refused(tmp_path):
    model, feeds = single_operator("Abs", floats(3).astype(BFLOAT16))
    with anygpu.load(model, device="numpy") as loaded, pytest.raises(anygpu.UnsupportedError, match="bfloat16"):
        loaded.export(tmp_path / "page", feeds)


def test_an_input_of_another_dtype_is_refused():
    model, _ = single_operator("Identity", floats(3).astype(BFLOAT16))
    with pytest.raises(anygpu.InputError, match=r'astype\("bfloat16"\)'):
        run(model, {"x0": floats(3)}, "numpy")


@pytest.mark.parametrize("word", [np.uint8, np.uint32])
@pytest.mark.parametrize("grouping", [{"bits": 3}, {"radix": 3, "group_size": 5}, {"radix": 200, "group_size": 8}])
def test_pack_and_unpack(device, grouping, word):
    x = integers(0, grouping.get("radix", 8), 37, 3, dtype=np.uint8)
    check_exactly(device, "Pack", x, axis=0, output_type=element_type(word), **grouping)
    (packed,) = run(
        *single_operator("Pack", x, opset=OPSET, axis=0, output_type=element_type(word), **grouping), "numpy"
    )
    check_exactly(device, "Unpack", packed, Stored(37), axis=0, **grouping)


@pytest.mark.parametrize("name", [f"gguf:{name}" for name in GGUF_LAYOUTS])
def test_gguf_blocks(device, name):
    values, length, _ = GGUF_LAYOUTS[name.removeprefix("gguf:")]
    # With one bit cleared in each byte, no scale is infinite.
    data = integers(0, 256, 4 * length, dtype=np.uint8) & 0xBF
    model, feeds = single_operator("DequantizePacked", data, opset=OPSET, format=name, shape=[2, 2 * values])
    (expected,) = ReferenceEvaluator(load_from_string(model)).run(None, feeds)
    np.testing.assert_allclose(run(model, feeds, device)[0], expected, rtol=1e-6, atol=1e-6 * np.abs(expected).max())


def test_conversions_compile_in_a_browser(chromium):
    names = [*FLOATS, E8M0.name, *INTEGERS]
    nodes = [node("Cast", [f"x{i}"], [f"y{i}"], to=element_type(names[i - 1])) for i in range(len(names))]
    feeds = {f"x{i}": every_value(name)[:4] for i, name in enumerate(names)}
    model = build(nodes, feeds, [f"y{i}" for i in range(len(names))], opset=OPSET)
    assert not chromium.problems(plan_of(model, feeds).shaders)
