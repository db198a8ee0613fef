"""Bundle and minify src/anygpu/web/runtime into the file that exports copy, so that exporting needs no Node."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "src/anygpu/web/runtime.min.js"

_HEADER = "// anygpu's runtime, MIT licence. Built from src/anygpu/web/runtime by scripts/build_runtime.py.\n"


def bundled() -> str:
    command = ["node", "tests/node_modules/rolldown/bin/cli.mjs", "src/anygpu/web/runtime/main.js", "--minify"]
    built = subprocess.run([*command, "--logLevel=silent"], cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    return _HEADER + built.stdout.strip() + "\n"


if __name__ == "__main__":
    BUNDLE.write_text(bundled(), encoding="utf-8", newline="\n")
