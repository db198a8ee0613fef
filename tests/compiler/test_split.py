"""Tensors larger than a binding. Most tests lower the device's limits to a few KiB, so that small models are cut.

Set ANYGPU_SEEDS, as in "100:400", to try more random graphs.
"""

import dataclasses
import functools
import os
import random

import numpy as np
import pytest
from onnx_models import (
    Stored,
    assert_same,
    build,
    floats,
    graph,
    integers,
    model_proto,
    node,
    run_onnxruntime,
    single_operator,
)
from plans import Runner, plan_of
from random_graphs import RandomGraph

import anygpu
from anygpu import ops
from anygpu.codegen.target import Target
from anygpu.export import variants
from anygpu.plan import resolve

pytestmark = pytest.mark.slow

SEEDS = range(*map(int, os.environ.get("ANYGPU_SEEDS", "3:6").split(":")))
BINDING = 4096


def limited(binding):
    device = anygpu.devices()[0].with_browser_limits()
    limits = {"max-storage-buffer-binding-size": binding, "max-buffer-size": max(2 * binding, 2 * BINDING)}
    return dataclasses.replace(device, limits={**device.limits, **limits})


@pytest.fixture(scope="module")
def small():
    return limited(BINDING)


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype == np.float32:
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5 * max(1, np.nanmax(np.abs(wanted))))
        else:
            assert_same([got], [wanted])


def check(runner, model, feeds):
    assert_close(runner.run(feeds), run_onnxruntime(model, feeds))


def case(op_type, *inputs, why, **attributes):
    return pytest.param(op_type, inputs, attributes, id=f"{op_type}, {why}")


def weight(*shape):
    return Stored(floats(*shape))


