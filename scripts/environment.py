"""Makes the checkout's .venv. It uses only the standard library, because nothing else is installed yet."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
OLDEST_PYTHON = (3, 11)


def announce(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def install(purpose: str, *pip_arguments: str) -> None:
    """Run `pip install` in .venv, unless the same was done since the requirements last changed."""
    _create()
    requirements = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "requirements-dev.txt")]
    digest = hashlib.sha256(repr((ROOT, pip_arguments, requirements)).encode()).hexdigest()
    stamp = VENV / f"installed-for-{purpose}"
    if stamp.exists() and stamp.read_text(encoding="ascii") == digest:
        return
    announce(f"Installing anygpu and the packages for the {purpose} into {VENV}")
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *pip_arguments]
    if subprocess.call(pip, cwd=ROOT):
        sys.exit("pip could not install the packages. Its reason is above.")
    stamp.write_text(digest, encoding="ascii")


def _has_pip() -> bool:
    try:
        return subprocess.run([str(PYTHON), "-c", "import pip"], capture_output=True).returncode == 0
    except OSError:
        return False


def _create() -> None:
    if sys.version_info < OLDEST_PYTHON:
        wanted = ".".join(map(str, OLDEST_PYTHON))
        sys.exit(f"anygpu needs Python {wanted} or newer, but {sys.executable} is {sys.version.split()[0]}.")
    if _has_pip():
        return
    announce(f"Making a virtual environment in {VENV}")
    for stamp in VENV.glob("installed-for-*"):
        stamp.unlink()
    if subprocess.call([sys.executable, "-m", "venv", str(VENV)]) or not _has_pip():
        sys.exit(
            f"Could not make a virtual environment. Delete {VENV} and try again. "
            "On Debian and Ubuntu, first run: sudo apt-get install python3-venv"
        )
