"""A depthwise convolution inside the 1 by 1 convolution that reads it."""

import numpy as np
import pytest
from onnx_models import build, floats, integers, node, run_onnxruntime
from plans import Runner, kernels_of, plan_of

import anygpu
from anygpu.codegen.target import GPU_CLASSES, Target
from anygpu.codegen.wgsl.kernels.separable import can_join
from anygpu.compiler import fusion
from anygpu.graph.precision import precision_named

ACTIVATIONS = [
    [node("Identity", "d", "a")],
    [node("Clip", "d zero six", "a")],
    [node("Sigmoid", "d", "gate"), node("Mul", "d gate", "a")],
    [node("PRelu", "d slope", "a")],
]


def block(seed, channels=None):
    """Of one, two or three axes. Gives the model, and feeds of two sizes."""
    random = np.random.default_rng(seed)
    rank, outputs = int(random.choice([1, 2, 2, 2, 3])), int(random.integers(1, 70))
    channels = channels or 4 * int(random.integers(1, 30))
    taps = random.integers(1, 6 if rank < 3 else 3, rank).tolist()
    geometry = {name: random.choice([1, 1, 2], rank).tolist() for name in ("strides", "dilations")}
    sizes = [(n, channels, *random.integers(9, 15, rank).tolist()) for n in (2, 3)]
    weights = {
        "filter": floats(channels, 1, *taps) / 3,
        "bias": floats(channels, seed=1),
        "w": floats(outputs, channels, *[1] * rank, seed=2) / channels**0.5,
        "slope": floats(channels, *[1] * rank, seed=3),
        "zero": np.float32(0),
        "six": np.float32(6),
    }
    nodes = [
        node("Conv", "x filter bias", "d", group=channels, pads=[n // 2 for n in taps] * 2, **geometry),
        *ACTIVATIONS[seed % len(ACTIVATIONS)],
        node("Conv", "a w", "sum", strides=[1 + (seed % 5 == 0)] * rank, pads=[int(seed % 7 == 0)] * 2 * rank),
        node("Abs", "sum", "y"),
    ]
    model = build(nodes, {"x": (np.float32, ["n", channels, *"hwd"[:rank]])}, ["y"], weights)
    return model, [{"x": floats(*size, seed=seed)} for size in sizes]


def some_tiling(seed):
    def choose(node, candidates):
        return candidates[seed % len(candidates)] if candidates[0].name.startswith("separable") else candidates[0]

    return choose


def assert_joined_and_right(runner, model, feeds, tolerance=2e-5):
    assert any(step.kernel.startswith("separable") for step in runner.plan(feeds).steps)
    for got, wanted in zip(runner.run(feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


@pytest.fixture
def always(monkeypatch):
    """Whatever the estimates say."""
    monkeypatch.setattr(fusion, "is_faster_joined", lambda first, second, target: can_join(first.root, second.root))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))])
def test_each_tiling_agrees_with_onnxruntime(seed, always):
    model, all_feeds = block(seed)
    runner = Runner(model, choose=some_tiling(seed))
    for feeds in all_feeds:
        assert_joined_and_right(runner, model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, 16, 3))
def test_a_depth_that_workgroup_memory_cannot_hold_at_once(seed, always):
    model, (feeds, _) = block(seed, channels=1100)
    assert_joined_and_right(Runner(model, choose=some_tiling(seed)), model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 4, 8])
def test_a_nan_reaches_only_the_windows_that_hold_it(seed, always):
    model, (feeds, _) = block(seed)
    feeds["x"][0, -1, -4:] = np.nan
    assert 0 < np.isnan(run_onnxruntime(model, feeds)[0]).mean() < 0.5
    assert_joined_and_right(Runner(model), model, feeds)


def residual(channels=32, side=14, outputs=("y",), more=(), multiplier=1, taps=3):
    feeds, wide = {"x": floats(1, channels, side, side)}, channels * multiplier
    weights = {"filter": floats(wide, 1, taps, taps) / taps, "w": floats(channels, wide, 1, 1) / wide**0.5}
    nodes = [
        node("Conv", "x filter", "d", group=channels, pads=[taps // 2] * 4),
        node("Relu", "d", "a"),
        node("Conv", "a w", "sum"),
        node("Add", "sum x", "y"),
    ]
    return build([*nodes, *more], feeds, list(outputs), weights), feeds


def test_a_small_block_is_one_dispatch_that_names_all_its_nodes():
    (step,) = plan_of(*residual()).steps
    assert step.kernel.startswith("separable") and len(step.sources) == 4
    assert step.work.flops >= 2 * 14 * 14 * 32 * (9 + 32)


@pytest.mark.parametrize(
    "changes",
    [
        {"outputs": ["y", "a"]},
        {"outputs": ["z"], "more": [node("Add", "y a", "z")]},
        {"outputs": ["z"], "more": [node("Add", "y d", "z")]},
        {"multiplier": 2},
        {"channels": 30},
        {"taps": 7},
    ],
)
def test_other_blocks_stay_apart(changes, always):
    assert "depthwise" in kernels_of(*residual(**changes))


def test_blocks_stay_apart_where_that_is_faster_or_the_buffers_are_too_few():
    assert "depthwise" in kernels_of(*residual(channels=1024, side=28))
    for target in (Target(is_software=True), Target(compiles_with_fxc=True), Target(storage_buffers=4)):
        assert "depthwise" in kernels_of(*residual(), target=target)


@pytest.mark.parametrize("gpu", GPU_CLASSES)
def test_a_browser_takes_every_tiling(gpu, chromium, always):
    target = Target().suited_to(GPU_CLASSES[gpu])
    model, (feeds, other) = block(len(gpu), channels=600)
    plans = [plan_of(model, feeds, target, some_tiling(seed), [{"x": other["x"].shape}]) for seed in range(16)]
    assert chromium.problems([shader for plan in plans for shader in plan.shaders]) == []


@pytest.mark.slow
def test_in_half_precision_a_joined_block_rounds_only_its_weights(always):
    model, feeds = residual(channels=64)
    feeds["x"] *= 1e6
    runner = Runner(model, precision=precision_named("f16"))
    assert [step.kernel[:9] for step in runner.plan(feeds).steps] == ["separable"]
    np.testing.assert_allclose(runner.run(feeds)[0] / 1e6, run_onnxruntime(model, feeds)[0] / 1e6, atol=3e-3)


def test_quantised_filters_and_a_shuffle_between_the_two(always):
    feeds = {"x": floats(1, 16, 6, 8)}
    weights = {
        "codes": integers(-99, 99, 16, 1, 3, 3).astype(np.int8),
        "scale": np.float32(0.01),
        "w": floats(12, 16, 1, 1) / 4,
    }
    nodes = [
        node("DequantizeLinear", "codes scale", "filter"),
        node("Conv", "x filter", "d", group=16, pads=[1] * 4),
        node("Transpose", "d", "a", perm=[0, 1, 3, 2]),
        node("Conv", "a w", "y"),
    ]
    model = build(nodes, feeds, ["y"], weights)
    assert_joined_and_right(Runner(model), model, feeds)


@pytest.mark.slow
def test_a_joined_block_is_verified_and_tuned(always, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path))
    source, feeds = residual()
    model = anygpu.load(source, "webgpu")
    assert model.verify(feeds).ok
    (tuned,) = model.tune(feeds, seconds=3).kernels
    assert tuned["kernel"].startswith("separable") and not tuned["rejected"]
    np.testing.assert_allclose(model(feeds["x"]), run_onnxruntime(source, feeds)[0], atol=2e-5)
