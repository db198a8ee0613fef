"""Kernels with several destinations, and the rewrites that save a detector its small dispatches."""

import random

import numpy as np
import pytest
from onnx_models import build, floats, integers, node, run_onnxruntime
from plans import Runner, kernels_of, plan_of
from random_graphs import SEEDS, assert_close

import anygpu
from anygpu.codegen.target import Target
from anygpu.graph.precision import precision_named

FEEDS = {"x": floats(1, 8, 6, 10)}
OPEN = {"x": (np.float32, ["n", 8, "h", "w"])}


class Net:
    def __init__(self):
        self.nodes, self.weights = [], {}

    def op(self, op_type, *inputs, **attributes):
        names = [x if isinstance(x, str) else self._stored(x) for x in inputs]
        self.nodes.append(node(op_type, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _stored(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def conv(self, x, inputs, outputs, taps=1, gain=1, **attributes):
        seed, gain = len(self.nodes), np.float32(gain)
        weights = floats(outputs, inputs, taps, taps, seed=seed) * gain / np.float32(taps * inputs**0.5)
        return self.op("Conv", x, weights, floats(outputs, seed=seed) * gain, pads=[taps // 2] * 4, **attributes)

    def rows(self, x, width):
        return self.op("Reshape", self.op("Transpose", x, perm=[0, 2, 3, 1]), [0, -1, width])

    def model(self, *outputs, inputs=OPEN):
        return build(self.nodes, inputs, list(outputs), self.weights)


def dispatches(model, feeds=FEEDS, **options):
    return len(plan_of(model, feeds, **options).steps)


def assert_right(model, *all_feeds, **options):
    runner = Runner(model, **options)
    for feeds in all_feeds or (FEEDS, {"x": floats(2, 8, 8, 4)}):
        assert_close(runner.run(feeds), run_onnxruntime(model, feeds))


def skipping(gains=(1, 1), channels=8):
    net = Net()
    first = net.op("Relu", net.conv("x", 8, channels, 3, gains[0]))
    second = net.op("Relu", net.conv(first, channels, 4, 3, gains[1]))
    return net.model(net.conv(net.op("Concat", second, first, axis=1), channels + 4, 8, 3))


def sliced():
    net = Net()
    y = net.conv("x", 8, 20)
    scores, boxes = net.op("Slice", y, [0], [12], [1]), net.op("Slice", y, [12], [20], [1])
    return net.model(net.rows(net.op("Sigmoid", scores), 12), net.rows(boxes, 8))


def heads(levels, widths=(1, 6)):
    net, x, parts = Net(), "x", []
    for _ in range(levels):
        x = net.op("Relu", net.conv(x, 8, 8, 3, strides=[2, 2]))
        parts.append([net.rows(net.conv(x, 8, 2 * width, 3), width) for width in widths])
    return net.model(*(net.op("Concat", *own, axis=1) for own in zip(*parts)))


def shrinking(pad=True, **pool):
    net = Net()
    x = net.op("Relu", net.conv("x", 8, 8))
    shortcut = net.op("MaxPool", x, **{"kernel_shape": [2, 2], "strides": [2, 2]} | pool)
    shortcut = net.op("Pad", shortcut, [0, 0, 0, 0, 0, 4, 0, 0]) if pad else shortcut
    return net.model(net.op("Add", shortcut, net.conv(x, 8, 8 + 4 * pad, 3, strides=[2, 2])))


@pytest.mark.parametrize(
    ("model", "count"),
    [(skipping(), 3), (sliced(), 1), (heads(3), 8), (heads(5), 10), (shrinking(), 2), (shrinking(pad=False), 2)],
    ids=["skip", "slices", "heads", "many heads", "padded shortcut", "shortcut"],
)
def test_no_dispatch_only_copies(model, count):
    assert dispatches(model) == count
    assert_right(model)


def test_branches_are_stored_as_vectors_and_described():
    plan = plan_of(sliced(), FEEDS)
    (step,) = plan.steps
    assert plan.shaders[0].count("array<vec4<f32>>;") - 2 == 2 == len(step.writes)
    assert step.work.outputs == ((1, 60, 12), (1, 60, 8)) and len(step.sources) >= 5


def test_a_kernel_takes_no_more_branches_than_it_has_bindings():
    assert [dispatches(sliced(), target=Target(storage_buffers=count)) for count in (5, 6, 7)] == [3, 2, 1]


def test_a_pool_that_reaches_into_padding_keeps_its_kernel():
    model, feeds = shrinking(ceil_mode=1), {"x": floats(1, 8, 7, 9) - 3}
    assert "pool" in kernels_of(model, feeds)
    assert_right(model, FEEDS, feeds, FEEDS)


def test_only_convolutions_with_one_window_are_merged():
    net = Net()
    settings = [{}, {"taps": 3}, {"strides": [2, 2]}, {"strides": [2, 2]}, {"taps": 3, "dilations": [2, 2]}]
    parts = [net.rows(net.conv("x", 8, 4, **own), 4) for own in settings]
    parts += [net.rows(net.op("Conv", "x", floats(4, 8, 1, 1), pads=[0, 0, 1, 1]), 4)]
    model = net.model(net.op("Concat", *parts, axis=1))
    assert dispatches(model) == 5
    assert_right(model)


def test_merged_heads_keep_their_quantised_filters():
    """The smallest is folded into floats, and stays apart."""
    net, widths = Net(), (6, 64, 70)
    filters = [net.op("DequantizeLinear", integers(-99, 99, n, 8, 3, 3).astype(np.int8), n / 999) for n in widths]
    model = net.model(*(net.rows(net.op("Conv", "x", w), 2) for w in filters))
    plan = plan_of(model, FEEDS)
    assert len(plan.steps) == 2 and sum(x.bytes for x in plan.buffers if x.role == "weight") < 2 * sum(widths) * 72
    assert_right(model)


def random_net(seed):
    """Views and arithmetic lead from one product to outputs, concatenations and later layers."""
    pick, net = random.Random(seed), Net()
    width = pick.choice([5, 8, 16, 18])
    y = pick.choice(
        [
            lambda: net.conv("x", 8, width, pick.choice([1, 3])),
            lambda: net.op("ConvTranspose", "x", floats(8, width, 2, 3) / 4, strides=[2, 1]),
            lambda: net.op("MaxPool", net.conv("x", 8, width), kernel_shape=[2, 2]),
            lambda: net.op("MatMul", net.conv("x", 8, width), net.op("Transpose", "x2", perm=[0, 1, 3, 2])),
        ]
    )()
    net.nodes.insert(0, node("Conv", ["x", net._stored(floats(1, 8, 1, 1) / 4)], "x2"))
    steps = [
        lambda t: net.op("Slice", t, [pick.choice([0, 1, 4])], [pick.choice([5, 8, 99])], [1]),
        lambda t: net.op("Slice", t, [pick.choice([0, 1])], [pick.choice([-1, 99])], [2], [pick.choice([1, 1, 2])]),
        lambda t: net.op("Mul", t, net.op("Sigmoid", t)),
        lambda t: net.op("Add", t, float(pick.randrange(9))),
        lambda t: net.op("Transpose", t, perm=[0, 1, 3, 2]),
        lambda t: net.op("Cast", net.op("Cast", net.op("Mul", net.op("Sign", net.op("Exp", t)), 3.0), to=6), to=1),
    ]
    outputs = [y] * pick.randrange(2)
    for _ in range(pick.randint(2, 5)):
        t = pick.choice([y, y, net.op("Tanh", y)])
        for step in (steps[index] for index in sorted(pick.sample(range(len(steps)), pick.randrange(4)))):
            t = step(t)
        ending = pick.choice(["rows", "flat", "joined", "joined"])
        if ending == "joined":
            t = net.op("Concat", *[t] * pick.choice([2, 5]), axis=pick.randrange(4))
        outputs.append(net.rows(t, 1) if ending == "rows" else net.op("Flatten", t) if ending == "flat" else t)
    return net.model(*outputs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_branches_agree_with_onnxruntime(seed, browser_limits):
    pick = random.Random(seed)
    assert_right(random_net(seed), device=browser_limits, choose=lambda node, candidates: pick.choice(candidates))


def test_most_random_nets_have_branches_that_a_browser_takes(chromium):
    plans = [plan_of(random_net(seed), FEEDS, earlier=[{"x": (2, 8, 9, 9)}] * (seed % 2)) for seed in range(12)]
    assert sum(any(len(step.writes) > 1 for step in plan.steps) for plan in plans) >= 8
    assert chromium.problems([shader for plan in plans for shader in plan.shaders]) == []


def test_alike_kernels_take_their_slices_as_arguments():
    net, outputs = Net(), []
    for start in range(0, 48, 4):
        y = net.op("Relu", net.conv("x", 8, 56))
        outputs += [net.rows(net.op("Slice", y, [first], [first + 4], [1]), 4) for first in (start, 52 - start)]
    model = net.model(*outputs)
    plan = plan_of(model, FEEDS)
    assert (len(plan.steps), len(plan.shaders)) == (12, 1)
    assert_right(model, FEEDS)


@pytest.mark.slow
@pytest.mark.parametrize("gains", [(1, 1), (1e6, 1e-6), (1e-7, 1e-7), (1, 1e6)])
def test_each_destination_is_checked_in_half_precision(gains):
    model, feeds = skipping(gains, channels=32), {"x": floats(1, 8, 16, 16)}
    runner = Runner(model, precision=precision_named("f16"))
    assert any("output" in code and "vec4<f16>>" in code for code in runner.compiled(feeds).shaders)
    (got,), (wanted,) = runner.run(feeds), run_onnxruntime(model, feeds)
    assert np.linalg.norm(got - wanted) < 3e-3 * np.linalg.norm(wanted)


@pytest.mark.slow
def test_a_tiny_branch_is_not_hidden_by_an_ordinary_one():
    """Both are operands of one product."""
    net, feeds = Net(), {"x": floats(1, 64, 32)}
    gains = np.repeat(np.float32([1, 1e-7]), 64)
    y = net.op("MatMul", "x", floats(32, 128) * gains / 6)
    halves = (net.op("Slice", y, [first], [first + 64], [2]) for first in (0, 64))
    model = net.model(net.op("MatMul", *(net.op("Mul", t, net.op("Cos", t)) for t in halves)), inputs=feeds)
    runner = Runner(model, precision=precision_named("f16"))
    assert len(runner.compiled(feeds).steps) == 2
    (got,), (wanted,) = runner.run(feeds), run_onnxruntime(model, feeds)
    assert np.linalg.norm(got - wanted) < 3e-3 * np.linalg.norm(wanted)


@pytest.mark.slow
def test_a_kernel_with_branches_is_verified_tuned_and_mapped(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path))
    model = anygpu.load(sliced(), "webgpu")
    assert model.verify(FEEDS).ok
    (tuned,) = model.tune(FEEDS, seconds=3).kernels
    assert not tuned["rejected"]
    all_feeds = [{"x": floats(1, 8, 6, 10, seed=seed)} for seed in range(9)]
    for feeds, results in zip(all_feeds, model.map(all_feeds), strict=True):
        assert_close(results.values(), run_onnxruntime(sliced(), feeds))