PICTURE = floats(1, 4, 23, 19)
LINE = floats(2500)
TIES = integers(0, 40, 2500).astype(np.float32)
CASES = [
    case("Add", floats(3, 1, 301), floats(2, 1), why="broadcast"),
    case("Add", integers(-9, 9, 1500), Stored(integers(-9, 9, 1500, seed=1)), why="int64"),
    case("Cast", integers(0, 255, 5000, dtype=np.uint8), to=1, why="packed input"),
    case("Identity", LINE, why="input as output"),
    case("Identity", Stored(integers(0, 2**40, 900)), why="constant output"),
    case("Transpose", floats(7, 13, 17), perm=[2, 0, 1], why="three axes"),
    case("Reshape", floats(3, 1001), Stored([7, 429]), why="rows that do not line up"),
    case("Slice", LINE, *map(Stored, ([2400], [5], [0], [-3])), why="backwards"),
    case("Concat", floats(700), weight(1500), floats(9), axis=0, why="along the cut"),
    case("Pad", floats(40, 30), Stored([45, 1, 3, 2]), Stored(2.0), why="wide"),
    case("Pad", LINE, Stored([30, 700]), mode="reflect", why="reflect"),
    case("Pad", LINE, Stored([3, 5]), mode="edge", why="edge"),
    case("Pad", floats(40, 30), Stored([2, 1, 3, 2]), mode="wrap", why="wrap"),
    case("MatMul", floats(150, 16), weight(16, 12), why="rows"),
    case("MatMul", floats(2, 16), weight(16, 203), why="columns"),
    case("MatMul", floats(6, 20, 12), floats(1, 12, 20), why="batch"),
    case("MatMul", floats(1, 900), weight(900, 3), why="depth"),
    case("Gather", weight(300, 8), [0, 299, -1, 150, -300], why="columns of a table"),
    case("Gather", weight(2500), [[0, 2499, -1], [1250, 1249, -2500]], why="rows of a table"),
    case("Gather", floats(9, 8), integers(-9, 9, 300), why="many indices"),
    case("GatherND", floats(50, 50), integers(-50, 50, 6, 2), why="two indexed axes"),
    case("ScatterND", LINE, [[0], [-1], [1250], [1250]], floats(4), reduction="add", why="large data"),
    case("ScatterElements", floats(9), integers(0, 9, 1500), floats(1500), reduction="max", why="many updates"),
    case("Conv", PICTURE, weight(6, 4, 3, 3), weight(6), pads=[1, 2, 0, 1], dilations=[2, 1], why="halo"),
    case("Conv", PICTURE, weight(4, 1, 3, 3), group=4, strides=[2, 2], pads=[1] * 4, why="depthwise"),
    case("Conv", floats(1, 30, 3, 3), weight(36, 10, 3, 3), group=3, pads=[1] * 4, why="groups of filters"),
    case("Conv", floats(1, 48, 3, 3), weight(4, 48, 3, 3), why="depth"),
    case("ConvTranspose", PICTURE, weight(4, 1, 3, 3), strides=[2, 2], pads=[1, 0, 0, 1], why="halo"),
    case("ConvTranspose", floats(1, 2, 300), weight(2, 2, 2), strides=[5], output_padding=[3], why="gaps"),
    case("MaxPool", floats(1, 1, 50, 41), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, why="halo"),
    case("AveragePool", PICTURE, kernel_shape=[3, 2], pads=[1, 0, 1, 1], why="edges"),
    case("Resize", floats(1, 1, 36, 30), None, Stored([1, 1, 1.3, 1.2]), mode="linear", why="linear"),
    case("Resize", floats(1, 1, 30, 20), None, Stored([1.0, 1, 2, 2]), why="nearest"),
    case("ReduceMean", floats(2501), why="all"),
    case("ReduceMax", floats(300, 7), Stored([0]), why="columns"),
    case("Softmax", floats(50, 40), why="rows"),
    case("LogSoftmax", LINE, why="one long row"),
    case("LayerNormalization", LINE + 100, weight(2500), why="one long row"),
    case("CumSum", integers(-9, 9, 2500), Stored(0), why="one long row"),
    case("ArgMax", TIES, why="ties"),
    case("TopK", TIES, Stored([70]), outputs=2, why="ties"),
    case("TopK", floats(30, 50), Stored([3]), largest=0, outputs=2, why="rows"),
    case("Attention", *floats(3, 1, 4, 40, 8), is_causal=1, opset=23, why="heads and rows"),
    case("Attention", floats(1, 1, 2, 8), *floats(2, 1, 1, 200, 8), opset=23, why="keys"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES)
def test_an_operator_in_shards(op_type, inputs, attributes, small):
    model, feeds = single_operator(op_type, *inputs, **attributes)
    check(Runner(model, small), model, feeds)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_in_shards(seed):
    made, picker = RandomGraph(seed, steps=8), random.Random(seed)
    largest = 4 * max(map(np.prod, made.shapes.values()))
    device = limited(max(2048, 1 << int(largest // 3).bit_length() - 1))
    runner = Runner(model := made.model(), device, lambda node, candidates: picker.choice(candidates[:8]))
    check(runner, model, {"x": floats(*made.shape)})
    batch, *middle, width = made.shape
    for shape in ((batch + 1, width + 1), (batch + 1, width), (batch, width + 1)):
        feeds = {"x": floats(shape[0], *middle, shape[1])}
        try:
            expected = run_onnxruntime(model, feeds)
        except Exception:  # The graph's constants fix this size.
            continue
        assert_close(runner.run(feeds), expected)


@pytest.mark.parametrize("table", [(300, 8), (2500,)])
def test_an_index_out_of_range_is_still_reported(table, small):
    model = build([node("Gather", "w i", "y", name="embed")], {"i": np.int64([1])}, ["y"], {"w": floats(*table)})
    for index in (table[0], -table[0] - 1):
        with pytest.raises(anygpu.InputError, match=f'"embed" got index {index}, but its axis has {table[0]} entries'):
            anygpu.load(model, device=small).run({"i": np.int64([index])})


def test_an_input_in_shards_keeps_64_bits(small):
    model, feeds = single_operator("Neg", np.append(integers(0, 9, 1500), 2**32 + 1))
    np.testing.assert_array_equal(anygpu.load(model, device=small)(feeds["x0"]), -feeds["x0"])


def test_partial_sums_of_float16_do_not_overflow(small):
    row = np.repeat(np.float16([300, -300]), 512)[None]
    model, feeds = single_operator("MatMul", row, Stored(np.full((1024, 1), 100, np.float16)))
    assert Runner(model, small).run(feeds)[0].tolist() == [[0]]


def test_a_size_that_outgrows_its_plan_gets_one_in_shards(small):
    model = build([node("Softmax", "x", "y")], {"x": (np.float32, [1, "rows", 8])}, ["y"])
    runner, used = Runner(model, small), []
    for rows in (10, 20, 128, 200, 30, 200, 700):
        check(runner, model, {"x": floats(1, rows, 8)})
        used.append(runner.engine.latest)
    assert used[1] is used[2] is used[4]
    assert used[3] is used[5]
    assert used[1].plan.guards == ()


def test_a_weight_in_shards_leaves_the_length_symbolic(small):
    steps = [node("Gather", "w i", "e"), node("Transpose", "w", "t"), node("MatMul", "e t", "s")]
    steps.append(node("ArgMax", "s", "y", axis=-1))
    model = build(steps, {"i": (np.int64, [1, "length"])}, ["y"], {"w": floats(100, 24)})
    runner, used = Runner(model, small), []
    for length in (2, 3, 9, 1):
        check(runner, model, {"i": integers(0, 100, 1, length)})
        used.append(runner.engine.latest)
    assert used[1] is used[2] is used[3]


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_stay_packed_in_their_shards(bits):
    codes = integers(0, 256, 520, 8, 4 * bits, dtype=np.uint8)
    step = node("MatMulNBits", "x codes scales", "y", domain="com.microsoft", K=256, N=520, bits=bits, block_size=32)
    feeds = {"x": floats(2, 256)}
    proto = model_proto([step], feeds, ["y"], {"codes": codes, "scales": floats(520, 8) / 100})
    proto.opset_import.add(domain="com.microsoft", version=1)
    runner = Runner(model := proto.SerializeToString(), limited(48 << 10))
    check(runner, model, feeds)
    assert runner.plan(feeds).bytes("weight", {}) < 1.5 * codes.nbytes


def test_a_count_that_is_read_back_may_outgrow_a_binding(small):
    steps = [node("NonZero", "x", "i"), node("Gather", "w i", "y")]
    model = build(steps, {"x": floats(100)}, ["y"], {"w": floats(100, 24)})
    runner = Runner(model, small)
    for count in (3, 90, 5):
        check(runner, model, {"x": np.float32(np.arange(100) < count)})


def test_a_weight_inside_a_branch(small):
    def branch(name):
        return graph(
            [node("MatMul", ["x", name], [f"{name}x"])], {}, [f"{name}x"], {name: floats(100, 30, seed=len(name))}
        )

    steps = [node("ReduceSum", "x", "s", keepdims=0), node("Less", "s zero", "c")]
    steps.append(node("If", "c", "y", then_branch=branch("a"), else_branch=branch("bb")))
    model = build(steps, {"x": floats(1, 100)}, ["y"], {"zero": 0.0})
    runner = Runner(model, small)
    for sign in (1, -1):
        check(runner, model, {"x": sign * floats(1, 100)})


def test_eager_tensors_in_shards(small):
    x = floats(1500)
    np.testing.assert_array_equal(np.asarray(anygpu.tensor(x, device=small) * 2), x * 2)
    with pytest.raises(anygpu.UnsupportedError, match="takes 10,000 bytes"):
        np.asarray(anygpu.tensor(LINE, device=small) * 2)


@pytest.mark.parametrize(
    "warp",
    [lambda x: ops.rotate_with_offset(x, 0.3), lambda x: ops.resize(x, (33, 27))],
    ids=["turn", "resize"],
)
def test_a_picture_is_warped_in_shards(warp, small):
    x = floats(1, 30, 30, 2)
    assert_close(*([np.asarray(warp(anygpu.tensor(x, device=device)))] for device in (small, "numpy")))


def test_what_cannot_be_cut_is_refused_by_name(small):
    steps = [node("TopK", "x k", "values places", name="sort")]
    with pytest.raises(anygpu.UnsupportedError, match='node "sort" needs a tensor of 20,000 bytes in one piece'):
        anygpu.load(build(steps, {"x": LINE}, ["places"], {"k": [2500]}), device=small).run({"x": LINE})


def test_a_tensor_that_is_never_stored_is_not_cut():
    steps = [node("Sub", "a b", "d"), node("ReduceMax", "d axes", "y")]
    feeds = {"a": floats(20_000, 1), "b": floats(1, 20_000)}
    model = build(steps, feeds, ["y"], {"axes": [1]})
    assert plan_of(model, feeds).shaders == plan_of(model, feeds, Target(binding_bytes=2**31 - 16)).shaders


def test_an_export_has_its_activations_in_shards(site, monkeypatch):
    monkeypatch.setattr(variants, "Target", functools.partial(Target, binding_bytes=BINDING))
    feeds = {"x": floats(40, 1)}
    steps = [node("Transpose", "x", "t"), node("MatMul", "x t", "outer"), node("ReduceMax", "outer axes", "y")]
    model = build(steps, feeds, ["y"], {"axes": [0]})
    (outputs,) = site.run(site.export(model, feeds), feeds)
    assert_same([outputs["y"]], run_onnxruntime(model, feeds))


def test_an_input_and_an_output_past_the_limits_of_browsers(browser_limits):
    x = np.arange(33_554_433, dtype=np.float32)
    model, feeds = single_operator("Add", x, Stored(1.0))
    with anygpu.load(model, device=browser_limits) as loaded:
        assert np.array_equal(loaded.run(feeds)["y0"], x + 1)


def test_a_vocabulary_past_the_limits_of_browsers(browser_limits):
    table = np.random.default_rng(0).random((33_000, 1024), np.float32) - 0.5
    steps = [node("Gather", "w i", "e"), node("Transpose", "w", "t"), node("MatMul", "e t", "y")]
    feeds = {"i": np.int64([0, 32_999, 16_500])}
    runner = Runner(build(steps, feeds, ["y"], {"w": table}), browser_limits)
    assert_close(runner.run(feeds), [table[feeds["i"]] @ table.T])
    assert max(resolve(buffer.bytes, {}) for buffer in runner.plan(feeds).buffers) <= 128 << 20
