"""Products of bytes, and dynamic quantisation fused into the kernels on either side of it."""

import dataclasses

import numpy as np
import pytest
from backends import PAGES
from onnx_models import Stored, build, floats, graph, integers, node, run_onnxruntime, single_operator
from plans import Runner, kernels_of, plan_of

import anygpu
from anygpu.codegen.target import Target

WITH_DOTS = Target(has_packed_dots=True)


def codes(dtype, *shape, seed=0):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, seed=seed, dtype=dtype)


def run_each(model, feeds, wanted=lambda names: names):
    """The outputs from each candidate for the product of bytes."""
    offered = {}

    def note(root, candidates):
        offered.update((x.name, None) for x in candidates if x.name.startswith("bytes"))
        return candidates[0]

    plan_of(model, feeds, Runner(model).engine.target, note)
    assert offered
    for name in wanted(sorted(offered)):
        yield name, Runner(model, choose=lambda _, xs, name=name: max(xs, key=lambda x: x.name == name)).run(feeds)


def dynamic_layer(x, y, columns, depth, seed=0):
    """As ONNX Runtime's quantiser writes a product and its bias. Small weights keep its sums from saturating."""
    nodes = [
        node("DynamicQuantizeLinear", x, f"{y}q {y}s {y}z"),
        node("MatMulInteger", f"{y}q {y}w {y}z", f"{y}i"),
        node("Cast", f"{y}i", f"{y}f", to=1),
        node("Mul", f"{y}s {y}ws", f"{y}both"),
        node("Mul", f"{y}f {y}both", f"{y}m"),
        node("Add", f"{y}b {y}m", y),
    ]
    weights = integers(-60, 60, depth, columns, seed=seed, dtype=np.int8)
    return nodes, {
        f"{y}w": weights,
        f"{y}ws": floats(columns, seed=seed) / 300,
        f"{y}b": floats(columns, seed=seed + 9),
    }


def joined(*layers):
    return [x for nodes, _ in layers for x in nodes], {k: v for _, weights in layers for k, v in weights.items()}


def chain(x):
    """Three layers, whose every step is exact, so that ONNX Runtime's result is the only right one."""
    depth = x.shape[-1]
    nodes, weights = joined(*map(dynamic_layer, "xab", "aby", (70, 90, depth), (depth, 70, 90)))
    return nodes, weights


@pytest.mark.slow
def test_every_candidate_sums_exactly():
    a, b, zeros = codes(np.uint8, 37, 1101), codes(np.int8, 1101, 70), codes(np.int8, 70)
    model, feeds = single_operator("MatMulInteger", a, Stored(b), np.uint8(201), Stored(zeros))
    for name, (got,) in run_each(model, feeds):
        np.testing.assert_array_equal(got, (a.astype(int) - 201) @ (b.astype(int) - zeros), name)


def a_few(names):
    """The names are sorted, so these include matrix units where there are any."""
    return names[3], names[-2]


@pytest.mark.parametrize(
    ("left", "right", "a_zero", "b_zero"),
    [(np.uint8, np.uint8, 3, 250), (np.int8, np.int8, 0, 0), (np.int8, np.uint8, -128, 128), (np.uint8, np.int8, 0, 0)],
)
def test_signs_and_zero_points(left, right, a_zero, b_zero):
    a, b = codes(left, 2, 5, 128), codes(right, 128, 36)
    model, feeds = single_operator("MatMulInteger", a, Stored(b), Stored(left(a_zero)), Stored(right(b_zero)))
    for name, (got,) in run_each(model, feeds, a_few):
        np.testing.assert_array_equal(got, (a.astype(int) - a_zero) @ (b.astype(int) - b_zero), name)


@pytest.mark.parametrize(("depth", "columns"), [(33, 130), (63, 67), (1030, 5)])
def test_shallow_and_narrow_products(depth, columns):
    a, b = codes(np.uint8, 3, depth), codes(np.uint8, depth, columns)
    for name, (got,) in run_each(*single_operator("MatMulInteger", a, Stored(b), np.uint8(5)), a_few):
        np.testing.assert_array_equal(got, (a.astype(int) - 5) @ b.astype(int), name)


