"""Quantised operators and models against ONNX Runtime, and the memory that their weights take."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import (
    Stored,
    assert_same,
    check_model,
    check_operator,
    floats,
    integers,
    model_proto,
    node,
    run,
    run_onnxruntime,
    single_operator,
)
from onnxruntime import quantization
from plans import Runner, plan_of

import anygpu

MICROSOFT = "com.microsoft"


def codes(*shape, dtype=np.uint8, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return integers(limits.min, limits.max + 1, *shape, seed=seed, dtype=np.int32).astype(dtype)


def scales(*shape, dtype=np.float32):
    return np.asarray(0.01 + np.abs(floats(*shape, seed=5)) / 50, dtype)


def with_contributed(proto):
    proto.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return proto.SerializeToString()


def contributed(op_type, *inputs, **attributes):
    data, feeds = single_operator(op_type, *inputs, domain=MICROSOFT)
    proto = onnx.load_from_string(data)
    proto.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    return with_contributed(proto), feeds


def weight_bytes(model, feeds):
    with anygpu.load(model, device="webgpu") as loaded:
        return loaded.statistics(feeds).weight_bytes


def assert_within_a_step(actual, expected):
    """Two float computations may fall on either side of a tie, but seldom."""
    steps = np.abs(actual[0].astype(int) - expected[0])
    assert actual[0].dtype == expected[0].dtype and steps.max() <= 1 and steps.mean() < 0.02


def test_values_on_and_beside_ties_round_as_on_a_cpu(device):
    scale = np.concatenate([[2, 3, 7, 0.1], np.abs(floats(252)) + 1e-3]).astype(np.float32)
    ties = (np.arange(-130, 130, dtype=np.float32)[:, None] + 0.5) * scale
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    check_operator(device, "QuantizeLinear", x, scale, np.zeros(256, np.int8))


@pytest.mark.parametrize("x", [floats(5, 70), np.abs(floats(9)), -np.abs(floats(9)), np.zeros(4, np.float32)])
def test_dynamic_quantisation(device, x):
    check_operator(device, "DynamicQuantizeLinear", x, outputs=3)


def test_an_unsigned_zero_point(device):
    model, feeds = single_operator("DequantizeLinear", np.arange(8, dtype=np.uint8), 0.5, np.uint8(4))
    assert_same(run(model, feeds, device), [np.arange(-2, 2, 0.5, dtype=np.float32)])


@pytest.mark.parametrize(
    ("dtype", "scale_shape", "layout", "most_bits"),
    [
        (np.int8, (), {}, 9),
        (np.uint8, (90,), {"axis": 1}, 9),
        (np.int8, (200,), {"axis": 0}, 9),
        (np.int16, (90,), {"axis": 1}, 17),
        (ml_dtypes.int4, (7, 90), {"axis": 0, "block_size": 32}, 6),
        (ml_dtypes.uint4, (200, 3), {"axis": 1, "block_size": 32}, 6),
    ],
)
@pytest.mark.parametrize("reader", ["MatMul", "Gemm", "Gather"])
def test_dequantised_weights_stay_packed(dtype, scale_shape, layout, most_bits, reader):
    weights = {"q": codes(200, 90, dtype=dtype), "s": scales(*scale_shape), "z": codes(*scale_shape, dtype=dtype)}
    last, x = {
        "MatMul": (node("MatMul", "x w", "y"), floats(3, 200) / 30),
        "Gemm": (node("Gemm", "x w", "y", transB=1), floats(3, 90) / 30),
        "Gather": (node("Gather", "w x", "y"), integers(-200, 200, 2, 5)),
    }[reader]
    feeds = {"x": x / 256 if dtype is np.int16 and reader != "Gather" else x}
    model = model_proto([node("DequantizeLinear", "q s z", "w", **layout), last], feeds, ["y"], weights)
    check_model(model.SerializeToString(), feeds, "webgpu")
    assert 8 * weight_bytes(model.SerializeToString(), feeds) <= most_bits * 200 * 90


BATCH_NORM = node("BatchNormalization", "a gain gain gain gain", "y")


@pytest.mark.parametrize(
    ("shape", "axis", "nodes", "x"),
    [
        ((32, 17, 3, 3), 0, [node("Conv", "x w", "a"), BATCH_NORM], (1, 17, 5, 5)),
        ((32, 16, 3, 3), 1, [node("Conv", "x w", "y", group=2)], (1, 32, 5, 5)),
        ((512, 1, 3, 3), 0, [node("Conv", "x w", "y", group=512)], (1, 512, 4, 4)),
        ((32, 30, 5), 0, [node("Conv", "x w", "y")], (1, 30, 9)),
        ((32, 18, 3, 3), 1, [node("ConvTranspose", "x w", "y", strides=[2, 2])], (1, 32, 3, 3)),
        ((3, 50, 30), 0, [node("MatMul", "x w", "y")], (3, 2, 50)),
        ((70, 90), 0, [node("MatMul", "w x", "y")], (90, 2)),
        ((70, 180), 1, [node("Split", "w", "u v", axis=1, num_outputs=2), node("MatMul", "x v", "y")], (2, 70)),
        ((70, 9, 10), 2, [node("Flatten", "w", "v"), node("MatMul", "x v", "y")], (2, 70)),
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_weights_seen_through_views(shape, axis, nodes, x, dtype):
    weights = {"q": codes(*shape, dtype=dtype), "s": scales(shape[axis]) / 9, "z": codes(shape[axis], dtype=dtype)}
    feeds, first = {"x": floats(*x) / 4}, node("DequantizeLinear", "q s z", "w", axis=axis)
    proto = model_proto([first, *nodes], feeds, ["y"], weights | {"gain": 1 + scales(32)})
    check_model(proto.SerializeToString(), feeds, "webgpu")
    stored = [buffer.bytes for buffer in plan_of(proto.SerializeToString(), feeds).buffers if buffer.role == "weight"]
    assert sum(stored) < 2 * weights["q"].size


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "dtype"),
    [
        (4, 32, None, np.float32),
        (4, 16, "packed", np.float32),
        (4, 64, "float", np.float32),
        (4, 32, "packed", np.float16),
        (8, 32, "packed", np.float32),
        (8, 128, None, np.float32),
        (2, 32, None, np.float32),
    ],
)
def test_matmul_n_bits(device, bits, block, zeros, dtype):
    depth, columns = 200, 94
    blocks = -(-depth // block)
    zero = {"packed": codes(columns, -(-blocks * bits // 8)), "float": 8 + floats(columns, blocks), None: None}[zeros]
    model, feeds = contributed(
        "MatMulNBits",
        floats(2, 3, depth, dtype=dtype) / 8,
        Stored(codes(columns, blocks, block * bits // 8)),
        Stored(scales(columns, blocks, dtype=dtype)),
        zeros and Stored(zero),
        None,
        Stored(floats(columns, dtype=dtype)),
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
    )
    check_model(model, feeds, device)
    assert 8 * weight_bytes(model, feeds) <= (bits + 3.5) * depth * columns


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_block_quantized(device, dtype, has_zeros):
    per_item = 2 if dtype is np.uint8 else 1
    data, zeros = codes(100, 96 // per_item, dtype=dtype), codes(100, -(-3 // per_item), dtype=dtype)
    inputs = [Stored(data), integers(0, 100, 2, 4), Stored(scales(100, 3)), *[Stored(zeros)] * has_zeros]
    check_model(*contributed("GatherBlockQuantized", *inputs, block_size=32), device)


def test_integer_sums_are_exact_past_float32(device):
    a, b = integers(200, 256, 3, 2000, dtype=np.uint8), integers(200, 256, 2000, 6, dtype=np.uint8)
    check_operator(device, "MatMulInteger", a, Stored(b), np.uint8(1), Stored(np.arange(6, dtype=np.uint8)))


@pytest.mark.parametrize(("inputs", "outputs", "group"), [(32, 32, 1), (3, 8, 1), (512, 512, 512), (32, 40, 2)])
def test_each_kernel_convolves_integers(inputs, outputs, group):
    x, w = codes(1, inputs, 6, 5), Stored(codes(outputs, inputs // group, 3, 3))
    model, feeds = single_operator("ConvInteger", x, w, np.uint8(9), Stored(np.uint8(120)), group=group, pads=[1] * 4)
    families = {}

    def first_of_each(node, candidates):
        families.update(
            {each.name.split(":")[0]: each.name for each in candidates[::-1] if node.primitive.name == "conv"}
        )
        return candidates[0]

    Runner(model, choose=first_of_each).plan(feeds)
    for name in families.values():
        runner = Runner(model, choose=lambda _, offered, name=name: max(offered, key=lambda each: each.name == name))
        assert_same(runner.run(feeds), run_onnxruntime(model, feeds))


X = (codes(2, 6, 5, 5), Stored(0.02), Stored(np.uint8(120)))
OTHER = (codes(2, 6, 5, 5, seed=1), Stored(0.013), Stored(np.uint8(90)))
RESULT = (Stored(0.0171), Stored(np.uint8(101)))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QLinearAdd", (*X, *OTHER, *RESULT), {}),
        ("QLinearMul", (*X, *OTHER, *RESULT), {}),
        ("QLinearWhere", (floats(2, 6, 5, 5) > 0, *X, *OTHER, *RESULT), {}),
        ("QLinearSigmoid", (*X, *RESULT), {}),
        ("QLinearLeakyRelu", (*X, *RESULT), {"alpha": 0.2}),
        ("QLinearConcat", (*RESULT, *X, *OTHER), {"axis": 1}),
        ("QLinearAveragePool", (*X, *RESULT), {"kernel_shape": [3, 3], "pads": [1] * 4, "channels_last": 1}),
        ("QLinearGlobalAveragePool", (*X, *RESULT), {}),
        ("QLinearSoftmax", (*X, Stored(1 / 256), Stored(np.uint8(0))), {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", (*X, Stored(1 / 256), Stored(np.uint8(0))), {"axis": 2, "opset": 12}),
        ("QuantizeLinear", (floats(4, 6), *RESULT), {}),
    ],
)
def test_operators_on_codes(op_type, inputs, attributes):
    model, feeds = contributed(op_type, *inputs, **attributes)
    assert_within_a_step(run(model, feeds, "webgpu"), run_onnxruntime(model, feeds))


def test_products_with_float_results(device):
    a, b, by_column = codes(5, 40), Stored(codes(40, 12)), (Stored(scales(12)), Stored(codes(12)))
    bias, zero = Stored(floats(12)), np.uint8(100)
    check_model(*contributed("DynamicQuantizeMatMul", floats(5, 40), b, *by_column, bias), device)
    check_model(*contributed("MatMulIntegerToFloat", a, b, 0.02, by_column[0], zero, by_column[1], bias), device)
    whole_bias = Stored(integers(-999, 999, 12, dtype=np.int32))
    check_model(*contributed("QGemm", a.T, 0.02, zero, b, *by_column, whole_bias, transA=1, alpha=0.5), device)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.pending = [feeds]

    def get_next(self):
        return self.pending.pop() if self.pending else None


@pytest.fixture(scope="module", params=["QDQ", "QOperator", "dynamic"])
def network(request, tmp_path_factory):
    """A small classifier before and after ONNX Runtime's quantiser, and its feeds."""
    nodes = [
        node("Conv", "x w1 b1", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b w2", "c", pads=[1] * 4),
        node("Add", "b c", "d"),
        node("MaxPool", "d", "e", kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", "e", "f"),
        node("Gemm", "f w3 b3", "y", transB=1),
    ]
    weights = {"w1": floats(32, 16, 3, 3) / 12, "w2": floats(32, 32, 3, 3) / 17, "w3": floats(50, 288) / 17}
    feeds = {"x": floats(2, 16, 6, 6)}
    proto = model_proto(nodes, feeds, ["y"], weights | {"b1": floats(32), "b3": floats(50)})
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2, 50]))
    before, after = (tmp_path_factory.mktemp("network") / "model.onnx" for _ in range(2))
    onnx.save(proto, before)
    # With weights of the full range, ONNX Runtime's sums saturate on some processors.
    if request.param == "dynamic":
        quantization.quantize_dynamic(before, after, reduce_range=True)
    else:
        options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(
            before, after, Calibration(feeds), quantization.QuantFormat[request.param], **options
        )
    return before.read_bytes(), after.read_bytes(), feeds


