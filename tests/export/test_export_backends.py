"""What exports do alike on WebGPU and on WebGL, against ONNX Runtime, LiteRT and TensorFlow.js."""

# ruff: noqa: E501

import json

import numpy as np
import pytest
import tfjs_graph_cases
import tfjs_graphs
import tflite_graph_cases
import tflite_models
from export_cases import DENSE, WEIGHTS, X, assert_dense, both_threads, check, on_dense
from onnx_models import assert_same, build, floats, graph, integers, node, run_onnxruntime
from PIL import Image
from variant_cases import CASES, running_sums
from web_pages import arrays, fed

import anygpu
from anygpu import ops


@pytest.fixture
def dense(page):
    """It has both backends, so the page has to choose."""
    return page.export(DENSE, X, backends=None)


@both_threads
def test_one_export_serves_many_lengths_and_refuses_others(page, worker):
    nodes = [
        node("Shape", "ids", "length", start=1),
        node("Slice", "places zero length", "own"),
        node("Gather", "words ids", "looked", name="lookup"),
        node("Add", "looked own", "sum"),
        node("Softmax", "sum", "y", axis=1),
    ]
    weights = {"words": floats(50, 8), "places": floats(16, 8), "zero": [0]}
    model = build(nodes, {"ids": (np.int64, ["batch", "length"])}, ["y"], weights)
    runs = [{"ids": integers(0, 50, *shape)} for shape in ((1, 5), (1, 16), (3, 1), (2, 9), (1, 5))]
    check(page, model, *runs, worker=worker)
    bad = {"ids": integers(0, 50, 1, 17)}, {"ids": np.array([[1, 77]])}, runs[0]
    too_long, unknown, fine = page.run(page.export(model, runs[0]), *bad, worker=worker)
    assert too_long.startswith("InputError") and "[1, 17]" in too_long and "16 >= length" in too_long
    assert unknown == 'InputError: node "lookup" got index 77, but its axis has 50 entries.'
    assert_same([fine["y"]], run_onnxruntime(model, runs[0]))


@pytest.mark.parametrize("first", [30, 0])
def test_a_count_that_is_read_back_may_be_zero(page, first):
    nodes = [node("Relu", "x", "r"), node("NonZero", "r", "i"), node("Gather", "x i", "y")]
    runs = [{"x": np.where(np.arange(90) < count, 1, -1) * np.abs(floats(90))} for count in (first, 0, 90, 1, 0, 7)]
    runs = [{"x": feeds["x"].astype(np.float32)} for feeds in runs]
    check(page, build(nodes, runs[0], ["y", "i"]), *runs)


@both_threads
def test_branches(page, worker):
    runs = [{"x": np.abs(floats(70)) * sign} for sign in (np.float32(1), np.float32(-1))]
    sides = {
        f"{side}_branch": graph([node(op, "x", side)], {}, [side]) for side, op in (("then", "Sqrt"), ("else", "Neg"))
    }
    nodes = [node("ReduceMin", "x", "m"), node("Greater", "m zero", "c"), node("If", "c", "y", **sides)]
    check(page, build(nodes, runs[0], ["y"], {"zero": 0.0}), *runs, *runs, worker=worker)


@pytest.mark.parametrize("case", [case for case in tflite_graph_cases.CASES if case.gpu], ids=lambda c: c.operators[-1])
def test_tflite_state_and_detection(page, case):
    data = tflite_models.packed(tflite_models.build(*case.graphs))
    interpreter = tflite_models.litert(data, case.xnnpack)
    names = [details["name"] for details in interpreter.get_input_details()]
    inputs = [[np.roll(value.array, run) for value in case.graphs[0].parameters()] for run in range(case.runs)]
    runs = [dict(zip(names, given)) for given in inputs]
    body = """const model = await load();
        const all = () => Promise.all(given.map((feeds) => model.run(Object.fromEntries(feeds)).then(plain)));
        await model.profile(Object.fromEntries(given[0]), { runs: 1 });
        const first = all();
        model.reset();
        return [await all(), await first];"""
    rounds = page.evaluate(page.export(data, runs[0]), body, list(map(fed, runs)))
    assert rounds[0] == rounds[1]
    for plain, given in zip(rounds[0], inputs):
        tflite_models.assert_agree(arrays(plain), tflite_models.invoke(interpreter, given), case.steps, case.tolerance)


@pytest.mark.parametrize("wanted", ["frames_around_a_branch", "while_functions", "tensor_arrays_in_a_loop"])
def test_tensorflow_js_control_flow(page, tmp_path, wanted):
    _, made, reference = [case for case in tfjs_graph_cases.CASES if case[0] == wanted][-1]
    model = anygpu.load(made.save(tmp_path), device="numpy", outputs=made.outputs)
    (outputs,) = page.run(page.export(model, made.feeds), made.feeds)
    tfjs_graphs.assert_same(outputs, (reference or made).expected())


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_long_scan(page, dtype):
    runs = [{"first": np.ones(3, dtype), "x": np.sign(floats(steps, 3)).astype(dtype)} for steps in (40, 1, 300)]
    check(page, running_sums(dtype, "steps"), *runs)


@pytest.mark.parametrize("case", ["symbolic rows", "odd slices", "look-ups"])
def test_groups_that_differ_only_in_numbers(page, case):
    model, runs = CASES[case]()
    check(page, model, *runs)


