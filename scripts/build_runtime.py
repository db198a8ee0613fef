"""Bundle and minify src/anygpu/web/runtime into the files that exports copy, so that exporting needs no Node."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_WEB = ROOT / "src/anygpu/web"
# Each bundle's entry point. A backend's imports nothing, so that users' bundlers can copy it as a plain file.
BUNDLES = {
    _WEB / "runtime.min.js": "main.js",
    _WEB / "runtime-webgpu.min.js": "webgpu/backend.js",
    _WEB / "runtime-webgl.min.js": "webgl/backend.js",
}

_HEADER = "// anygpu's runtime, MIT licence. Built from src/anygpu/web/runtime by scripts/build_runtime.py.\n"


def bundled(entry: str) -> str:
    options = "{ entryPoints: [process.argv[1]], bundle: true, minify: true, format: 'esm', target: 'es2022' }"
    command = ["node", "--eval", f"require('esbuild').buildSync({options})", f"../src/anygpu/web/runtime/{entry}"]
    built = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, encoding="utf-8", check=True)
    # Minifying drops comments, but these tell users' bundlers to leave the import to the browser.
    code = built.stdout.strip().replace("import(", "import(/* @vite-ignore */ /* webpackIgnore: true */ ")
    return f"{_HEADER}{code}\n"


if __name__ == "__main__":
    for path, entry_point in BUNDLES.items():
        path.write_text(bundled(entry_point), encoding="utf-8", newline="\n")