def test_a_quantised_network(device, network):
    before, after, feeds = network
    (actual,), (expected,), (exact,) = run(after, feeds, device), *(run_onnxruntime(m, feeds) for m in (after, before))
    assert np.abs(actual - expected).mean() < 0.1 * np.abs(exact - expected).mean()


def test_a_quantised_network_stays_small(network):
    before, after, feeds = network
    assert weight_bytes(after, feeds) < 0.3 * len(before)


def test_an_export_with_4_and_8_bit_weights(site):
    nodes = [
        node("DynamicQuantizeMatMul", "x bytes step", "a", domain=MICROSOFT),
        node("DequantizeLinear", "nibbles steps", "w", axis=0, block_size=32),
        node("MatMul", "a w", "y"),
    ]
    weights = {"bytes": codes(64, 96), "step": 1e-4, "nibbles": codes(96, 50, dtype=ml_dtypes.int4)}
    proto = model_proto(nodes, {"x": (np.float32, ["rows", 64])}, ["y"], weights | {"steps": scales(3, 50)})
    model, runs = with_contributed(proto), [{"x": floats(rows, 64)} for rows in (3, 7)]
    for feeds, outputs in zip(runs, site.run(site.export(model, runs[0]), *runs)):
        assert not isinstance(outputs, str), outputs
        assert_same([outputs["y"]], run_onnxruntime(model, feeds))


