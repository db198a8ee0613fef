"""Variants for optional features: what is stored, which one a page takes, and the safety of half precision."""

# ruff: noqa: E501

import json

import dawn_node
import numpy as np
import pytest
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from web_pages import arrays, fed

import anygpu
from anygpu.export import summary

MATRICES, F16, SUBGROUPS = "chromium-experimental-subgroup-matrix", "shader-f16", "subgroups"
WEIGHTS = {"a": floats(64, 256) / 8, "b": floats(256, 64, seed=1) / 8}
LAYERS = [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r b", "y"), node("Softmax", "y", "p")]
X = {"x": floats(1024, 64)}
MODEL = build(LAYERS, X, ["y", "p"], WEIGHTS)


def export(folder, model=MODEL, example=X, **options):
    anygpu.load(model, "numpy").export(folder, example, **options)
    return folder


def assert_close(plain, wanted, tolerance=5e-3):
    for got, own in zip(arrays(plain).values(), wanted):
        assert np.linalg.norm(got - own) <= tolerance * np.linalg.norm(own)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_all_variants_and_backends_share_each_weight(tmp_path, precision):
    """The last weight is so small that it stays float32, even for matrix units."""
    model = build([*LAYERS, node("MatMul", "y c", "z")], X, ["z", "p"], WEIGHTS | {"c": floats(64, 8)})
    found = summary(export(tmp_path, model, precision=precision))
    assert [SUBGROUPS] in found["variants"] and ([MATRICES, F16, SUBGROUPS] in found["variants"]) == (
        precision == "f16"
    )
    stored = sum(path.stat().st_size for path in tmp_path.glob("weights-*"))
    assert stored == sum(x.size for x in WEIGHTS.values()) * {"f32": 4, "f16": 2}[precision] + 4 * 64 * 8


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_both_backends_share_the_filter_of_a_transposed_convolution(tmp_path, precision):
    feeds, filters = {"x": floats(1, 64, 8, 8)}, floats(64, 32, 2, 2) / 8
    model = build([node("ConvTranspose", "x w", "y", strides=[2, 2])], feeds, ["y"], {"w": filters})
    stored = sum(path.stat().st_size for path in export(tmp_path, model, feeds, precision=precision).glob("weights-*"))
    assert stored == filters.size * {"f32": 4, "f16": 2}[precision]


def test_a_page_takes_what_its_adapter_has_and_goes_without_what_does_not_compile(site):
    body = """const feeds = Object.fromEntries(given), own = await (await navigator.gpu.requestAdapter()).requestDevice();
        const models = [await load(), await load({ features: [] }), await load({ device: own })], warnings = [];
        const { createShaderModule } = GPUDevice.prototype;
        GPUDevice.prototype.createShaderModule = function ({ code }) {
            return createShaderModule.call(this, { code: code.replace("enable subgroups", "enable subgroups_2") });
        };
        console.warn = (text) => warnings.push(text);
        models.push(await load());
        return [models.map((x) => x.features), await Promise.all(models.map((x) => x.run(feeds).then(plain))), warnings];"""
    feeds = {"x": floats(3, 2000)}
    model = build([node("Softmax", "x", "y")], feeds, ["y"])
    features, results, (warning,) = site.evaluate(site.export(model, feeds), body, fed(feeds))
    assert features == [[SUBGROUPS], [], [], []] and "goes without subgroups" in warning
    for result in results:
        assert_same(list(arrays(result).values()), run_onnxruntime(model, feeds))


@pytest.mark.slow
@pytest.mark.parametrize("features", [[MATRICES, F16, SUBGROUPS], [F16]], ids=["matrices", "f16"])
def test_values_beyond_half_precision_repeat_the_run_on_the_plain_plan(tmp_path, features):
    """The runs overlap, and their one array is overwritten as soon as each call returns."""
    body = """const results = [];
        for (const factors of given.factors) {
            const model = await load({ features: given.features }), x = new Float32Array(given.x.length);
            const runs = factors.map((factor) => (x.set(given.x.map((value) => value * factor)), model.run({ x })));
            x.fill(NaN);
            results.push([model.features, ...(await Promise.all(runs)).map(({ y }) => plain({ y }))]);
        }
        return results;"""
    factors = [[1, 1e6, 2, 1e6], [1e-7]]
    given = {"x": X["x"].ravel().tolist(), "factors": factors, "features": features}
    results = dawn_node.evaluate(export(tmp_path, backends=["webgpu"], precision="f16"), body, given)
    for own, (used, *runs) in zip(factors, results):
        assert used == features
        for factor, run in zip(own, runs, strict=True):
            assert_close(run, run_onnxruntime(MODEL, {"x": X["x"] * np.float32(factor)}))


@pytest.mark.slow
def test_they_do_in_a_replayed_run_too(tmp_path):
    """The run that overflows is replayed, and the one that overlaps it takes the plan's inputs."""
    body = """const model = await load({ features: ["shader-f16"] }), x = new Float32Array(given.x.length), results = [];
        for (const factors of given.rounds) {
            const runs = factors.map((factor) => (x.set(given.x.map((value) => value * factor)), model.run({ x })));
            x.fill(NaN);
            results.push(...(await Promise.all(runs)).map(({ y }) => plain({ y })));
        }
        return results;"""
    rounds = [[1], [2], [3], [1e6, 4], [5], [1e7], [6]]
    given = {"x": X["x"].ravel().tolist(), "rounds": rounds}
    runs = dawn_node.evaluate(export(tmp_path, backends=["webgpu"], precision="f16"), body, given)
    for factor, run in zip((factor for own in rounds for factor in own), runs, strict=True):
        assert_close(run, run_onnxruntime(MODEL, {"x": X["x"] * np.float32(factor)}))


@pytest.mark.slow
def test_an_overflow_is_noticed_before_a_count_is_read_back(tmp_path):
    nodes = [*LAYERS[:3], node("ReduceMax", "y", "m", keepdims=0), node("Sub", "m m", "d"), node("Cos", "d", "one")]
    nodes += [node("Greater", "one half", "c"), node("NonZero", "c", "i")]
    nodes[3].input.append("last")
    model = build(nodes, X, ["y", "i"], WEIGHTS | {"half": np.float32(0.5), "last": np.array([1])})
    body = "const model = await load({ features: ['shader-f16'] }); return [model.features, plain(await model.run({ x: given }))];"
    feeds = {"x": X["x"] * np.float32(1e6)}
    used, outputs = dawn_node.evaluate(export(tmp_path, model, backends=["webgpu"], precision="f16"), body, feeds["x"].ravel().tolist())  # fmt: skip
    assert used == [F16]
    assert_close(outputs, run_onnxruntime(model, feeds))


def test_the_plain_plan_needs_no_feature(tmp_path):
    plans = [json.loads(path.read_bytes()) for path in export(tmp_path, precision="f16").glob("plan-*")]
    (plain,) = (plan for plan in plans if plan["backend"] == "webgpu" and not plan["model"]["features"])
    assert "enable " not in "".join(plain["shaders"]) and not plain["checks"] and len(plans) > 4