@both_threads
def test_a_jit_pipeline_with_a_model_an_angle_and_bytes(page, worker):
    model = anygpu.load(DENSE, device="numpy")

    @anygpu.jit
    def pipeline(pixels, radians, more, best=3):
        turned = ops.rotate_with_offset(ops.flip_left_right(pixels[None] / 255), radians)
        values, indices = ops.topk(model(turned[..., :2].reshape(-1, 8) + more["shift"]), best)
        return {"values": values, "indices": indices, "same": pixels}

    pixels, shift = integers(0, 256, 6, 6, 3, dtype=np.uint8), floats(8)
    examples = [{"pixels": pixels, "radians": angle, "more": {"shift": shift}} for angle in (0.3, np.pi / 2, -2.0)]
    runs = [{"pixels": pixels, "radians": x["radians"], "more['shift']": shift} for x in examples]
    for example, outputs in zip(examples, page.run(page.export(pipeline, examples[0]), *runs, worker=worker)):
        assert_same(list(outputs.values()), list(pipeline.run(example).values()))


def test_every_dtype_and_awkward_names(page):
    dtypes = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "float16", "float64"]
    names = ["__proto__", "</script>", 'a"\\\n*/', "constructor", *"abcdef"]
    feeds = {name: (np.arange(7) - 3 * (dtype[0] in "if")).astype(dtype) for name, dtype in zip(names, dtypes)}
    nodes = [node("Identity", [name], [f"{name}`${{x}}"]) for name in names] + [node("Identity", "k", "toString")]
    outputs = [made.output[0] for made in nodes]
    check(page, build(nodes, feeds, outputs, {"k": np.array([-5, 9], np.int8)}), feeds)


@both_threads
def test_overlapping_runs_keep_their_own_inputs(page, dense, worker):
    body = f"""const model = await load({{ worker: {json.dumps(worker)} }});
        const runs = Array.from({{ length: 12 }}, (_, i) => {{
            x[0] = i;
            return model.run(i % 3 ? feeds : {{ x: x.subarray(0, 8) }}).then(plain);
        }});
        x.fill(NaN);
        return Promise.all(runs);"""
    for i, plain in enumerate(on_dense(page, dense, body)):
        x = X["x"][: 2 if i % 3 else 1].copy()
        x[0, 0] = i
        assert_dense(plain, x)


@both_threads
@pytest.mark.parametrize("layout", ["nchw", "nhwc bytes"])
def test_pictures(page, worker, layout):
    pixels = integers(0, 256, 5, 7, 3, dtype=np.uint8)
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize((14, 9), Image.BILINEAR) for plane in pixels.T.swapaxes(1, 2)
    ]
    resized = np.stack(planes)
    expected = resized.transpose(1, 2, 0)[None] if "bytes" in layout else (resized[None, ::-1] / 127.5 - 1 - 0.5) / 2
    example = {"x": expected.astype(np.uint8 if "bytes" in layout else np.float32)}
    name = page.export(build([node("Identity", "x", "y")], example, ["y"]), example)
    body = """const model = await load({ worker: given.worker });
        const data = new ImageData(new Uint8ClampedArray(given.rgba), 7, 5);
        const canvas = Object.assign(document.createElement("canvas"), { width: 7, height: 5 });
        const offscreen = new OffscreenCanvas(7, 5);
        for (const each of [canvas, offscreen]) each.getContext("2d").putImageData(data, 0, 0);
        const pictures = [data, await createImageBitmap(data), offscreen, new VideoFrame(canvas, { timestamp: 0 }), canvas];
        const runs = pictures.map((image) => model.run({ x: given.options ? { image, ...given.options } : image }));
        canvas.getContext("2d").fillRect(0, 0, 7, 5);
        return (await Promise.all(runs)).map(plain);"""
    options = None if "bytes" in layout else {"range": [-1, 1], "mean": 0.5, "std": [2, 2, 2], "bgr": True}
    rgba = np.dstack([pixels, np.full((5, 7), 255)]).ravel().tolist()
    for plain in page.evaluate(name, body, {"worker": worker, "rgba": rgba, "options": options}):
        np.testing.assert_allclose(arrays(plain)["y"], expected, atol=0.501 if "bytes" in layout else 1e-5)


@both_threads
def test_progress_rises_to_one(page, dense, worker):
    body = f"const seen = []; await load({{ worker: {json.dumps(worker)}, onProgress: (p) => seen.push(p) }}); return seen;"
    seen = page.evaluate(dense, body)
    fractions = [progress["fraction"] for progress in seen]
    assert fractions == sorted(fractions) and fractions[0] < fractions[-1] == 1
    assert seen[-1]["loadedBytes"] == seen[-1]["totalBytes"] > WEIGHTS["w"].nbytes


def test_it_loads_in_the_users_own_worker(page, dense):
    script = f"""import {{ load }} from "./{dense}/model.js";
        onmessage = async ({{ data }}) => postMessage(await (await load()).run(data));"""
    (page.folder / "own-worker.js").write_text(script)
    body = """const worker = new Worker("/own-worker.js", { type: "module" });
        worker.postMessage(feeds);
        return plain((await new Promise((accept) => (worker.onmessage = accept))).data);"""
    assert_dense(on_dense(page, dense, body))
