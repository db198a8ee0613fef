"""Exports on WebGPU in Chromium, against ONNX Runtime."""

# ruff: noqa: E501

import json
import os
import re

import numpy as np
import pytest
from export_cases import DENSE, X, assert_dense, both_threads, check, on_dense
from folders import TESTS
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from random_graphs import RandomGraph
from web_pages import arrays

import anygpu
from anygpu.plan import encoding


@pytest.fixture(scope="module")
def dense(site):
    return site.export(DENSE, X)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("ANYGPU_SEEDS", "0:4").split(":"))))
def test_random_graphs(site, seed):
    made = RandomGraph(seed)
    model, feeds = made.model(), {"x": floats(*made.shape)}
    (outputs,) = site.run(site.export(model, feeds), feeds, worker=seed % 2 == 1)
    assert not isinstance(outputs, str), outputs
    for got, wanted in zip(outputs.values(), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * max(1, np.abs(wanted).max(initial=0)))


def test_an_input_may_decide_a_size(site):
    runs = [{"x": floats(40), "k": np.array([k])} for k in (5, 1, 40, 12)]
    check(site, build([node("TopK", "x k", "y i")], runs[0], ["y", "i"]), *runs)


def test_weights_that_span_shards_and_half_precision(site, monkeypatch):
    monkeypatch.setattr(encoding, "SHARD_BYTES", 1024)
    names = [site.export(DENSE, X, precision=precision) for precision in ("f32", "f16")]
    assert [len(list((site.folder / name).glob("weights-*"))) for name in names] == [11, 6]
    (full,), (half,) = (site.run(name, X) for name in names)
    assert_same([full["y"]], run_onnxruntime(DENSE, X))
    np.testing.assert_allclose(half["y"], full["y"], atol=0.01)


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
    error = site.evaluate(name, "return failure(load({ worker: given, retries: 0 }));", worker)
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
