"""Outputs that stay on the GPU: drawn on a canvas, or kept for another run."""

# ruff: noqa: E501

import io

import numpy as np
import pytest
from export_cases import both_threads
from onnx_models import assert_same, build, floats, integers, node, run_onnxruntime
from PIL import Image
from web_pages import arrays, fed

import anygpu
from anygpu import ops

# Whatever reads from the GPU throws, in the page and in the runtime's worker.
_NO_READING = """for (const [owner, names] of [
        ["GPUBuffer", ["mapAsync"]],
        ["WebGL2RenderingContext", ["readPixels", "getBufferSubData"]],
        ["CanvasRenderingContext2D", ["getImageData"]],
        ["OffscreenCanvasRenderingContext2D", ["getImageData"]],
    ]) for (const name of globalThis[owner] ? names : []) globalThis[owner].prototype[name] = () => { throw new Error(name); };
"""
_MASKS = """async ([name, worker]) => {
    const model = await (await import(`/${name}/model.js`)).load({ worker });
    const [source, shown, other] = [0, 1, 2].map(() => document.createElement("canvas"));
    Object.assign(source, { width: 64, height: 48 });
    const pen = source.getContext("2d"), video = Object.assign(document.createElement("video"), { muted: true });
    const paint = () => {
        Object.assign(pen, { fillStyle: "black" }).fillRect(0, 0, 64, 48);
        Object.assign(pen, { fillStyle: "red" }).fillRect(8, 4, 24, 12);
    };
    paint(), (video.srcObject = source.captureStream());
    const painting = setInterval(paint, 20);
    await video.play();
    clearInterval(painting);
    document.body.append(shown, other);
    const offscreen = other.transferControlToOffscreen();
    let outputs;
    for (let i = 0; i < 8; i++) outputs = await model.run({ image: video }, { draw: { mask: i % 2 ? shown : offscreen } });
    await new Promise(requestAnimationFrame), await new Promise(requestAnimationFrame);
    return outputs;
}"""


@both_threads
def test_a_videos_mask_reaches_a_canvas_with_nothing_read(page, worker):
    nodes = [node("Conv", "image w", "c"), node("Sigmoid", "c", "s"), node("Round", "s", "mask")]
    nodes[0].input.append("b")
    example = {"image": floats(1, 3, 48, 64)}
    weights = {"w": np.float32([20, -20, 0]).reshape(1, 3, 1, 1), "b": np.float32([-10])}
    name = page.export(build(nodes, example, ["mask"], weights), example)
    (runtime,) = (page.folder / name).glob("runtime-*")
    runtime.write_text(_NO_READING + runtime.read_text())

    def shoot(tab):
        outputs = tab.evaluate(_MASKS, [name, worker])
        return outputs, [canvas.screenshot() for canvas in tab.locator("canvas").all()]

    outputs, shots = page.visit("", shoot)
    wanted = np.zeros((48, 64, 3), np.uint8)
    wanted[4:16, 8:32] = 255
    assert outputs == {"mask": {"shape": [1, 1, 48, 64], "dtype": "float32"}} and len(shots) == 2
    for shot in shots:
        np.testing.assert_array_equal(Image.open(io.BytesIO(shot)).convert("RGB"), wanted)


