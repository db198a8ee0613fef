"""Exports in Chromium, against ONNX Runtime, LiteRT and TensorFlow.js."""

# ruff: noqa: E501

import json
import os
import re

import numpy as np
import pytest
import tfjs_graph_cases
import tfjs_graphs
import tflite_graph_cases
import tflite_models
from folders import TESTS
from onnx_models import assert_same, build, floats, graph, integers, node, run_onnxruntime
from PIL import Image
from random_graphs import RandomGraph
from web_pages import arrays, fed

import anygpu
from anygpu import ops
from anygpu.plan import encoding

both_threads = pytest.mark.parametrize("worker", [False, True], ids=["main", "worker"])

X = {"x": floats(2, 8)}
WEIGHTS = {"w": floats(8, 300), "b": floats(300)}
DENSE_NODES = [node("MatMul", "x w", "a", name="product"), node("Add", "a b", "c"), node("Relu", "c", "y")]
DENSE = build(DENSE_NODES, {"x": (np.float32, ["batch", 8])}, ["y"], WEIGHTS)
RUN_X = "const x = new Float32Array(given); const feeds = { x: { data: x, shape: [2, 8] } };"


@pytest.fixture(scope="module")
def dense(site):
    return site.export(DENSE, X)


def check(site, model, *runs, worker=False, **options):
    results = site.run(site.export(model, runs[0], **options), *runs, worker=worker)
    for feeds, outputs in zip(runs, results):
        assert not isinstance(outputs, str), outputs
        assert_same(list(outputs.values()), run_onnxruntime(model, feeds))


def on_dense(site, name, body):
    return site.evaluate(name, RUN_X + body, X["x"].ravel().tolist())


def assert_dense(plain, x=X["x"]):
    assert_same([arrays(plain)["y"]], run_onnxruntime(DENSE, {"x": x}))


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("ANYGPU_SEEDS", "0:4").split(":"))))
def test_random_graphs(site, seed):
    made = RandomGraph(seed)
    model, feeds = made.model(), {"x": floats(*made.shape)}
    (outputs,) = site.run(site.export(model, feeds), feeds, worker=seed % 2 == 1)
    assert not isinstance(outputs, str), outputs
    for got, wanted in zip(outputs.values(), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * max(1, np.abs(wanted).max(initial=0)))


@both_threads
def test_one_export_serves_many_lengths_and_refuses_others(site, worker):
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
    check(site, model, *runs, worker=worker)
    bad = {"ids": integers(0, 50, 1, 17)}, {"ids": np.array([[1, 77]])}, runs[0]
    too_long, unknown, fine = site.run(site.export(model, runs[0]), *bad, worker=worker)
    assert too_long.startswith("InputError") and "[1, 17]" in too_long and "16 >= length" in too_long
    assert unknown == 'InputError: node "lookup" got index 77, but its axis has 50 entries.'
    assert_same([fine["y"]], run_onnxruntime(model, runs[0]))


@pytest.mark.parametrize("first", [30, 0])
def test_a_count_that_is_read_back_may_be_zero(site, first):
    nodes = [node("Relu", "x", "r"), node("NonZero", "r", "i"), node("Gather", "x i", "y")]
    runs = [{"x": np.where(np.arange(90) < count, 1, -1) * np.abs(floats(90))} for count in (first, 0, 90, 1, 0, 7)]
    runs = [{"x": feeds["x"].astype(np.float32)} for feeds in runs]
    check(site, build(nodes, runs[0], ["y", "i"]), *runs)


def test_an_input_may_decide_a_size(site):
    runs = [{"x": floats(40), "k": np.array([k])} for k in (5, 1, 40, 12)]
    check(site, build([node("TopK", "x k", "y i")], runs[0], ["y", "i"]), *runs)


@both_threads
def test_branches(site, worker):
    runs = [{"x": np.abs(floats(70)) * sign} for sign in (np.float32(1), np.float32(-1))]
    sides = {
        f"{side}_branch": graph([node(op, "x", side)], {}, [side]) for side, op in (("then", "Sqrt"), ("else", "Neg"))
    }
    nodes = [node("ReduceMin", "x", "m"), node("Greater", "m zero", "c"), node("If", "c", "y", **sides)]
    check(site, build(nodes, runs[0], ["y"], {"zero": 0.0}), *runs, *runs, worker=worker)


