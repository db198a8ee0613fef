"""Loading from a server that fails, from the cache, from elsewhere, and after bundling."""

# ruff: noqa: E501

import shutil
import subprocess

import pytest
from export_cases import DENSE, X, assert_dense, both_threads, on_dense
from folders import TESTS
from onnx_models import build, floats, node
from unreliable_server import unreliable_server

import anygpu
from anygpu.plan import encoding

PACKAGES = TESTS / "node_modules"
_LOAD = """async ([options, x, url]) => {
    const seen = [], { load } = await import(url);
    try {
        const model = await load({ ...options, onProgress: ({ fraction }) => seen.push(fraction) });
        const { y } = await model.run({ x });
        return [[["y", Array.from(y.data), y.shape, y.dtype]], seen];
    } catch (error) {
        return `${error.name}: ${error.message}`;
    }
}"""


def export(folder, model=DENSE):
    anygpu.load(model, "numpy").export(folder, X)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "SHARD_BYTES", 4096)
    export(tmp_path / "out")
    (tmp_path / "index.html").write_text('<link rel="icon" href="data:,">')
    with unreliable_server(tmp_path) as server:
        yield server


@pytest.fixture
def tab(chromium):
    with chromium.browser.new_context() as context:
        yield context.new_page()


def visit(tab, server, url="/out/model.js", **options):
    tab.goto(server.url)
    return tab.evaluate(_LOAD, [options, X["x"].ravel().tolist(), url])


def asked_for(server, start):
    return sorted(count for name, count in server.requests.items() if name.startswith(start))


@pytest.mark.parametrize("options", [{}, {"worker": True, "backend": "webgl"}], ids=["main", "worker"])
def test_a_load_survives_failures_and_a_second_visit_needs_no_weights(tab, server, tmp_path, options):
    server.faults = {
        "weights-*": [503, "cut", "cut quietly"],
        "plan-*": ["garbled", 429],
        "runtime-*": [502, None, 502],
    }
    outputs, seen = visit(tab, server, **options)
    assert_dense(outputs)
    assert set(asked_for(server, "weights")) == {4} and seen == sorted(seen) and seen[-2] <= 0.99 < seen[-1] == 1
    for path in (tmp_path / "out").glob("weights-*"):
        path.unlink()
    assert_dense(visit(tab, server, **options)[0])
    assert set(asked_for(server, "weights")) == {4}
    assert "the server answered 404" in visit(tab, server, **options, cache=False)
    assert max(asked_for(server, "weights")) == 5


def test_retries_end_and_a_damaged_or_stale_cache_mends_itself(tab, server, tmp_path):
    server.faults = {"plan-*": [503] * 2}
    assert visit(tab, server, retries=1).endswith("could not be fetched: the server answered 503")
    assert_dense(visit(tab, server, retries=0)[0])
    cached = "caches.open('anygpu').then(async (cache) => [cache, await cache.keys()])"
    tab.evaluate(f"{cached}.then(([cache, keys]) => Promise.all(keys.map((key) => cache.put(key, new Response('?')))))")
    assert_dense(visit(tab, server, retries=0)[0])
    export(tmp_path / "out", build([node("MatMul", "x w", "y")], X, ["y"], {"w": floats(8, 5)}))
    visit(tab, server)
    names = tab.evaluate(f"""async () => {{
        for (;;) {{
            const [, keys] = await {cached};
            if (keys.length < 3) return keys.map(({{ url }}) => url.split("/").pop());
        }}
    }}""")
    assert len(names) == 2 and all((tmp_path / "out" / name).exists() for name in names)


@both_threads
def test_a_signal_ends_a_load_that_hangs(tab, server, worker):
    server.faults = {"weights-*": ["hang"]}
    tab.goto(server.url)
    script = """async (worker) => {
        const { load } = await import("/out/model.js"), stop = new AbortController(), reason = new Error("enough");
        const onProgress = ({ compiledShaders }) => compiledShaders && stop.abort(reason);
        const failed = (signal) => load({ worker, signal, onProgress }).catch((error) => error === reason || `${error}`);
        return [await failed(stop.signal), await failed(stop.signal), await failed(5)];
    }"""
    assert tab.evaluate(script, worker) == [True, True, 'InputError: option "signal" of load must be an AbortSignal.']
    assert_dense(visit(tab, server, worker=worker)[0])


