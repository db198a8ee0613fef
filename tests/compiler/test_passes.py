"""What each pass saves, seen in the plan, with the result checked against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import build, check_model, floats, integers, node
from plans import kernels_of, plan_of


def checked_kernels(nodes, feeds, weights=None, outputs=("y",)):
    model = build(nodes, feeds, outputs, weights)
    check_model(model, feeds, "webgpu")
    return kernels_of(model, feeds)


def test_a_residual_block_is_two_dispatches_with_every_node_named():
    nodes = [
        node("Pad", "x pads", "padded", name="pad"),
        node("Conv", "padded w", "c", name="conv"),
        node("BatchNormalization", "c gamma beta mean variance", "normed", name="norm"),
        node("Relu", "normed", "active", name="relu"),
        node("Conv", "active w beta", "d", pads=[1] * 4, name="conv2"),
        node("Add", "d active", "sum", name="add"),
        node("HardSwish", "sum", "y", name="swish"),
    ]
    weights = {"pads": [0, 0, 1, 1] * 2, "w": floats(24, 24, 3, 3) / 15, "variance": np.abs(floats(24)) + 1}
    weights |= {name: floats(24, seed=seed) for seed, name in enumerate(["gamma", "beta", "mean"])}
    feeds = {"x": floats(1, 24, 6, 6)}
    assert checked_kernels(nodes, feeds, weights) == ["implicit GEMM"] * 2
    first, second = plan_of(build(nodes, feeds, ["y"], weights), feeds).steps
    assert {"pad", "conv", "norm", "relu"} <= set(first.sources)
    assert {"conv2", "add", "swish"} <= set(second.sources)
    assert len(first.reads) == 3, "batch norm's scale is in the filter, and only its shift is left"


def test_constants_shapes_and_dead_nodes_cost_nothing():
    nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape zero one", "rows"),
        node("Concat", "rows minus", "flat", axis=0),
        node("Reshape", "x flat", "matrix"),
        node("Exp", "w", "folded"),
        node("MatMul", "matrix folded", "y"),
        node("Softmax", "x", "dead"),
    ]
    weights = {"zero": [0], "one": [1], "minus": [-1], "w": floats(120, 80) / 9 - 3}
    assert checked_kernels(nodes, {"x": floats(2, 10, 12)}, weights) == ["matmul"]


def test_spelled_out_layer_norm_and_gelu():
    nodes = [
        node("ReduceMean", "x last", "mean"),
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "squares"),
        node("ReduceMean", "squares last", "variance"),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Div", "centred deviation", "normed"),
        node("Div", "normed root", "narrow"),
        node("Erf", "narrow", "erf"),
        node("Add", "erf one", "gate"),
        node("Mul", "normed gate", "double"),
        node("Mul", "double half", "y"),
    ]
    weights = {"last": [-1], "two": 2.0, "epsilon": 1e-5, "root": 2**0.5, "one": 1.0, "half": 0.5}
    feeds = {"x": floats(3, 40)}
    assert checked_kernels(nodes, feeds, weights) == ["normalize"]
    assert "gelu(" in plan_of(build(nodes, feeds, ["y"], weights), feeds).shaders[0]


def test_spelled_out_rms_norm_and_softmax():
    nodes = [
        node("Mul", "x x", "squares"),
        node("ReduceMean", "squares last", "power"),
        node("Add", "power epsilon", "padded"),
        node("Sqrt", "padded", "size"),
        node("Reciprocal", "size", "factor"),
        node("Mul", "x factor", "normed"),
        node("ReduceMax", "normed last", "peak"),
        node("Sub", "normed peak", "shifted"),
        node("Exp", "shifted", "powers"),
        node("ReduceSum", "powers last", "total"),
        node("Div", "powers total", "y"),
    ]
    assert checked_kernels(nodes, {"x": floats(3, 40)}, {"last": [-1], "epsilon": 1e-5}) == ["normalize", "softmax"]


def self_attention(*scoring):
    """Two heads of 8, with `scoring` taking "raw" to "weights"."""
    nodes = []
    for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
        nodes += [
            node("MatMul", f"x w{name}", f"{name}0"),
            node("Add", f"{name}0 b{name}", f"{name}1"),
            node("Reshape", f"{name}1 heads", f"{name}2"),
            node("Transpose", f"{name}2", name, perm=order),
        ]
    nodes += [node("MatMul", "q k", "raw"), *scoring, node("MatMul", "weights v", "mixed")]
    nodes += [node("Transpose", "mixed", "joined", perm=[0, 2, 1, 3]), node("Reshape", "joined flat", "y")]
    weights = {"heads": [0, 0, 2, 8], "flat": [0, 0, 16], "scale": 3.0, "lowest": -3e38, "zero": 0.0}
    for seed, name in enumerate("qkv"):
        weights |= {f"w{name}": floats(16, 16, seed=seed) / 4, f"b{name}": floats(16, seed=seed)}
    bias = np.where(integers(0, 3, 2, 1, 9, 9) > 0, 0, -np.inf).astype(np.float32)
    bias[0, 0, 4] = -np.inf
    return nodes, {"x": floats(2, 9, 16), "bias": bias, "drop": integers(0, 3, 2, 1, 1, 9) == 0}, weights


@pytest.mark.parametrize(
    "scoring",
    [
        [node("Div", "raw scale", "s"), node("Softmax", "s", "weights")],
        [node("Where", "drop lowest raw", "s"), node("Softmax", "s", "weights")],
        [node("Add", "bias raw", "s"), node("Div", "s scale", "t"), node("Softmax", "t", "weights")],
        [
            node("Add", "raw bias", "s"),
            node("Softmax", "s", "p"),
            node("IsNaN", "p", "empty"),
            node("Where", "empty zero p", "weights"),
        ],
    ],
)
def test_self_attention_is_one_product_and_one_streaming_kernel(scoring):
    assert checked_kernels(*self_attention(*scoring)) == ["matmul", "streaming attention"]


def test_attention_whose_weights_are_wanted_still_gives_them():
    kernels = checked_kernels(*self_attention(node("Softmax", "raw", "weights")), outputs=["y", "weights"])
    assert "softmax" in kernels


def test_attention_too_wide_for_workgroup_memory_runs_as_its_decomposition():
    feeds = {"q": floats(5, 2048) / 40, "k": floats(2048, 6), "v": floats(6, 2048)}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    assert "softmax" in checked_kernels(nodes, feeds)


def test_transposes_cancel_through_pools_resizes_and_concats():
    nodes = [
        node("Conv", "x w", "a"),
        node("MaxPool", "a", "small", kernel_shape=[2, 2], strides=[2, 2]),
        node("Resize", ["small", "", "scales"], "large"),
        node("Concat", "a large", "both", axis=1),
        node("Conv", "both v", "y", pads=[1] * 4),
    ]
    weights = {"w": floats(20, 3, 1, 1), "v": floats(20, 40, 3, 3) / 20, "scales": [1.0, 1.0, 2.0, 2.0]}
    kernels = checked_kernels(nodes, {"x": floats(1, 3, 8, 8)}, weights)
    assert kernels == ["implicit GEMM", "pool", "pointwise", "implicit GEMM"]


def test_products_write_straight_into_a_concatenation():
    nodes = [node("MatMul", "x v", "a"), node("MatMul", "x w", "b"), node("Concat", "a b", "y", axis=1)]
    assert checked_kernels(nodes, {"x": floats(5, 6)}, {"v": floats(6, 3), "w": floats(6, 8)}) == ["matmul"] * 2


def test_buffers_are_reused_along_a_chain():
    nodes = [node("Softmax", f"t{i}", f"t{i + 1}") for i in range(30)]
    feeds = {"t0": floats(64, 64)}
    assert plan_of(build(nodes, feeds, ["t30"]), feeds).bytes("activation", {}) == 2 * 64 * 64 * 4


def test_a_long_elementwise_chain_is_cut_into_bounded_kernels():
    nodes = [node("Sin" if i % 2 else "Neg", f"t{i}", f"t{i + 1}") for i in range(1500)]
    assert 20 < len(checked_kernels(nodes, {"t0": floats(7)}, outputs=["t1500"])) < 40


def test_a_nodes_name_stays_a_comment_in_its_shader(chromium):
    name = "a\n}*/ @compute \u2028 fn main() {\r\0"
    feeds = {"x": floats(4)}
    model = build([node("Relu", "x", "y", name=name)], feeds, ["y"])
    check_model(model, feeds, "webgpu")
    shaders = plan_of(model, feeds).shaders
    assert shaders[0].count("fn main(") == 2
    assert chromium.problems(shaders) == []
