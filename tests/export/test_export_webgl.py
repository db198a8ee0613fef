"""Exports in a Chromium that has no WebGPU, against ONNX Runtime, LiteRT, TensorFlow.js and the NumPy evaluator."""

# ruff: noqa: E501

import json
import re

import numpy as np
import pytest
import tflite_graph_cases
import tflite_models
from export_cases import DENSE, X, assert_dense, both_threads, check, on_dense
from folders import TESTS
from onnx_models import assert_same, build, floats, integers, node, run_onnxruntime
from web_pages import arrays, fed

import anygpu
from anygpu import ops
from anygpu.plan import encoding

# Makes `getExtension` deny those in `hidden`.
HIDING = """const { getExtension } = WebGL2RenderingContext.prototype;
    WebGL2RenderingContext.prototype.getExtension = function (name) { return hidden.test(name) ? null : getExtension.call(this, name); };"""
CONTEXT = 'globalThis[Symbol.for("anygpu.webgl")].gl'


@pytest.fixture(scope="module")
def site(webgl_site):
    return webgl_site


@pytest.fixture(scope="module")
def dense(site):
    return site.export(DENSE, X, backends=None)


def steps_of(site, name):
    return {
        step["op"] for path in (site.folder / name).glob("plan-*") for step in json.loads(path.read_text())["steps"]
    }


@both_threads
@pytest.mark.parametrize(("has_webgpu", "asked"), [(False, None), (True, None), (True, "webgl")])
def test_only_the_backend_in_use_is_fetched(site, dense, chromium, worker, has_webgpu, asked):
    with (chromium.browser if has_webgpu else chromium.without_webgpu).new_context() as context:
        page, fetched = context.new_page(), set()
        context.on("request", lambda request: fetched.add(request.url.rpartition("/")[2]))
        page.goto(site.url)
        script = "async ([name, options]) => (await (await import(`/${name}/model.js`)).load(options)).backend"
        backend = page.evaluate(script, [dense, {"worker": worker, "backend": asked}])
    assert backend == (asked or ("webgpu" if has_webgpu else "webgl"))
    folder = site.folder / dense
    own = {path.name for path in folder.glob("plan-*") if json.loads(path.read_text())["backend"] == backend}
    weights = {path.name for path in folder.glob("weights-*")}
    assert fetched == {"", "model.js", f"runtime-{backend}.js", *own, *weights}


def test_a_convolution_needs_no_extension(site):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Transpose", "c", "y", perm=[0, 2, 3, 1])]
    feeds = {"x": floats(2, 3, 9, 7)}
    model = build(nodes, feeds, ["y"], {"w": floats(6, 3, 3, 3)})
    body = f"const hidden = /./; {HIDING} return plain(await (await load()).run(Object.fromEntries(given)));"
    outputs = arrays(site.evaluate(site.export(model, feeds), body, fed(feeds)))
    assert_same([outputs["y"]], run_onnxruntime(model, feeds))


def test_textures_grow_and_weights_span_rows_and_shards(site, monkeypatch):
    monkeypatch.setattr(encoding, "SHARD_BYTES", 70_000)
    model = build([node("MatMul", "x w", "y")], {"x": (np.float32, ["n", 37])}, ["y"], {"w": floats(37, 1001)})
    check(site, model, *({"x": floats(count, 37)} for count in (2, 1, 9, 70, 3)))


def test_an_input_beyond_the_largest_texture_is_refused(site, dense):
    body = """const { getParameter } = WebGL2RenderingContext.prototype;
        WebGL2RenderingContext.prototype.getParameter = function (name) { return name === this.MAX_TEXTURE_SIZE ? 2048 : getParameter.call(this, name); };
        const model = await load();
        return [await failure(model.run({ x: new Float32Array(8 * 500000) })), plain(await model.run(feeds))];"""
    error, after = on_dense(site, dense, body)
    assert re.match("InputError: .* is too large.* allows 2048 a side", error)
    assert_dense(after)


