"""Each kernel is named after the node whose work it does, and lists no node that it has no part in."""

import numpy as np
import pytest
from onnx_models import build, floats, node
from plans import plan_of

import anygpu
from anygpu import ops
from anygpu.codegen.target import Target

X = floats(1, 8, 16, 16)
WEIGHTS = {
    "w": floats(8, 8, 3, 3),
    "twice": [1.0, 1.0, 2.0, 2.0],
    "odd": [1.0, 1.0, 1.7, 1.7],
    "ones": np.ones(8, np.float32),
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "rows": np.arange(40) % 14,
}


def named(op_type, inputs, output, **attributes):
    return node(op_type, inputs, [output], name=output, **attributes)


def blamed(nodes, x=X, weights=WEIGHTS, **options):
    model = build(nodes, {"x": x}, [nodes[-1].output[0]], weights)
    return [step.main_source_first for step in plan_of(model, {"x": x}, **options).dispatches()]


CONV = named("Conv", "x w", "conv")


@pytest.mark.parametrize(
    "after",
    [
        named("Resize", ["conv", "", "twice"], "next", mode="linear"),
        named("Resize", ["conv", "", "odd"], "next", mode="cubic"),
        named("Resize", ["conv", "", "odd"], "next"),
        named("Gather", "conv rows", "next", axis=2),
        named("Pad", "conv pads", "next", mode="reflect"),
        named("Softmax", "conv", "next", axis=1),
        named("ReduceMax", "conv", "next"),
        named("MaxPool", "conv", "next", kernel_shape=[2, 2]),
        named("InstanceNormalization", "conv ones ones", "next"),
    ],
    ids=lambda after: after.op_type,
)
def test_what_follows_a_convolution_has_its_own_kernels(after):
    first, *rest = blamed([CONV, after])
    assert first[0] == "conv" and rest and all(nodes == ["next"] for nodes in rest)


def test_names_do_not_travel_down_a_chain():
    nodes = [
        CONV,
        named("Relu", "conv", "relu"),
        named("Resize", ["relu", "", "twice"], "resize", mode="linear"),
        named("Sigmoid", "resize", "sigmoid"),
        named("Conv", "sigmoid w", "second"),
    ]
    first, *parts, resized, last = blamed(nodes)
    assert (first, resized, last) == (["conv", "relu"], ["resize", "sigmoid"], ["second"])
    assert all(part == ["resize"] for part in parts)


def test_a_transpose_of_the_file_keeps_its_name():
    nodes = [named("Transpose", "x", "turn", perm=[0, 2, 3, 1]), named("Softmax", "turn", "softmax")]
    [kernel] = blamed(nodes)
    assert kernel == ["softmax", "turn"]


def test_what_is_folded_into_a_convolution_comes_second():
    nodes = [
        named("Pad", "x pads", "pad"),
        named("Conv", "pad w", "conv"),
        named("BatchNormalization", "conv ones ones ones ones", "norm"),
    ]
    assert blamed(nodes) == [["conv", "pad", "norm"]]


def test_attention_is_not_blamed_on_its_projections():
    weights = {name: floats(16, 16, seed=seed) for seed, name in enumerate(("wq", "wk", "wv"))}
    nodes = []
    for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
        nodes += [
            named("MatMul", f"x w{name}", name),
            named("Reshape", f"{name} heads", f"{name}_heads"),
            named("Transpose", f"{name}_heads", f"{name}_turned", perm=order),
        ]
    nodes += [
        named("MatMul", "q_turned k_turned", "scores"),
        named("Softmax", "scores", "softmax"),
        named("MatMul", "softmax v_turned", "mixed"),
    ]
    projections, attention = blamed(nodes, floats(1, 32, 16), weights | {"heads": [1, 32, 2, 8]})
    assert sorted(projections) == ["k", "q", "v"]
    assert attention[0] == "scores" and {"softmax", "mixed"} <= set(attention) and not {"q", "k", "v"} & set(attention)


def test_an_error_names_the_node_that_does_the_work():
    nodes = [named("MatMul", "x w", "product"), named("Mul", "product gain", "scale")]
    with pytest.raises(anygpu.UnsupportedError, match='node "product" needs more than'):
        blamed(nodes, floats(8, 8), {"w": floats(8, 8), "gain": floats(8)}, target=Target(storage_buffers=2))


def test_a_profile_names_the_resize():
    model = build(
        [CONV, named("Resize", ["conv", "", "twice"], "resize", mode="linear")], {"x": X}, ["resize"], WEIGHTS
    )
    kernels = anygpu.load(model, "webgpu").profile({"x": X}, runs=1).to_dict()["kernels"]
    assert {(kernel["operator"], *kernel["nodes"]) for kernel in kernels} == {("Conv", "conv"), ("Gather", "resize")}


def test_a_profile_of_a_jit_function_names_the_resize():
    w = floats(3, 3, 16, 4)
    function = anygpu.jit(lambda x: ops.resize(ops.conv2d(x, w), (20, 30)) * 2, device="webgpu")
    kernels = function.profile({"x": X}, runs=1).to_dict()["kernels"]
    assert [kernel["nodes"][0] for kernel in kernels] == ["conv2d", "resize"]
