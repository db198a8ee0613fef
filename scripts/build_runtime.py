"""Bundle and minify js/ into the files that exports copy, so that exporting needs no Node."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_ASSETS = ROOT / "src/anygpu/export/assets"
# Each bundle's entry point. A backend's imports nothing, so that users' bundlers can copy it as a plain file.
BUNDLES = {
    _ASSETS / "model.min.js": "main.js",
    _ASSETS / "runtime-webgpu.min.js": "webgpu/backend.js",
    _ASSETS / "runtime-webgl.min.js": "webgl/backend.js",
    _ASSETS / "profiler.min.js": "profile.js",
    _ASSETS / "runtime-decoder.min.js": "decoding/backend.js",
    _ASSETS / "runtime-text.min.js": "text/main.js",
}
_LIBRARIES = ("@huggingface/tokenizers", "@huggingface/jinja")
LICENCES = _ASSETS / "runtime-text.LICENSE.txt"

_RENAMING = {"module": True, "compress": {"passes": 2, "hoist_funs": True}, "format": {"ascii_only": True}}

# model.js has a header of its own.
_HEADERS = {"main.js": "", "text/main.js": f"// With {' and '.join(_LIBRARIES)}. See {LICENCES.name}.\n"}
_HEADER = "// anygpu's runtime, MIT licence.\n"

# Members that are shortened too. No browser interface, plan, profile or public object may have one of these names.
# Nor may anything that passes between bundles: the worker's link, a kept texture, text, and what is profiled.
_INTERNAL = (
    "accept|advance|allocate|allocateWeights|area|arrived|borrow|bottom|box|budget|bufferFeed|changing|checkedValue|"
    "commands|compile|compileStep|compiling|conversion|convert|download|drawn|ending|enqueue|execute|executors|expects|"
    "extent|fetchPlans|finished|first|fitted|flatCopy|free|giveBack|group|held|hurried|isAwaited|isCompiled|isFinal|"
    "isOpen|isQueued|isShader|kept|latest|left|listing|longestBinding|longestSide|needsCopy|observed|outputPort|own|"
    "ownPipeline|pack|paint|plain|poll|poller|problem|program|programs|prune|reader|readsNothing|reclaim|refusal|"
    "rehearsing|reject|renderer|renew|replay|requireAlive|reseed|reserve|results|right|rounds|saved|score|sizeOf|sizes|"
    "snapshot|spare|spent|stage|staging|start|supports|target|texels|top|until|use|used|waits|watch|widening|write|"
    "writeWeights"
)


def bundled(entry: str) -> str:
    settings = {"bundle": True, "minify": True, "format": "esm", "target": "es2022", "nodePaths": ["node_modules"]}
    # Hugging Face's libraries have members of those names.
    shortened = "undefined" if entry in ("text/main.js", "profile.js") else f"/^({_INTERNAL})$/"
    options = f"{{ ...{json.dumps(settings)}, entryPoints: [process.argv[1]], mangleProps: {shortened} }}"
    bundle = f"require('esbuild').buildSync({{ ...{options}, write: false }}).outputFiles[0].text"
    # Terser's names repeat more, and it finds more to drop. That makes the gzipped file 4% smaller.
    renamed = f"require('terser').minify_sync({bundle}, {json.dumps(_RENAMING)}).code"
    command = ["node", "--print", renamed, f"../js/{entry}"]
    built = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, encoding="utf-8", check=True)
    # Minifying drops comments, but these tell users' bundlers to leave the import to the browser.
    code = built.stdout.strip().replace("import(", "import(/* @vite-ignore */ /* webpackIgnore: true */ ")
    return f"{_HEADERS.get(entry, _HEADER)}{code}\n"


def licences() -> str:
    texts = {name: (ROOT / "tests/node_modules" / name / "LICENSE").read_text(encoding="utf-8") for name in _LIBRARIES}
    return "\n".join(f"{name}\n\n{text}" for name, text in texts.items())


if __name__ == "__main__":
    for path, entry_point in BUNDLES.items():
        path.write_text(bundled(entry_point), encoding="utf-8", newline="\n")
    LICENCES.write_text(licences(), encoding="utf-8", newline="\n")
