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
}

_HEADER = "// anygpu's runtime, MIT licence.\n"

# Members that are shortened too. No browser interface, plan, profile or public object may have one of these names.
_INTERNAL = (
    "accept|adapter|advance|allocate|allocateWeights|area|borrow|bottom|box|bufferFeed|checked|checkedValue|collect|"
    "commands|compile|compileStep|compiling|conversion|convert|enqueue|execute|executed|executor|expects|extent|feeds|fetchOthers|finished|first|"
    "fitted|free|giveBack|group|isCompiled|isFallback|kept|keptOutputs|left|longestSide|marks|needsCopy|observed|"
    "outputPort|own|ownPipeline|pack|plan|problem|program|programs|reader|refusal|reject|renderer|requireAlive|reserve|"
    "results|right|score|send|sizes|snapshot|spare|staging|start|step|target|texels|timeGroups|timer|top|until|use|used|"
    "waits|watch|write|writeWeights"
)


def bundled(entry: str) -> str:
    settings = {"bundle": True, "minify": True, "format": "esm", "target": "es2022"}
    options = f"{{ ...{json.dumps(settings)}, entryPoints: [process.argv[1]], mangleProps: /^({_INTERNAL})$/ }}"
    command = ["node", "--eval", f"require('esbuild').buildSync({options})", f"../js/{entry}"]
    built = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, encoding="utf-8", check=True)
    # Minifying drops comments, but these tell users' bundlers to leave the import to the browser.
    code = built.stdout.strip().replace("import(", "import(/* @vite-ignore */ /* webpackIgnore: true */ ")
    # model.js has a header of its own.
    return f"{code}\n" if entry == "main.js" else f"{_HEADER}{code}\n"


if __name__ == "__main__":
    for path, entry_point in BUNDLES.items():
        path.write_text(bundled(entry_point), encoding="utf-8", newline="\n")
