"""Runs exports under Node, where Dawn has lavapipe's half precision and matrix units, which Chromium's driver lacks."""

import json
import subprocess

from folders import TESTS

_SCRIPT = """import {{ create, globals }} from {dawn};
import {{ createRequire }} from "node:module";
// Debian 12 has Node 18, which lacks these two.
process.getBuiltinModule ??= createRequire(import.meta.url);
globalThis.crypto ??= process.getBuiltinModule("node:crypto").webcrypto;
Object.assign(globalThis, globals);
const gpu = create(["enable-dawn-features=allow_unsafe_apis,use_vulkan_memory_model"]), given = {given};
const load = async (options, name = ".") => (await import(`./${{name}}/model.js`)).load({{ gpu, ...options }});
const plain = (outputs) =>
    Object.entries(outputs).map(([key, x]) => [key, Array.from(x.data, Number), x.shape, x.dtype]);
const failure = (promise) => promise.then(() => "no failure", (error) => `${{error.name}}: ${{error.message}}`);
const result = JSON.stringify(await (async () => {{ {body} }})());
process.stdout.write(`\\n${{result}}`, () => process.exit());"""


def evaluate(folder, body, given=None):
    """`body` sees what it would in `web_pages`."""
    dawn = json.dumps((TESTS / "node_modules/webgpu/index.js").as_uri())
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "main.js").write_text(_SCRIPT.format(dawn=dawn, given=json.dumps(given), body=body))
    done = subprocess.run(["node", "main.js"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.rpartition("\n")[2])