@pytest.mark.parametrize("channels", [13, 16])
def test_a_convolution_pads_with_the_zero_point(channels):
    operands = codes(np.uint8, 2, channels, 7, 6), Stored(codes(np.uint8, 50, channels, 3, 3)), np.uint8(77)
    model, feeds = single_operator("ConvInteger", *operands, Stored(np.uint8(9)), pads=[1, 2, 0, 1], strides=[2, 1])
    for name, (got,) in run_each(model, feeds, a_few):
        np.testing.assert_array_equal(got, run_onnxruntime(model, feeds)[0], name)


def test_a_convolution_quantises_as_it_loads():
    nodes = [node("DynamicQuantizeLinear", "x", "q s z"), node("ConvInteger", "q w z", "y", pads=[1] * 4)]
    feeds, weights = {"x": floats(1, 12, 7, 6)}, {"w": codes(np.uint8, 40, 12, 3, 3)}
    model = build(nodes, feeds, ["y"], weights)
    assert kernels_of(model, feeds, target=WITH_DOTS) == ["pointwise", "peaks", "bytes"]
    np.testing.assert_array_equal(Runner(model).run(feeds)[0], run_onnxruntime(model, feeds)[0])


def beside_ties(scale):
    halves = (np.arange(-100, 155, dtype=np.float32) + 0.5) * np.float32(scale)
    near = [halves, np.nextafter(halves, np.float32(np.inf)), np.nextafter(halves, np.float32(-np.inf))]
    return np.resize(np.concatenate([np.float32([-100, 155]) * np.float32(scale), *near]), (12, 68))


def test_codes_that_are_never_stored_are_the_same():
    nodes = [node("DynamicQuantizeLinear", "x", "q s z"), node("MatMulInteger", "q w z", "y")]
    inputs, weights = {"x": beside_ties(1)}, {"w": np.eye(68, dtype=np.int8)}
    model = build(nodes, inputs, ["y"], weights)
    assert kernels_of(model, inputs, target=WITH_DOTS) == ["pointwise", "peaks", "bytes"]
    fused, apart = Runner(model), Runner(model)
    apart.engine.target = dataclasses.replace(apart.engine.target, has_packed_dots=False)
    ordinary = [beside_ties(scale) for scale in (1, 0.1, 3.7, 1e-33, 1e33)]
    for x in [*ordinary, *(np.full((12, 68), value, np.float32) for value in (0, 3, -3)), abs(floats(12, 68))]:
        np.testing.assert_array_equal(fused.run({"x": x})[0], run_onnxruntime(model, {"x": x})[0])
    for special in (np.nan, -np.nan, np.inf, -np.inf):
        x = floats(12, 68)
        x[5, 7] = special
        np.testing.assert_array_equal(fused.run({"x": x})[0], apart.run({"x": x})[0])


@pytest.mark.parametrize("where", ["webgpu", "opengl"])
def test_peaks_start_anew_in_each_run(where):
    nodes, weights = chain(x := floats(9, 75))
    model = build(nodes, {"x": (np.float32, ["rows", 75])}, ["y"], weights)
    runs = [{"x": x * size} for size in (100, 1, 0.01, 5, 0)]
    with anygpu.load(model, device=where) as loaded:
        expected = [run_onnxruntime(model, feeds)[0] for feeds in runs]
        for feeds, wanted in zip(runs, expected):
            np.testing.assert_array_equal(loaded(feeds["x"]), wanted)
        for got, wanted in zip(loaded.map(runs), expected, strict=True):
            np.testing.assert_array_equal(got["y"], wanted)
        np.testing.assert_array_equal(loaded(x[:5]), run_onnxruntime(model, {"x": x[:5]})[0])