@pytest.mark.parametrize("case", [case for case in tflite_graph_cases.CASES if case.gpu], ids=lambda c: c.operators[-1])
def test_tflite_state_and_detection(site, case):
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
    rounds = site.evaluate(site.export(data, runs[0]), body, list(map(fed, runs)))
    assert rounds[0] == rounds[1]
    for plain, given in zip(rounds[0], inputs):
        tflite_models.assert_agree(arrays(plain), tflite_models.invoke(interpreter, given), case.steps, case.tolerance)


@pytest.mark.parametrize("wanted", ["frames_around_a_branch", "while_functions", "tensor_arrays_in_a_loop"])
def test_tensorflow_js_control_flow(site, tmp_path, wanted):
    _, made, reference = [case for case in tfjs_graph_cases.CASES if case[0] == wanted][-1]
    model = anygpu.load(made.save(tmp_path), device="numpy", outputs=made.outputs)
    (outputs,) = site.run(site.export(model, made.feeds), made.feeds)
    tfjs_graphs.assert_same(outputs, (reference or made).expected())


@both_threads
def test_a_jit_pipeline_with_a_model_an_angle_and_bytes(site, worker):
    model = anygpu.load(DENSE, device="numpy")

    @anygpu.jit
    def pipeline(pixels, radians, more, best=3):
        turned = ops.rotate_with_offset(ops.flip_left_right(pixels[None] / 255), radians)
        values, indices = ops.topk(model(turned[..., :2].reshape(-1, 8) + more["shift"]), best)
        return {"values": values, "indices": indices, "same": pixels}

    pixels, shift = integers(0, 256, 6, 6, 3, dtype=np.uint8), floats(8)
    examples = [{"pixels": pixels, "radians": angle, "more": {"shift": shift}} for angle in (0.3, np.pi / 2, -2.0)]
    runs = [{"pixels": pixels, "radians": x["radians"], "more['shift']": shift} for x in examples]
    for example, outputs in zip(examples, site.run(site.export(pipeline, examples[0]), *runs, worker=worker)):
        assert_same(list(outputs.values()), list(pipeline.run(example).values()))


def test_every_dtype_and_awkward_names(site):
    dtypes = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "float16", "float64"]
    names = ["__proto__", "</script>", 'a"\\\n*/', "constructor", *"abcdef"]
    feeds = {name: (np.arange(7) - 3 * (dtype[0] in "if")).astype(dtype) for name, dtype in zip(names, dtypes)}
    nodes = [node("Identity", [name], [f"{name}`${{x}}"]) for name in names] + [node("Identity", "k", "toString")]
    outputs = [made.output[0] for made in nodes]
    check(site, build(nodes, feeds, outputs, {"k": np.array([-5, 9], np.int8)}), feeds)


def test_weights_that_span_shards_and_half_precision(site, monkeypatch):
    monkeypatch.setattr(encoding, "SHARD_BYTES", 1024)
    names = [site.export(DENSE, X, precision=precision) for precision in ("f32", "f16")]
    assert [len(list((site.folder / name).glob("weights-*"))) for name in names] == [11, 6]
    (full,), (half,) = (site.run(name, X) for name in names)
    assert_same([full["y"]], run_onnxruntime(DENSE, X))
    np.testing.assert_allclose(half["y"], full["y"], atol=0.01)


@both_threads
def test_overlapping_runs_keep_their_own_inputs(site, dense, worker):
    body = f"""const model = await load({{ worker: {json.dumps(worker)} }});
        const runs = Array.from({{ length: 12 }}, (_, i) => {{
            x[0] = i;
            return model.run(i % 3 ? feeds : {{ x: x.subarray(0, 8) }}).then(plain);
        }});
        x.fill(NaN);
        return Promise.all(runs);"""
    for i, plain in enumerate(on_dense(site, dense, body)):
        x = X["x"][: 2 if i % 3 else 1].copy()
        x[0, 0] = i
        assert_dense(plain, x)


@both_threads
@pytest.mark.parametrize("layout", ["nchw", "nhwc bytes"])
def test_pictures(site, worker, layout):
    pixels = integers(0, 256, 5, 7, 3, dtype=np.uint8)
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize((14, 9), Image.BILINEAR) for plane in pixels.T.swapaxes(1, 2)
    ]
    resized = np.stack(planes)
    expected = resized.transpose(1, 2, 0)[None] if "bytes" in layout else (resized[None, ::-1] / 127.5 - 1 - 0.5) / 2
    example = {"x": expected.astype(np.uint8 if "bytes" in layout else np.float32)}
    name = site.export(build([node("Identity", "x", "y")], example, ["y"]), example)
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
    for plain in site.evaluate(name, body, {"worker": worker, "rgba": rgba, "options": options}):
        np.testing.assert_allclose(arrays(plain)["y"], expected, atol=0.501 if "bytes" in layout else 1e-5)


