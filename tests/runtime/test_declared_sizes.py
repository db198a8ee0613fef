"""`sizes=`, the plans that it compiles, and the warning about a model that keeps compiling."""

import dataclasses
import itertools
import math
import random
import warnings

import numpy as np
import pytest
from onnx_models import assert_same, build, floats, node, run_onnxruntime

import anygpu
from anygpu import frontends
from anygpu.codegen.target import Target
from anygpu.codegen.wgsl.kernels.gemm_tiles import Extent, estimate, ranked
from anygpu.compiler import compile_graph
from anygpu.plan import Guard
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.classes import class_for, size_classes
from anygpu.runtime.engine.regions import contains, nearest
from anygpu.runtime.engine.sizes import declared_sizes
from anygpu.runtime.engine.tracing import synthetic_trace

ROWS = {"x": (np.float32, ["batch", "length"])}
RELU = build([node("Relu", "x", "y")], ROWS, ["y"])
SHAPES = [(1, 8), (1, 12), (2, 12), (32, 20), (256, 256)]


def pinning():
    """A Fourier transform has a table for each length."""
    nodes = [node("Unsqueeze", "x last", "real"), node("DFT", "real", "y", name="spectrum")]
    return build(nodes, ROWS, ["y"], {"last": np.array([2])})


def perceptron(width, hidden):
    nodes = [node("MatMul", "x w", "a"), node("Relu", "a", "b"), node("MatMul", "b v", "y")]
    weights = {"w": floats(width, hidden) / width, "v": floats(hidden, width, seed=1)}
    return build(nodes, {"x": (np.float32, ["batch", "length", width])}, ["y"], weights)


def plans_after(loaded, model, *shapes):
    for shape in shapes:
        assert_same([loaded(x := floats(*shape))], run_onnxruntime(model, {"x": x}))
    return loaded.statistics({"x": x}).plans


def test_relu_compiles_nothing_once_ranges_are_declared(dawn):
    loaded = anygpu.load(RELU, dawn, sizes={"batch": (1, 256), "length": (1, 256)})
    assert loaded._open()[1].plans_compiled == plans_after(loaded, RELU, *SHAPES) == 1
    assert plans_after(loaded, RELU, (300, 2), (2, 300), (400, 3)) == 2
    assert plans_after(loaded, RELU, (0, 3)) == 3


def test_named_dimensions_settle_sooner_without_ranges(dawn):
    assert plans_after(anygpu.load(RELU, dawn), RELU, *SHAPES) == 3
    assert plans_after(anygpu.load(RELU, dawn), RELU, (2, 2), (4, 4), (3, 9), (1, 30), (16, 12)) == 2


def test_numpy_takes_sizes_and_compiles_nothing():
    assert plans_after(anygpu.load(RELU, "numpy", sizes={"batch": (1, 4)}), RELU, (2, 3)) == 0


@pytest.mark.parametrize(
    ("sizes", "shapes"),
    [
        ({"batch": 3, "length": [2, np.int64(900)]}, [(3, 2), (3, 900)]),
        ({"batch": (1, 64)}, [(1, 5), (64, 100)]),
        ({"x[0]": (0, 3), "x[1]": (1, 9)}, [(0, 4), (3, 9), (1, 1)]),
        ({("batch", "length"): (1, 50)}, [(1, 1), (50, 50)]),
    ],
)
def test_ways_to_declare(dawn, sizes, shapes):
    loaded = anygpu.load(RELU, dawn, sizes=sizes)
    assert 0 < loaded._open()[1].plans_compiled == plans_after(loaded, RELU, *shapes)


def test_unnamed_axes_that_broadcast(dawn):
    model = build([node("Add", "a b", "y")], dict.fromkeys("ab", (np.float32, [None, 3])), ["y"])
    loaded = anygpu.load(model, dawn, sizes={"a[0]": (1, 40), "b[0]": (1, 40)})
    before = loaded._open()[1].plans_compiled
    for first, second in [(1, 1), (1, 7), (40, 1), (9, 9)]:
        a, b = floats(first, 3), floats(second, 3, seed=1)
        np.testing.assert_array_equal(loaded(a, b), a + b)
    with pytest.raises(anygpu.InputError):
        loaded(floats(2, 3), floats(3, 3))
    assert loaded.statistics({"a": a, "b": b}).plans == before


