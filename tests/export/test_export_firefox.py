"""Exports in Firefox, on both backends."""

# ruff: noqa: E501

import firefox
import numpy as np
import pytest
from onnx_models import build, floats, node, run_onnxruntime
from web_pages import arrays

import anygpu

pytestmark = pytest.mark.browser

_BODY = """const { load } = await import("./out/model.js"), results = [];
    const x = Float32Array.from(%s);
    // Left alone, Firefox looks for finished work every 100 ms. So each wait must submit something.
    const { submit } = GPUQueue.prototype, { mapAsync } = GPUBuffer.prototype;
    let [nudges, unnudged] = [0, 0];
    GPUQueue.prototype.submit = function (list) { return (nudges += !list.length), submit.call(this, list); };
    GPUBuffer.prototype.mapAsync = function (...rest) {
        const before = nudges;
        return mapAsync.apply(this, rest).then(() => (unnudged += nudges === before));
    };
    for (const options of [{}, { worker: true }, { backend: "webgl" }]) {
        const model = await load(options), runs = [];
        for (const factor of [1, 1e6]) {
            const { y } = await model.run({ x: x.map((value) => value * factor) });
            runs.push([["y", Array.from(y.data), y.shape, y.dtype]]);
        }
        const canvas = document.createElement("canvas");
        await model.run({ x }, { draw: { y: canvas } });
        const red = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.filter((_, i) => i %% 4 === 0);
        results.push([model.backend, model.features, runs, Array.from(red)]);
    }
    return [results, unnudged];"""


def test_runs_overflows_and_drawings_are_right_and_no_wait_is_left_to_the_timer(tmp_path):
    feeds, weights = {"x": floats(32, 32)}, {"a": floats(32, 32) / 8, "b": floats(32, 32, seed=1) / 8}
    model = build(
        [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r b", "y")], feeds, ["y"], weights
    )
    anygpu.load(model, "numpy").export(tmp_path / "out", feeds, precision="f16")
    results, unnudged = firefox.evaluate(tmp_path, _BODY % feeds["x"].ravel().tolist())
    (wanted,) = run_onnxruntime(model, feeds)
    assert [result[:2] for result in results] == [["webgpu", ["shader-f16"]]] * 2 + [["webgl", []]] and not unnudged
    for *_, (plain, large), red in results:
        np.testing.assert_allclose([arrays(plain)["y"], arrays(large)["y"] / 1e6], [wanted] * 2, atol=5e-3)
        np.testing.assert_allclose(red, 255 * wanted.ravel().clip(0, 1), atol=2)
