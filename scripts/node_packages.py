"""Installs tests/package.json: TensorFlow.js, which the tests compare with, and the linters for JavaScript."""

import shutil
import subprocess

from environment import ROOT, announce

_TESTS = ROOT / "tests"
LINTERS = (
    ["node", "tests/node_modules/eslint/bin/eslint.js", "--config", "tests/eslint.config.mjs", "."],
    ["node", "tests/node_modules/typescript/bin/tsc", "--project", "tests"],
)


def ensure() -> None:
    """Without the packages the checks still start, and those that need them fail."""
    wanted = (_TESTS / "package.json").read_bytes()
    stamp = _TESTS / "node_modules" / ".installed-for-checks"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    npm = shutil.which("npm")
    if npm is None:
        announce("The checks need Node 18 or newer, and npm. Install them, and put them on PATH.")
        return
    announce(f"Installing the JavaScript tools and references into {stamp.parent}")
    # A lock file would record the address of whichever mirror was in use.
    if subprocess.call([npm, "install", "--no-package-lock", "--no-audit", "--no-fund"], cwd=_TESTS):
        announce("npm could not install the packages, so some checks will fail. Its reason is above.")
    else:
        stamp.write_bytes(wanted)
