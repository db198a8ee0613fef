"""Makes the checkout's virtual environments. It uses only the standard library, as nothing else is installed yet."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
# For tests/long. It takes several gigabytes, most of them PyTorch's.
LONG_VENV = ROOT / ".venv-long"
OLDEST_PYTHON = (3, 11)


def programs(venv: Path) -> Path:
    return venv / ("Scripts" if os.name == "nt" else "bin")


def python(venv: Path) -> Path:
    return programs(venv) / ("python.exe" if os.name == "nt" else "python")


PYTHON = python(VENV)


def announce(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def install(purpose: str, *pip_arguments: str, venv: Path = VENV) -> None:
    """Run `pip install` in a virtual environment, unless the same was done since the requirements last changed."""
    _create(venv)
    files = ["pyproject.toml", "requirements-dev.txt", *(name for name in pip_arguments if name.endswith(".txt"))]
    requirements = [(ROOT / name).read_bytes() for name in dict.fromkeys(files)]
    digest = hashlib.sha256(repr((ROOT, pip_arguments, requirements)).encode()).hexdigest()
    stamp = venv / f"installed-for-{purpose.replace(' ', '-')}"
    if stamp.exists() and stamp.read_text(encoding="ascii") == digest:
        return
    announce(f"Installing the packages for the {purpose} into {venv}")
    pip = [str(python(venv)), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *pip_arguments]
    if subprocess.call(pip, cwd=ROOT):
        sys.exit("pip could not install the packages. Its reason is above.")
    stamp.write_text(digest, encoding="ascii")


def _has_pip(venv: Path) -> bool:
    try:
        return subprocess.run([str(python(venv)), "-c", "import pip"], capture_output=True).returncode == 0
    except OSError:
        return False


def _create(venv: Path) -> None:
    if sys.version_info < OLDEST_PYTHON:
        wanted = ".".join(map(str, OLDEST_PYTHON))
        sys.exit(f"anygpu needs Python {wanted} or newer, but {sys.executable} is {sys.version.split()[0]}.")
    if _has_pip(venv):
        return
    announce(f"Making a virtual environment in {venv}")
    for stamp in venv.glob("installed-for-*"):
        stamp.unlink()
    if subprocess.call([sys.executable, "-m", "venv", str(venv)]) or not _has_pip(venv):
        sys.exit(
            f"Could not make a virtual environment. Delete {venv} and try again. "
            "On Debian and Ubuntu, first run: sudo apt-get install python3-venv"
        )