def test_tensors_stay_on_a_device_that_models_share(site, dense):
    second = site.export(build([node("Neg", "y", "z")], {"y": floats(2, 300)}, ["z"]), {"y": floats(2, 300)})
    body = f"""const [a, b] = await Promise.all([load(), import("/{second}/model.js").then((other) => other.load())]);
        const own = await (await navigator.gpu.requestAdapter()).requestDevice();
        const c = await load({{ device: own }});
        const buffer = own.createBuffer({{ size: 64, usage: GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST }});
        own.queue.writeBuffer(buffer, 0, x);
        const fromBuffer = {{ x: {{ data: buffer, shape: [2, 8] }} }};
        const {{ y }} = await a.run(feeds, {{ keep: true }});
        const negated = await b.run({{ y }});
        y.release();
        const facts = [a.device === b.device, c.device === own, y.data instanceof GPUBuffer, a.backend];
        const foreign = await failure(a.run(fromBuffer));
        return [facts, plain(negated), plain(await c.run(fromBuffer)), foreign, plain(await a.run(feeds))];"""
    facts, negated, from_buffer, foreign, after = on_dense(site, dense, body)
    assert facts == [True, True, True, "webgpu"] and foreign.startswith("DeviceError: WebGPU refused")
    assert_same([-arrays(negated)["z"]], run_onnxruntime(DENSE, X))
    assert_dense(from_buffer)
    assert_dense(after)


def test_a_thousand_runs_create_nothing_and_dispose_frees_everything(site, dense):
    body = """const made = [];
        for (const name of Object.getOwnPropertyNames(GPUDevice.prototype).filter((name) => /^create/.test(name))) {
            const create = GPUDevice.prototype[name];
            GPUDevice.prototype[name] = function (...rest) {
                made.push([name, create.apply(this, rest)]);
                return made.at(-1)[1];
            };
        }
        const { destroy } = GPUBuffer.prototype, destroyed = new Set();
        GPUBuffer.prototype.destroy = function () { destroyed.add(this); destroy.call(this); };
        const model = await load();
        const round = async () => {
            await Promise.all([1, 2, 3, 4].map(() => model.run(feeds)));
            (await model.run(feeds, { keep: ["y"] })).y.release();
        };
        await round();
        const before = made.length;
        for (let i = 0; i < 200; i++) await round();
        const later = [...new Set(made.slice(before).map(([name]) => name))];
        await model.profile(feeds, { runs: 1 });
        const unfinished = failure(model.run(feeds));
        model.dispose();
        const buffers = made.filter(([name]) => name === "createBuffer").map(([, buffer]) => buffer);
        const alive = buffers.filter((buffer) => !destroyed.has(buffer)).length;
        return [later, buffers.length > 5, alive, await unfinished, await failure(model.run(feeds))];"""
    later, some, alive, *errors = on_dense(site, dense, body)
    assert (later, some, alive) == (["createCommandEncoder"], True, 0)
    assert errors == ["DeviceError: the model is disposed. Load it again to run it."] * 2


@pytest.mark.parametrize(
    "how", ["{}", "{ worker: true }", "{ device: await (await navigator.gpu.requestAdapter()).requestDevice() }"]
)
def test_the_profile_adds_up_and_opens_in_python(site, dense, tmp_path, how):
    data = on_dense(site, dense, f"return JSON.stringify(await (await load({how})).profile(feeds, {{ runs: 12 }}));")
    (tmp_path / "p.json").write_text(data)
    report = anygpu.Report.load(tmp_path / "p.json")
    profile = report.to_dict()
    stored = json.loads(((TESTS / "stored") / "profile-1.json").read_text())
    assert profile.keys() == stored.keys() and profile["kernels"][0].keys() == stored["kernels"][0].keys()
    assert sum(profile["phases"].values()) == pytest.approx(profile["wall_ms"]) and "unattributed" in profile["phases"]
    assert profile["gpu_timing"]["method"] == ("host clock" if "device" in how else "timestamp queries")
    assert profile["kernels"][0]["nodes"][0] == "product" and profile["kernels"][0]["gpu_ms"] > 0
    assert (profile["dispatches"], profile["syncs"]) == (1, 0) and "MatMul | matmul" in str(report)
    report.save(tmp_path / "p.html")
    report.save(tmp_path / "p.trace.json")