def test_a_nan_reaches_the_scale():
    nodes, weights = chain(x := floats(9, 75))
    x[3, 3] = np.nan
    assert np.isnan(Runner(build(nodes, {"x": x}, ["y"], weights)).run({"x": x})[0]).all()


def test_peaks_start_anew_in_each_trip_of_a_loop():
    nodes, weights = chain(x := floats(9, 75) * 50)
    nodes += [node("Identity", "go", "again"), node("Mul", "y small", "next")]
    inputs = {"i": np.array(0), "go": np.array(True), "x": x}
    body = graph(nodes, inputs, ["again", "next"], weights | {"small": 0.001})
    feeds = {"start": x, "trips": np.array(70)}
    model = build([node("Loop", ["trips", "", "start"], "end", body=body)], feeds, ["end"])
    np.testing.assert_array_equal(Runner(model).run(feeds)[0], run_onnxruntime(model, feeds)[0])


def test_a_layer_takes_one_dispatch(chromium):
    nodes, weights = chain(x := floats(9, 75))
    model = build(nodes, {"x": x}, ["y"], weights)
    assert kernels_of(model, {"x": x}, target=dataclasses.replace(WITH_DOTS, storage_buffers=16)) == [
        "pointwise", "peaks", "bytes", "bytes", "bytes",
    ]  # fmt: skip
    assert (
        chromium.problems([text for t in (WITH_DOTS, Target()) for text in plan_of(model, {"x": x}, t).shaders]) == []
    )


@pytest.mark.parametrize("backend", ["gles", *PAGES], indirect=True)
def test_exports(backend):
    nodes, weights = chain(x := floats(9, 75))
    model = build(nodes, {"x": x}, ["y"], weights)
    np.testing.assert_array_equal(backend(model, {"x": x})[0], run_onnxruntime(model, {"x": x})[0])


def test_products_of_the_same_codes_merge():
    nodes, weights = joined(*(dynamic_layer("x", name, 64, 72, seed) for seed, name in enumerate("abc")))
    nodes += [node("Transpose", name, name.upper()) for name in "abc"]
    model = build(nodes, feeds := {"x": floats(5, 72)}, list("ABC"), weights)
    assert kernels_of(model, feeds, target=WITH_DOTS).count("bytes") == 1
    for got, wanted in zip(Runner(model).run(feeds), run_onnxruntime(model, feeds)):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("MaxPool", "x", {"kernel_shape": [2, 3]}),
        ("Conv", "x depthwise", {"group": 5}),
        ("Conv", "x dense", {}),
        ("ConvTranspose", "x dense", {"strides": [2, 2]}),
        ("ReduceMin", "x last", {}),
        ("Softmax", "x", {}),
    ],
)
def test_other_kernels_gather_peaks(op_type, operands, attributes):
    """Nothing beyond the tensor's edges may count."""
    nodes = [node(op_type, operands, "a", **attributes), node("Add", "a shift", "y")]
    nodes.append(node("DynamicQuantizeLinear", "y", "q s z"))
    weights = {"depthwise": floats(5, 1, 3, 3), "dense": floats(5, 5, 3, 3), "last": [3], "shift": -0.25}
    model = build(nodes, feeds := {"x": floats(2, 5, 9, 7)}, list("yqsz"), weights)
    runner = Runner(model)
    assert "peaks" not in [step.kernel for step in runner.plan(feeds).steps]
    y, *got = runner.run(feeds)
    for own, wanted in zip(got, run_onnxruntime(*single_operator("DynamicQuantizeLinear", y, outputs=3))):
        np.testing.assert_array_equal(own, wanted)


def test_tensors_larger_than_a_binding():
    nodes, weights = chain(x := floats(60, 75))
    runner = Runner(model := build(nodes, {"x": x}, ["y"], weights))
    runner.engine.target = dataclasses.replace(runner.engine.target, binding_bytes=20_000)
    np.testing.assert_array_equal(runner.run({"x": x})[0], run_onnxruntime(model, {"x": x})[0])