@pytest.mark.parametrize("settings", [{}, {"soft_sigma": 0.5}])
def test_suppression_runs_as_a_step_that_the_profile_shows(site, tmp_path, settings):
    def choose(boxes, scores):
        return ops.non_max_suppression(boxes, scores, 12, iou_threshold=0.25, score_threshold=0.1, **settings)

    # Whole coordinates and few scores make ties.
    example = {
        "boxes": integers(0, 6, 2, 41, 4, dtype=np.float32),
        "scores": integers(0, 9, 2, 41, dtype=np.float32) / 8,
    }
    function = anygpu.jit(choose, device="numpy")
    body = """const [model, feeds] = [await load(), Object.fromEntries(given)];
        return [plain(await model.run(feeds)), JSON.stringify(await model.profile(feeds, { runs: 2 }))];"""
    plain, data = site.evaluate(site.export(function, example), body, fed(example))
    assert_same(list(arrays(plain).values()), list(function.run(example).values()))
    (tmp_path / "p.json").write_text(data)
    report = anygpu.Report.load(tmp_path / "p.json")
    profile = report.to_dict()
    assert any("suppress" in kernel["name"] for kernel in profile["kernels"]) and profile["syncs"] == 1
    assert "suppress in JavaScript" in str(report)
    report.save(tmp_path / "p.html")


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("none", "f4"), ("add", "f4"), ("mul", "i4"), ("max", "i4"), ("min", "f4")]
)
def test_scatter(site, reduction, dtype):
    places = np.random.default_rng(0).permutation(700)[:600] if reduction == "none" else integers(-700, 700, 600)
    feeds = {
        "x": integers(-9, 9, 700, 3, dtype=dtype),
        "at": places[:, None],
        "new": integers(-5, 5, 600, 3, dtype=dtype),
    }
    model = build([node("ScatterND", "x at new", "y", reduction=reduction)], feeds, ["y"])
    name = site.export(model, feeds)
    outputs, error = site.run(name, feeds, feeds | {"at": np.full((600, 1), 700)})
    assert_same([outputs["y"]], run_onnxruntime(model, feeds))
    assert "host" in steps_of(site, name) and re.match("InputError: .* got index 700, but its axis has 700", error)


def test_a_bad_index_leaves_the_state_as_it_was(site):
    table, start, main = floats(5, 4), floats(4), tflite_models.Graph()
    main.add("CALL_ONCE", [], tflite_models.options("CallOnce", initSubgraphIndex=1), [])
    at = tflite_models.fed(np.int32(0), name="at")
    row = main.add("GATHER", [table, at], tflite_models.options("Gather"), tflite_models.result(shape=(4,)))
    main.returning(tflite_graph_cases.accumulate(main, tflite_graph_cases.handle(main, "total"), row))
    data = tflite_models.packed(tflite_models.build(main, tflite_graph_cases.initialiser(total=start)))
    body = """const model = await load(), runs = [1, 9, 3].map((at) => model.run({ at }));
        return Promise.all([runs[0].then(plain), failure(runs[1]), runs[2].then(plain)]);"""
    first, error, last = site.evaluate(site.export(data, {"at": np.int32(0)}), body)
    assert error.startswith("InputError") and "got index 9, but its axis has 5 entries" in error
    assert_same([*arrays(first).values(), *arrays(last).values()], [start + table[1], start + table[1] + table[3]])


@pytest.mark.parametrize("how", ["timer queries", "host clock", "worker"])
def test_the_profile_adds_up_and_opens_in_python(site, dense, tmp_path, how):
    body = f"""const hidden = {"/timer/" if how == "host clock" else "/^$/"}; {HIDING}
        return JSON.stringify(await (await load({{ worker: {json.dumps(how == "worker")} }})).profile(feeds, {{ runs: 12 }}));"""
    (tmp_path / "p.json").write_text(on_dense(site, dense, body))
    report = anygpu.Report.load(tmp_path / "p.json")
    profile = report.to_dict()
    stored = json.loads(((TESTS / "stored") / "profile-1.json").read_text())
    assert profile.keys() == stored.keys() and profile["kernels"][0].keys() == stored["kernels"][0].keys()
    assert sum(profile["phases"].values()) == pytest.approx(profile["wall_ms"])
    assert sum(kernel["gpu_ms"] for kernel in profile["kernels"]) == pytest.approx(profile["gpu_ms"])
    assert how in (profile["gpu_timing"]["method"], "worker") and profile["gpu_ms"] > 0 and profile["syncs"] == 0
    assert (profile["device"]["backend"], profile["device"]["is_hardware"]) == ("WebGL 2", False)
    report.save(tmp_path / "p.html")