@both_threads
def test_progress_rises_to_one(site, dense, worker):
    body = f"const seen = []; await load({{ worker: {json.dumps(worker)}, onProgress: (p) => seen.push(p) }}); return seen;"
    seen = site.evaluate(dense, body)
    fractions = [progress["fraction"] for progress in seen]
    assert fractions == sorted(fractions) and fractions[0] < fractions[-1] == 1
    assert seen[-1]["loadedBytes"] == seen[-1]["totalBytes"] > WEIGHTS["w"].nbytes


def test_it_loads_in_the_users_own_worker(site, dense):
    script = f"""import {{ load }} from "./{dense}/model.js";
        onmessage = async ({{ data }}) => postMessage(await (await load()).run(data));"""
    (site.folder / "own-worker.js").write_text(script)
    body = """const worker = new Worker("/own-worker.js", { type: "module" });
        worker.postMessage(feeds);
        return plain((await new Promise((accept) => (worker.onmessage = accept))).data);"""
    assert_dense(on_dense(site, dense, body))


@both_threads
def test_wrong_inputs_are_named(site, dense, worker):
    cases = {
        "{}": 'needs a value for input "x" (float32, shape [batch, 8])',
        "{ x, z: x }": 'no input "z". Its inputs are "x"',
        "x": "an object with its inputs by name",
        "{ x: { data: x, shape: [4, 4] } }": "has shape [4, 4], but the export takes [batch, 8]",
        "{ x: { data: x, shape: [3, 8] } }": "has 16 elements, which do not fit shape [3, 8]",
        "{ x: new Uint8Array(8) }": "holds integers, but the model takes float32",
        "{ x: ['1', 2, 3, 4, 5, 6, 7, 8] }": "holds a string",
        "{ x: 'text' }": "must be { data, shape }",
        "{ x: new ImageData(2, 2) }": "does not hold a picture",
    }
    calls = ", ".join(f"await failure(model.run({feeds}))" for feeds in cases)
    body = f"const model = await load({{ worker: {json.dumps(worker)} }}); return [{calls}, plain(await model.run(feeds))];"
    *errors, after = on_dense(site, dense, body)
    for error, wanted in zip(errors, cases.values()):
        assert error.startswith("InputError: ") and wanted in error
    assert_dense(after)


@both_threads
@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("weights-*", None, "could not be fetched: the server answered 404"),
        ("weights-*", lambda data: data[:-5], "is damaged.* bytes, not"),
        ("weights-*", lambda data: data[:9] + b"?" + data[10:], "is damaged.*content has changed"),
        ("runtime-*", None, None),
        ("plan-*", lambda data: b"<!doctype html>", "is damaged"),
    ],
)
def test_a_bad_file_is_named(site, worker, pattern, damage, message):
    name = site.export(DENSE, X)
    (path,) = (site.folder / name).glob(pattern)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    error = site.evaluate(name, "return failure(load({ worker: given }));", worker)
    assert re.match(f'ModelError: "{path.name}" {message}' if message else f"ModelError: .*{path.name}", error), error


def test_other_failures_name_their_cause(site):
    name = site.export(DENSE, X)
    body = """const errors = [await failure(load({ thread: true })), await failure(load({ backend: "webgl" }))];
        const model = await load();
        const running = failure(model.run(feeds));
        model.device.destroy();
        errors.push(await running, await failure(model.run(feeds)), await failure(load({ device: model.device })));
        errors.push(await failure((await load()).run(feeds)));
        delete Navigator.prototype.gpu;
        return [...errors, await failure(load()), await failure(load({ gpu: { requestAdapter: async () => null } }))];"""
    wanted = [
        'no option "thread"',
        'no backend "webgl"',
        *["device was lost"] * 3,
        "no failure",
        "WebGPU is not",
        "no adapter",
    ]
    for error, part in zip(on_dense(site, name, body), wanted, strict=True):
        assert part in error


@pytest.mark.parametrize("state", ["right", "worker", "wrong"])
def test_the_page_checks_its_example(site, state):
    nodes = [node("Sqrt", ["x"], ["</h2><b>"], name="</script><b>")]
    name = site.export(build(nodes, X, ["</h2><b>"]), X)
    if state == "wrong":
        (site.folder / name / "example/inputs.bin").write_bytes((2 * X["x"]).tobytes())

    def read(page):
        page.wait_for_selector("body[data-finished]")
        return page.inner_text("body"), page.locator("b").count()

    text, bold = site.visit(f"{name}/{'?worker' * (state == 'worker')}", read)
    assert ("differs from" if state == "wrong" else "matches") + " its stored result" in text
    assert "</script><b>" in text and "unattributed" in text and bold == 0