@both_threads
def test_the_files_may_lie_on_another_origin(tab, server, tmp_path, worker):
    (tmp_path / "app").mkdir()
    shutil.copy(tmp_path / "out/model.js", tmp_path / "app")
    assert '"baseUrl"' in visit(tab, server, "/app/model.js", retries=0)
    with unreliable_server(tmp_path) as other:
        assert_dense(visit(tab, server, "/app/model.js", baseUrl=f"{other.url}/out", worker=worker)[0])
        assert asked_for(other, "weights") and not asked_for(server, "weights")


def test_a_software_adapter_is_named_and_can_be_refused_before_any_download(tab, server):
    for options in ({}, {"backend": "webgpu"}, {"backend": "webgpu", "worker": True}):
        error = visit(tab, server, allowSoftware=False, **options)
        assert error.startswith("DeviceError") and "software adapter" in error
    assert not asked_for(server, ("plan", "weights"))
    script = "(options) => import('/out/model.js').then(({ load }) => load(options)).then((model) => model.isSoftware)"
    assert [tab.evaluate(script, x) for x in ({}, {"backend": "webgl"}, {"worker": True})] == [True] * 3


def test_progress_waits_for_the_plans_of_every_declared_size(site):
    name = site.export(DENSE, X, sizes={"batch": (1, 4096)})
    body = """const { createComputePipelineAsync } = GPUDevice.prototype, seen = [];
        let [begun, done] = [0, 0];
        GPUDevice.prototype.createComputePipelineAsync = function (descriptor) {
            begun++;
            return createComputePipelineAsync.call(this, descriptor).finally(() => done++);
        };
        await load({ onProgress: ({ fraction }) => seen.push([Math.round(100 * fraction), done]) });
        return [seen.filter(([percent]) => percent === 100), begun];"""
    full, begun = on_dense(site, name, body)
    assert full == [[100, begun]] and begun > 1


_WEBPACK = """require("webpack")({ mode: "production", entry: process.argv[1] + "/main.js", output: { path: process.argv[1] + "/dist" } },
    (error, stats) => { if (error || stats.hasErrors() || stats.hasWarnings()) throw error ?? new Error(stats.toString()); })"""


@pytest.mark.parametrize("bundler", ["esbuild", "webpack"])
def test_after_bundling(tab, server, tmp_path, bundler):
    """esbuild leaves the files where they are, and its default format has no `import.meta`."""
    where = {"esbuild": 'baseUrl: "/out"', "webpack": ""}[bundler]
    (tmp_path / "main.js").write_text(f"""import {{ load }} from "./out/model.js";
        globalThis.results = Promise.all([["webgpu", true], ["webgl", false]].map(async ([backend, worker]) => {{
            const model = await load({{ backend, worker, {where} }}), x = {X["x"].ravel().tolist()};
            const [{{ y }}, {{ dispatches }}] = [await model.run({{ x }}), await model.profile({{ x }}, {{ runs: 1 }})];
            return dispatches && [["y", Array.from(y.data), y.shape, y.dtype]];
        }}));""")
    if bundler == "esbuild":
        command = [PACKAGES / "esbuild/bin/esbuild", "main.js", "--bundle", "--minify", "--outdir=dist"]
        subprocess.run(command, cwd=tmp_path, check=True)
    else:
        subprocess.run(["node", "--eval", _WEBPACK, tmp_path], cwd=TESTS, check=True)
        shutil.rmtree(tmp_path / "out")
    (tmp_path / "index.html").write_text('<link rel="icon" href="data:,"><script src="dist/main.js"></script>')
    tab.goto(server.url)
    for outputs in tab.evaluate("globalThis.results"):
        assert_dense(outputs)
