"""What `export` writes and refuses, the server, and exports under Node, Vite and TypeScript."""

import errno
import gzip
import hashlib
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from chromium import swiftshader
from folders import TESTS
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from web_pages import arrays

import anygpu
from anygpu.export import summary
from anygpu.tools.cli import main
from scripts import build_runtime

PACKAGES = TESTS / "node_modules"
RUNTIMES = "runtime-webgpu.js", "runtime-webgl.js"
X = {"x": floats(2, 8)}


def dense(seed=0, shape=("batch", 8)):
    return build([node("MatMul", "x w", "y")], {"x": (np.float32, shape)}, ["y"], {"w": floats(8, 300, seed=seed)})


def export(folder, model=None, example=X, backends=("webgpu",), **options):
    anygpu.load(model or dense(), device="numpy").export(folder, example=example, backends=backends, **options)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def node_js(folder, *arguments, **variables):
    done = subprocess.run(["node", *arguments], cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_bundles_are_built_from_todays_sources():
    for path, entry in build_runtime.BUNDLES.items():
        assert path.read_text() == build_runtime.bundled(entry), "run python scripts/build_runtime.py"
    assert build_runtime.LICENCES.read_text() == build_runtime.licences()


def test_the_runtimes_are_small_and_exports_are_reproducible(tmp_path):
    export(tmp_path / "a", backends=None), export(tmp_path / "deep" / "b", backends=None)
    files = contents(tmp_path / "a")
    assert {name for name in files if re.fullmatch(r"[^/]*\.js", name)} == {"model.js", "profiler.js", *RUNTIMES}
    for runtime in RUNTIMES:
        assert sum(len(gzip.compress(files[name])) for name in ("model.js", runtime)) <= 18_000
    assert files == contents(tmp_path / "deep" / "b") and not list(tmp_path.rglob(".*"))


def test_each_backend_has_its_own_files_and_sizes(tmp_path):
    export(tmp_path, backends=None)
    both = summary(tmp_path)
    assert list(both["backends"]) == ["webgpu", "webgl"] and (both["weight_bytes"], both["shards"]) == (9600, 1)
    export(tmp_path, backends=["webgl"])
    assert summary(tmp_path)["backends"] == {"webgl": both["backends"]["webgl"]}
    assert [path.name for path in tmp_path.glob("runtime*")] == ["runtime-webgl.js"]


def test_a_model_that_webgl_cannot_run_keeps_the_other_target(tmp_path):
    example = {"x": floats(300_000)}
    function = anygpu.jit(lambda x: anygpu.ops.topk(x, 200_000)[1], device="numpy")
    for backends in (["webgl"], ["webgpu", "webgl"]):
        with pytest.raises(anygpu.UnsupportedError, match="too many for WebGL"):
            function.export(tmp_path, example, backends)
    assert not any(tmp_path.iterdir())
    with pytest.warns(anygpu.AnygpuWarning, match="no WebGL target.*too many for WebGL") as caught:
        function.export(tmp_path, example)
    assert list(summary(tmp_path)["backends"]) == ["webgpu"] and caught[0].filename == __file__


def test_the_files_of_an_older_layout_are_cleared_away(tmp_path):
    old = dict.fromkeys(("model.js", "runtime.js", "worker.js", "plan-0123456789abcdef.json"), b"old")
    for name, data in old.items():
        (tmp_path / name).write_bytes(data)
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in old.items()}
    (tmp_path / "anygpu-export.json").write_text(json.dumps({"format": "anygpu-export", "version": 1, "files": hashes}))
    export(tmp_path)
    assert b"old" not in contents(tmp_path).values()