def test_layouts_dtypes_ranges_and_alpha(page):
    x, w = np.abs(floats(5, 7, 3)) / 2, floats(3, 3)
    x[0, 0, 0] = np.nan

    @anygpu.jit(device="numpy")
    def pictures(x, counts):
        clear = ops.concat([x[1:], (x[1:, :, :1] > 0.3).astype("float32")], -1)
        return {"rgb": x, "planes": ops.transpose(x, (2, 0, 1))[None], "mixed": x[1:] @ w, "rgba": clear, "counts": counts + 1, "flags": counts > 0, "line": x[1, 1]}  # fmt: skip

    counts = integers(-5, 300, 6, 9)
    body = """const model = await load(), feeds = Object.fromEntries(given.feeds), drawn = [];
        feeds.x.data[0] = NaN;
        for (const [name, options] of given.cases) {
            const canvas = new OffscreenCanvas(1, 1), pen = canvas.getContext("2d");
            pen.translate(2, 2);
            const running = model.run(feeds, { draw: { [name]: { canvas, ...options } } });
            const pixels = () => Array.from(pen.getImageData(0, 0, canvas.width, canvas.height).data);
            drawn.push(await running.then(pixels, () => failure(running)));
        }
        const { rgb, line } = await model.run(feeds, { draw: { rgb: true }, keep: ["rgb"] });
        return [drawn, [rgb.image instanceof ImageBitmap, rgb.image.width, rgb.stored, line.data.length]];"""

    def pixels(colours, alpha=1):
        colours = np.nan_to_num(np.broadcast_to(np.atleast_3d(colours), (*colours.shape[:2], 3))).clip(0, 1)
        alpha = np.broadcast_to(alpha, colours.shape[:2])
        return 255 * np.dstack([colours * (alpha[..., None] > 0), alpha]).ravel()

    cases = [
        ("rgb", {}, pixels(x)),
        ("planes", {"range": [1, 0]}, pixels(1 - x)),
        ("planes", {"channel": 2}, pixels(x[..., 2])),
        ("planes", {"layout": "hwc", "channel": 6}, pixels(x[:, 6].T)),
        ("mixed", {"range": [-1, 1]}, pixels((x[1:] @ w + 1) / 2)),
        ("rgba", {"layout": "hwc"}, pixels(x[1:], x[1:, :, 0] > 0.3)),
        ("counts", {}, pixels((counts + 1) / 255)),
        ("flags", {"alpha": True}, pixels(np.ones((6, 9)), counts > 0)),
        ("line", {}, 'InputError: output "line" is float32 of shape [3], which cannot be drawn'),
        ("rgb", {"channel": 3}, "cannot be drawn"),
        ("rgb", {"colour": 3}, 'no option "colour"'),
        ("other", {}, 'the model has no output "other"'),
    ]
    given = {"feeds": fed({"x": np.nan_to_num(x), "counts": counts}), "cases": [case[:2] for case in cases]}
    drawn, facts = page.evaluate(page.export(pictures, {"x": x, "counts": counts}), body, given)
    assert facts == [True, 7, "float32", 3]
    for got, (*case, wanted) in zip(drawn, cases, strict=True):
        if isinstance(wanted, str):
            assert wanted in got
        else:
            np.testing.assert_allclose(got, wanted, atol=0.51, err_msg=str(case))


@both_threads
def test_kept_outputs_pass_between_models(page, worker):
    """On WebGL, a product's layers become a picture's padded rows, and an index is widened."""
    feeds, weights = {"x": floats(1, 5, 7, 6)}, {"w": floats(6, 3)}
    first = build([node("MatMul", "x w", "y"), node("ArgMax", "y", "i", axis=2)], feeds, ["y", "i"], weights)
    between = dict(zip("yi", run_onnxruntime(first, feeds)))
    second = build([node("Neg", "y", "z"), node("Mul", "i big", "j")], between, ["z", "j"], {"big": np.int64(2**40)})
    body = f"""const {{ worker, feeds }} = given, other = await import("/{page.export(second, between)}/model.js");
        const [a, b, stranger] = await Promise.all([load({{ worker }}), other.load({{ worker }}), other.load({{ worker: !worker }})]);
        const kept = await a.run(Object.fromEntries(feeds), {{ keep: true }});
        const foreign = await failure(stranger.run(kept));
        // Most wait for their turn, by when the outputs' memory is in use again.
        const runs = Array.from({{ length: 7 }}, () => b.run(kept));
        kept.y.release(), kept.i.release();
        await a.run({{ x: new Float32Array(210) }}, {{ keep: true }});
        a.dispose();
        const results = (await Promise.all(runs)).map(({{ z, j }}) => plain({{ z, j: {{ ...j, data: Array.from(j.data, Number) }} }}));
        return [results, foreign, await failure(b.run(kept))];"""
    results, foreign, stale = page.evaluate(page.export(first, feeds), body, {"worker": worker, "feeds": fed(feeds)})
    for result in results:
        assert_same(list(arrays(result).values()), run_onnxruntime(second, between))
    assert foreign.startswith("InputError") and "worker" in foreign and stale != "no failure"


@pytest.mark.parametrize("way", ["draw", "keep"])
def test_a_bad_index_is_reported_though_nothing_else_is_read(page, way):
    feeds = {"i": integers(0, 4, 2, 3)}
    name = page.export(build([node("Gather", "t i", "y")], feeds, ["y"], {"t": floats(4)}), feeds)
    options = {"draw": {"y": True}} if way == "draw" else {"keep": True}
    assert "got index 9" in page.evaluate(
        name, "return failure((await load()).run({ i: [0, 0, 0, 9, 0, 0] }, given));", options
    )
