"""Checks the Windows build on Linux, under Wine. What that needs is installed into the checkout's .wine folder.

python scripts/windows.py                     Both of the next two
python scripts/windows.py tests [ARGUMENT...] The quick tests, on Vulkan through lavapipe. Arguments go to pytest
python scripts/windows.py fxc [--every-form]  Compiles each family of kernels with FXC, from Dawn and from wgpu
python scripts/windows.py brief               A part of both that takes about a minute
python scripts/windows.py time MODEL COMMIT   FXC's time for a text model's shaders, against those of another commit
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import wine
from environment import ROOT, announce

_FXC = "tests/helpers/fxc.py"
_LIBRARIES = ("dawn", "wgpu")
_QUICK = ["-m", "not (slow or network or browser)"]
# These files have no quick tests, and import what Windows lacks.
_QUICK += [f"--ignore=tests/{x}.py" for x in ("codegen/test_glsl_scalars", "codegen/test_webgl", "frontends/test_fuzz")]
# The player of WebGL plans needs EGL.
_QUICK += ["-k", "not [gles and not -gles"]
_IN_PARALLEL = ["--numprocesses=2", "--dist=worksteal"]
# What differs most on Windows: the drivers' C interfaces, waits, threads and files.
_BRIEF = ["tests/runtime/test_drivers.py", "tests/runtime/test_systems.py", "tests/frontends/test_external_data.py"]


def tests(arguments: Sequence[str]) -> list[int]:
    announce("Running the quick tests under Wine")
    return [wine.python(["-m", "pytest", "-p", "no:cacheprovider", *_QUICK, *(arguments or _IN_PARALLEL)])]


def fxc(libraries: Sequence[str], *arguments: str) -> list[int]:
    announce("Compiling each family of kernels with FXC")
    return [wine.python([_FXC, "families", library, *arguments], has_direct3d=True) for library in libraries]


def timed(model: str, commit: str) -> list[int]:
    def compiled(library: str, sources: Path) -> int:
        return wine.python([_FXC, "model", library, wine.windows_path(Path(model))], sources, has_direct3d=True)

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        announce(f"Commit {commit}")
        before = compiled("wgpu", Path(folder, "src"))
    announce("This checkout")
    return [before, *(compiled(library, ROOT / "src") for library in _LIBRARIES)]


def main(arguments: Sequence[str]) -> int:
    match arguments:
        case []:
            statuses = tests([]) + fxc(_LIBRARIES)
        case ["tests", *rest]:
            statuses = tests(rest)
        case ["fxc"] | ["fxc", "--every-form"]:
            statuses = fxc(_LIBRARIES, *arguments[1:])
        case ["brief"]:
            statuses = tests(_BRIEF) + fxc(["dawn"])
        case ["time", model, commit]:
            statuses = timed(model, commit)
        case _:
            print(__doc__)
            return 0 if {"-h", "--help"} & set(arguments) else 2
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