def test_a_dimension_that_is_left_out_and_has_one_size_is_found(dawn):
    inputs = {"x": (np.float32, ["batch", "channels", "side", "side"])}
    model = build([node("Conv", "x w", "y", strides=[2, 2])], inputs, ["y"], {"w": floats(4, 3, 3, 3)})
    loaded = anygpu.load(model, dawn, sizes={"batch": (1, 2), "side": (3, 20)})
    assert loaded._open()[1].plans_compiled == plans_after(loaded, model, (1, 3, 3, 3), (2, 3, 20, 20), (1, 3, 8, 8))


def test_sizes_that_the_model_refuses_may_lie_inside_a_range_but_not_at_its_ends(dawn):
    model = build([node("Reshape", "x to", "y", name="fours")], ROWS, ["y"], {"to": np.array([0, -1, 4])})
    loaded = anygpu.load(model, dawn, sizes={"batch": (1, 8), "length": (4, 64)})
    assert loaded._open()[1].plans_compiled == plans_after(loaded, model, (1, 4), (8, 64), (3, 20))
    with pytest.raises(anygpu.InputError, match=r'"length" = 63.*node "fours"'):
        anygpu.load(model, dawn, sizes={"batch": (1, 8), "length": (4, 63)})


def test_a_node_that_pins_a_size_is_named_unless_the_range_is_short(dawn):
    with pytest.raises(anygpu.UnsupportedError, match='node "spectrum" needs a plan for each size of "length"'):
        anygpu.load(pinning(), dawn, sizes={"batch": (1, 8), "length": (1, 20)})
    loaded = anygpu.load(pinning(), dawn, sizes={"batch": (1, 8), "length": (2, 4)})
    assert plans_after(loaded, pinning(), (1, 2), (8, 3), (5, 4)) == 3


def test_a_count_that_is_read_back(dawn):
    model = build([node("Greater", "x zero", "m"), node("NonZero", "m", "y")], ROWS, ["y"], {"zero": np.float32(0)})
    loaded = anygpu.load(model, dawn, sizes={"batch": (2, 4), "length": (8, 30)})
    assert loaded._open()[1].plans_compiled == plans_after(loaded, model, (2, 9), (4, 30), (3, 17))
    assert loaded(-np.ones((2, 9), np.float32)).shape == (2, 0)
    plans_after(loaded, model, (2, 9))


def test_an_input_whose_values_cannot_be_guessed_is_named(dawn):
    model = build([node("Reshape", "x to", "y")], ROWS | {"to": (np.int64, [2])}, ["y"])
    with pytest.raises(anygpu.UnsupportedError, match='value of input "to"'):
        anygpu.load(model, dawn, sizes={"batch": (2, 4), "length": (2, 4)})


@pytest.mark.slow
def test_tensors_beyond_a_binding_leave_the_sizes_open(dawn):
    model = perceptron(8, 64)
    engine = GpuEngine(source := frontends.read(model), dawn)
    engine.target = dataclasses.replace(engine.target, binding_bytes=1 << 16)
    engine.declare(declared_sizes(source, {"batch": (1, 20), "length": (1, 40)}), ("y",))
    before = engine.plans_compiled
    for shape in [(20, 40, 8), (19, 33, 8), (7, 40, 8), (1, 1, 8)]:
        assert_same([engine.run({"x": (x := floats(*shape))}, ("y",))["y"]], run_onnxruntime(model, {"x": x}))
    assert engine.plans_compiled == before <= 4 and len(engine._classes[-1].plan.steps) > 2


@pytest.mark.slow
def test_tuning_leaves_the_ranges_compiled(dawn):
    loaded = anygpu.load(model := perceptron(8, 8), dawn, sizes={"batch": (1, 4), "length": (1, 9)})
    loaded.tune({"x": floats(2, 3, 8)}, seconds=0.1)
    assert loaded._open()[1].plans_compiled == plans_after(loaded, model, (1, 1, 8), (4, 9, 8))