def test_products_that_share_an_input_merge_and_stay_packed():
    nodes, weights, feeds = [], {}, {"x": floats(3, 64)}
    for seed, name in enumerate("qkv"):
        weights |= {f"{name}_codes": codes(96, 2, 16, seed=seed), f"{name}_scales": scales(96, 2) * (seed + 1)}
        inputs = f"x {name}_codes {name}_scales"
        nodes.append(node("MatMulNBits", inputs, f"{name}_rows", domain=MICROSOFT, K=64, N=96, bits=4, block_size=32))
        nodes.append(node("Transpose", f"{name}_rows", name))
    model = with_contributed(model_proto(nodes, feeds, list("qkv"), weights))
    check_model(model, feeds, "webgpu")
    assert sum(step.kernel.startswith("blocks") for step in plan_of(model, feeds).steps) == 1
    assert weight_bytes(model, feeds) < 0.8 * 3 * 64 * 96


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (single_operator("DequantizeLinear", codes(4, 6), scales(5)), "scale or zero point has shape"),
        (single_operator("QuantizeLinear", floats(4, 6), scales(4, 2), block_size=2), "scale or zero point has shape"),
        (contributed("MatMulNBits", floats(1, 32), codes(4, 1, 8), scales(4), K=32, N=4, block_size=32), "B has shape"),
        (
            contributed("MatMulNBits", floats(1, 32), codes(4, 12), scales(4), K=32, N=4, block_size=32, bits=3),
            "bits=3",
        ),
    ],
)
def test_parameters_that_do_not_fit_are_refused(model, message):
    with pytest.raises(anygpu.Error, match=message):
        run(*model, "numpy")