def test_runs_create_nothing_models_share_a_context_and_dispose_frees_everything(site, dense):
    body = """const prototype = WebGL2RenderingContext.prototype, made = [], alive = new Set(), contexts = new Set();
        for (const name of Object.getOwnPropertyNames(prototype).filter((name) => /^(create|delete|fence)/.test(name))) {
            const original = prototype[name];
            prototype[name] = function (...rest) {
                const result = original.apply(this, rest);
                contexts.add(this);
                if (name.startsWith("delete")) alive.delete(rest[0]);
                else made.push(name), alive.add(result);
                return result;
            };
        }
        const models = await Promise.all(Array.from({ length: 20 }, () => load()));
        const [model] = models, round = () => Promise.all([1, 2, 3, 4, 5].map(() => model.run(feeds)));
        await round(), await round();
        const [before, held] = [made.length, alive.size];
        for (let i = 0; i < 40; i++) await round();
        const facts = [[...new Set(made.slice(before))], alive.size - held, contexts.size];
        await model.profile(feeds, { runs: 1 });
        const unfinished = failure(model.run(feeds)), last = models.pop();
        models.forEach((each) => each.dispose());
        const after = plain(await last.run(feeds));
        last.dispose();
        return [[...facts, alive.size], after, await unfinished, await failure(model.run(feeds))];"""
    facts, after, *errors = on_dense(site, dense, body)
    assert facts == [["fenceSync"], 0, 1, 0]
    assert errors == ["DeviceError: the model is disposed. Load it again to run it."] * 2
    assert_dense(after)


def test_a_hidden_tab_waits_without_timers(site, dense):
    body = """Object.defineProperty(document, "hidden", { value: true });
        globalThis.setTimeout = () => {};
        return plain(await (await load()).run({ x: new Float32Array(8 * 2000).map((_, i) => x[i % 16]) }).then(({ y }) => ({ y: { ...y, data: y.data.slice(0, 600), shape: [2, 300] } })));"""
    assert_dense(on_dense(site, dense, body))


def test_a_lost_context_rejects_at_any_moment(site, dense):
    body = f"""const lose = () => {CONTEXT}.getExtension("WEBGL_lose_context").loseContext();
        const model = await load(), running = [1, 2, 3, 4, 5, 6].map(() => failure(model.run(feeds)));
        lose();
        const errors = [...(await Promise.all(running)), await failure(model.run(feeds)), await failure(model.profile(feeds))];
        let isFirst = true;
        errors.push(await failure(load({{ onProgress: () => isFirst && ((isFirst = false), lose()) }})));
        const copying = await load();
        {CONTEXT}.getBufferSubData = lose;
        errors.push(await failure(copying.run(feeds)));
        return [errors, plain(await (await load()).run(feeds))];"""
    errors, after = on_dense(site, dense, body)
    assert set(errors) == {"DeviceError: the WebGL context was lost. Load the model again."}
    assert_dense(after)


def test_other_failures_name_their_cause(site, dense):
    body = f"""const model = await load(), gl = {CONTEXT};
        const errors = [
            await failure(model.run({{ x: {{ data: {{ mapAsync() {{}} }}, shape: [2, 8] }} }})),
            await failure(load({{ backend: "webgl", gpu: {{ requestAdapter() {{}} }} }})),
            await failure(load({{ gpu: {{ requestAdapter: async () => null }} }})),
            await failure(load({{ backend: "webgpu" }})),
        ];
        const breaking = async (name, broken, work) => {{
            gl[name] = broken;
            errors.push(await failure(work()));
            delete gl[name];
        }};
        const {{ drawArrays, shaderSource }} = gl, codes = [gl.OUT_OF_MEMORY];
        await breaking("drawArrays", () => drawArrays.call(gl, -1, 0, 3), () => model.run(feeds));
        const after = plain(await model.run(feeds));
        await breaking("shaderSource", (shader, code) => shaderSource.call(gl, shader, code + "?"), load);
        await breaking("getError", () => codes.pop() ?? 0, () => model.run(feeds));
        gl.getExtension("WEBGL_lose_context").loseContext();
        OffscreenCanvas.prototype.getContext = HTMLCanvasElement.prototype.getContext = () => null;
        return [after, ...errors, await failure(load())];"""
    after, *errors = on_dense(site, dense, body)
    wanted = [*["need WebGPU"] * 2, "no adapter", "DeviceError: WebGPU", "WebGL refused", "did not compile"]
    for error, part in zip(errors, [*wanted, "out of memory", "WebGL 2 is not available"], strict=True):
        assert part in error
    assert_dense(after)


@both_threads
def test_a_missing_shard_is_named(site, worker):
    name = site.export(DENSE, X)
    (path,) = (site.folder / name).glob("weights-*")
    path.unlink()
    error = site.evaluate(name, "return failure(load({ worker: given }));", worker)
    assert error == f'ModelError: "{path.name}" could not be fetched: the server answered 404'


def test_the_page_takes_a_backend(site, dense, chromium):
    with chromium.browser.new_page() as page:
        page.goto(f"{site.url}/{dense}/?backend=webgl")
        page.wait_for_selector("body[data-finished]")
        assert page.inner_text("#status") == "The example matches its stored result, on webgl."