@pytest.mark.slow
def test_classes_have_kernels_nearly_as_good_as_each_shapes_own():
    source, target = frontends.read(perceptron(384, 1536)), Target(binding_bytes=1 << 30, workgroup_bytes=48 << 10)

    def compiled(sizes, point, guards):
        traced = synthetic_trace(source, sizes.examples_at(point), ["y"], sizes.opened(point), guards)
        return compile_graph(traced.graph, traced.signature, target).plan, None

    def products(rows):
        return Extent(1, rows, 1536, 384, False), Extent(1, rows, 384, 1536, False)

    sizes = declared_sizes(source, {"batch": (1, 64), "length": (1, 512)})
    sizes, classes = size_classes(sizes, compiled, target.binding_bytes)
    assert len(classes) <= 20
    rng = random.Random(0)
    for point in [(round(64 ** rng.random()), round(512 ** rng.random())) for _ in range(60)]:
        own = class_for(sizes, classes, point)
        chosen = [ranked(extent, target)[0][1] for extent in products(math.prod(own.point))]
        assert {f"matmul: {tiling.name}" for tiling in chosen} == {step.kernel for step in own.plan.steps}
        extents = products(math.prod(point))
        taken = sum(estimate(extent, tiling, target) for extent, tiling in zip(extents, chosen))
        # Two products alone, with none of a whole layer's other work to hide behind.
        assert taken <= 1.4 * sum(ranked(extent, target)[0][0] for extent in extents), point


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"lenght": (1, 2)}, 'Its open dimensions are "batch", "length". Did you mean "length"'),
        ({"x[2]": 1}, "no such dimension"),
        ({7: 1}, "no such dimension"),
        ({"batch": 1, "x[0]": 2}, '"batch" twice'),
        ({"batch": (1, 1 << 20), "length": (1, 1 << 20)}, "elements"),
        ([("batch", 2)], "must be a dict"),
        *[({"batch": x}, "Expected a whole") for x in [(4, 2), (-1, 2), (1, 2, 3), 1.5, "12", None, True, (1, 2**31)]],
    ],
)
def test_bad_sizes(sizes, message):
    with pytest.raises(anygpu.InputError, match=message):
        anygpu.load(RELU, "numpy", sizes=sizes)


@pytest.mark.parametrize("seed", range(30))
def test_the_search_agrees_with_trying_every_point(seed):
    rng = random.Random(seed)

    def guard():
        a, b = rng.choices(["s0", "s1", "s2"], k=2)
        sizes = [("remainder", a, rng.randint(2, 4)), ("sum", a, ("product", -1, b)), ("sum", ("product", a, b), -20)]
        return Guard(rng.choice(sizes), rng.choice(["zero", "nonzero", "nonnegative"]))

    box = [(rng.randint(1, 3), rng.randint(4, 9)) for _ in range(3)]
    inside, *outside = [tuple(guard() for _ in range(2)) for _ in range(4)]
    points = itertools.product(*(range(low, high + 1) for low, high in box))
    left = [x for x in points if contains(inside, x) and not any(contains(region, x) for region in outside)]
    found = nearest(box, wanted := (5, 2, 7), inside, outside)

    def distance(point):
        return sum(math.log((a + 0.5) / (b + 0.5)) ** 2 for a, b in zip(point, wanted))

    assert found in (left or [None])
    assert not left or distance(found) == pytest.approx(min(map(distance, left)))


def warnings_of(loaded, runs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for feeds in runs:
            loaded.run(feeds)
    assert all(x.category is anygpu.AnygpuWarning and x.filename == __file__ for x in caught)
    return [str(x.message) for x in caught]


def test_one_warning_names_the_node_that_pins_a_size(dawn):
    (message,) = warnings_of(anygpu.load(pinning(), dawn), [{"x": floats(2, n)} for n in range(2, 11)])
    assert 'node "spectrum" pins the size of "length"' in message


def test_one_warning_names_the_input_whose_value_is_pinned(dawn):
    model = build([node("ReduceSum", "x axes", "y")], {"x": floats(*[2] * 4), "axes": np.array([0])}, ["y"])
    runs = [{"x": floats(*[2] * 4), "axes": np.array([axis])} for axis in range(-4, 4)]
    (message,) = warnings_of(anygpu.load(model, dawn), runs)
    assert 'input "axes"' in message


def test_a_model_that_settles_gives_no_warning(dawn):
    assert not warnings_of(anygpu.load(RELU, dawn), [{"x": floats(*shape)} for shape in SHAPES])