def test_a_folder_of_version_1_is_served_and_replaced(tmp_path):
    model = {"inputs": [{"name": "x", "dtype": "int64", "shape": [1]}], "outputs": [], "weights": [16]}
    plan = json.dumps({"format": "anygpu-export", "version": 1, "backend": "webgpu", "model": model}).encode()
    old = dict.fromkeys(("model.js", "runtime-webgpu.js", "index.html", "weights-0123456789abcdef.bin"), b"old")
    old["plan-0123456789abcdef.json"] = plan
    for name, data in old.items():
        (tmp_path / name).write_bytes(data)
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in old.items()}
    (tmp_path / "anygpu-export.json").write_text(json.dumps({"format": "anygpu-export", "version": 1, "files": hashes}))
    assert summary(tmp_path)["inputs"] == model["inputs"]
    command = [sys.executable, "-m", "anygpu", "serve", str(tmp_path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            connection = http.client.HTTPConnection(
                server.stdout.readline().split("http://")[1].split("/")[0], timeout=20
            )
            for name, data in old.items():
                connection.request("GET", f"/{name}")
                assert connection.getresponse().read() == data
        finally:
            server.terminate()
    export(tmp_path)
    assert not set(old.values()) & set(contents(tmp_path).values())
    assert {json.loads(path.read_bytes())["version"] for path in tmp_path.glob("*.json")} == {3}


def test_which_sizes_stay_open(tmp_path):
    def shape_of(subject, example, **options):
        subject.export(tmp_path, example, ["webgpu"], **options)
        return summary(tmp_path)["inputs"][0]["shape"]

    model, function = (
        anygpu.load(dense(shape=("batch", "width")), device="numpy"),
        anygpu.jit(lambda x: -x, device="numpy"),
    )
    assert shape_of(model, X) == ["batch", 8]
    assert shape_of(model, X, dynamic=False) == shape_of(function, X) == [2, 8]
    assert shape_of(function, [X, {"x": floats(2, 5)}]) == [2, "x[1]"]
    with pytest.raises(anygpu.InputError, match="uses a size"):
        anygpu.jit(lambda x: x / x.shape[1], device="numpy").export(tmp_path, [X, {"x": floats(2, 5)}])


def test_what_needs_python_is_refused_by_name(tmp_path):
    feeds = {"x": floats(1, 1, 4, 4), "scales": np.array([1, 1, 2, 2], np.float32)}
    with pytest.raises(anygpu.UnsupportedError, match='node "enlarge" cannot be exported'):
        export(tmp_path / "out", build([node("Resize", ["x", "", "scales"], "y", name="enlarge")], feeds, ["y"]), feeds)
    assert not any(tmp_path.iterdir())


def test_an_output_beyond_the_browsers_limit_is_refused(tmp_path):
    feeds = {"x": floats(6000, 1)}
    nodes = [node("Transpose", "x", "t"), node("MatMul", "x t", "y")]
    with pytest.raises(anygpu.UnsupportedError, match='output "y" takes more than the 134,217,728 bytes'):
        export(tmp_path / "out", build(nodes, feeds, ["y"]), feeds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example": floats(2, 8)}, "example must be a dict"),
        ({"example": {"x": floats(2, 9)}}, r"has shape \(2, 9\)"),
        ({"backends": ["cuda"]}, '"cuda"'),
        ({"precision": "f8"}, '"f8"'),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(anygpu.InputError, match=message):
        export(tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_exporting_again_replaces_only_its_own_files(tmp_path):
    folder, fresh = tmp_path / "out", tmp_path / "fresh"
    own = {"notes.txt": b"mine", "weights-0123456789abcdef.bin": b"also mine", "example/photo.png": b"too"}
    export(folder), export(fresh, dense(1))
    next(folder.glob("weights-*")).write_bytes(b"damaged")
    (tmp_path / "outside").write_bytes(b"")
    listing = json.loads((folder / "anygpu-export.json").read_text())
    listing["files"]["../outside"] = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    (folder / "anygpu-export.json").write_text(json.dumps(listing))
    for name, data in own.items():
        (folder / name).write_bytes(data)
    export(folder, dense(1))
    assert contents(folder) == contents(fresh) | own and (tmp_path / "outside").exists()


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_users_own_page_is_not_overwritten(tmp_path, exported_before):
    if exported_before:
        export(tmp_path)
    (tmp_path / "index.html").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(anygpu.InputError, match=r'"index\.html" is there'):
        export(tmp_path, dense(1))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("method", ["write_bytes", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_half_way_leaves_the_earlier_export(tmp_path, monkeypatch, method, error):
    export(tmp_path)
    before, original, calls = contents(tmp_path), getattr(Path, method), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == 7:
            raise error
        return original(*arguments)

    monkeypatch.setattr(Path, method, failing)
    with pytest.raises(anygpu.InputError if isinstance(error, OSError) else KeyboardInterrupt):
        export(tmp_path, dense(1))
    assert contents(tmp_path) == before and not list(tmp_path.glob(".*"))


def test_the_commands_export_and_serve_on_loopback(tmp_path, capsys):
    (tmp_path / "dense.onnx").write_bytes(dense())
    folder = tmp_path / "my export é"
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "dense.onnx"), "-o", str(folder), "-d", "numpy", "--precision", "f16"])
    printed = capsys.readouterr().out
    assert "synthetic" in printed and "(batch, 8)" in printed and "webgpu: 4.8 kB of weights in 1 shard" in printed
    assert "webgl: " in printed
    (folder / ".env").write_text("secret")
    (folder / "link").symlink_to(tmp_path / "dense.onnx")
    command = [sys.executable, "-m", "anygpu", "serve", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split("http://")[1].split("/")[0]

            def get(path, **headers):
                connection = http.client.HTTPConnection(address, timeout=20)
                connection.request("GET", path, headers=headers)
                response = connection.getresponse()
                return response.status, response.headers["Content-Type"]

            assert address.startswith("127.0.0.1:")
            assert get("/") == (200, "text/html") and get("/model.js") == (200, "text/javascript")
            assert {get(path)[0] for path in ("/../dense.onnx", "/.env", "/link", "/example/", "/%00")} == {404}
            assert get("/model.js", Host="example.org")[0] == 403
        finally:
            server.terminate()


def test_under_node(tmp_path):
    """Dawn refuses older releases of lavapipe, so it gets the software driver that comes with Chromium."""
    export(tmp_path / "out", backends=None)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "main.js").write_text(f"""
        import {{ create }} from {json.dumps((PACKAGES / "webgpu/index.js").as_uri())};
        import {{ load }} from "./out/model.js";
        import {{ createRequire }} from "node:module";
        // Debian 12 has Node 18, which lacks these two.
        process.getBuiltinModule ??= createRequire(import.meta.url);
        globalThis.crypto ??= process.getBuiltinModule("node:crypto").webcrypto;
        const model = await load({{ gpu: create([]) }});
        const {{ y }} = await model.run({{ x: {X["x"].ravel().tolist()} }});
        console.log(JSON.stringify([["y", Array.from(y.data), y.shape, y.dtype]]));
        model.dispose();
        process.exit();""")
    printed = node_js(tmp_path, "main.js", **swiftshader())
    assert_same([arrays(json.loads(printed.splitlines()[-1]))["y"]], run_onnxruntime(dense(), X))


def test_after_bundling_with_vite(site):
    project = site.folder / "project"
    export(project / "out", backends=None)
    (project / "index.html").write_text(
        '<link rel="icon" href="data:,"><script type="module" src="./main.js"></script>'
    )
    (project / "main.js").write_text(f"""
        import {{ load }} from "./out/model.js";
        const x = {X["x"].ravel().tolist()};
        globalThis.results = Promise.all(["webgpu", "webgl"].flatMap((backend) => [
            load({{ backend }}).then((model) => model.run({{ x }})),
            load({{ backend, worker: true }}).then((model) => model.run({{ x }})),
            new Promise((accept) => {{
                const own = new Worker(new URL("./own.js", import.meta.url), {{ type: "module" }});
                own.onmessage = own.onerror = ({{ data }}) => accept(data);
                own.postMessage({{ backend, x }});
            }}),
        ]).map(async (running) => {{
            const {{ y }} = await running;
            return [["y", Array.from(y.data), y.shape, y.dtype]];
        }}));""")
    (project / "own.js").write_text("""
        import { load } from "./out/model.js";
        onmessage = async ({ data: { backend, x } }) => postMessage(await (await load({ backend })).run({ x }));""")
    node_js(project, PACKAGES / "vite/bin/vite.js", "build", "--base=./")
    shutil.rmtree(project / "out")
    for plain in site.visit("project/dist/", lambda page: page.evaluate("globalThis.results")):
        assert_same([arrays(plain)["y"]], run_onnxruntime(dense(), X))


@pytest.mark.slow
def test_the_declarations_know_the_names_and_shapes(tmp_path):
    name = 'y"*/\u2028'
    model = build([node("ArgMax", "x", [name], axis=1)], {"x": (np.float32, ["*/n", 8])}, [name])
    export(tmp_path, model)
    (tmp_path / "use.ts").write_text(f"""
        import {{ load }} from "./model.js";
        const model = await load({{ worker: true, onProgress: ({{ fraction }}) => fraction.toFixed() }});
        const x = {{ data: new Float32Array(8), shape: [1, 8] }};
        const result: {{ data: Int32Array; shape: [number, 1] }} = (await model.run({{ x }}))[{json.dumps(name)}];
        (await model.run({{ x: document.createElement("video") }}, {{ keep: true }}))[{json.dumps(name)}].release();
        const drawn = (await model.run({{ x }}, {{ draw: {{ {json.dumps(name)}: true }} }}))[{json.dumps(name)}];
        drawn.image.close();
        // @ts-expect-error
        drawn.data;
        // @ts-expect-error
        model.run({{ x }}, {{ draw: {{ other: document.createElement("canvas") }} }});
        // @ts-expect-error
        model.run({{ other: x }});
        // @ts-expect-error
        (await model.run({{ x }})).other;""")
    options = ["--strict", "--noEmit", "--target", "es2022", "--module", "preserve", "--typeRoots", "none"]
    assert node_js(tmp_path, PACKAGES / "typescript/bin/tsc", *options, "use.ts") == ""
    (tmp_path / "own.ts").write_text(f"""
        import {{ load }} from "./model.js";
        const model = await load(), kept = await model.run({{ x: [1] }}, {{ keep: [{json.dumps(name)}] }});
        const buffer: GPUBuffer = kept[{json.dumps(name)}].data, device: GPUDevice = model.device;
        await (await load({{ device }})).run({{ x: {{ data: buffer }} }});
        // @ts-expect-error
        model.device.other;""")
    own = PACKAGES / "@webgpu/types/dist/index.d.ts"
    assert node_js(tmp_path, PACKAGES / "typescript/bin/tsc", *options, "--skipLibCheck", own, "own.ts") == ""
