"""Bundle and minify src/anygpu/web/runtime into the file that exports copy, so that exporting needs no Node."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "src/anygpu/web/runtime.min.js"

_HEADER = "// anygpu's runtime, MIT licence. Built from src/anygpu/web/runtime by scripts/build_runtime.py.\n"


def bundled() -> str:
    options = "{ entryPoints: [process.argv[1]], bundle: true, minify: true, format: 'esm', target: 'es2022' }"
    command = ["node", "--eval", f"require('esbuild').buildSync({options})", "../src/anygpu/web/runtime/main.js"]
    built = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, encoding="utf-8", check=True)
    return _HEADER + built.stdout.strip() + "\n"


if __name__ == "__main__":
    BUNDLE.write_text(bundled(), encoding="utf-8", newline="\n")
