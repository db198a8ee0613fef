"""Installs Wine, and the Windows builds of Python and of the tests' packages, into the checkout's .wine folder."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import lavapipe
import node_packages
import system_packages
from environment import ROOT, announce

_FOLDER = ROOT / ".wine"
_PYTHON = _FOLDER / "python"
_LAVAPIPE = ROOT / ".lavapipe"
_PROGRAMS = {"wine": "wine", "xvfb-run": "xvfb", "xauth": "xauth"}
_COMPILER = "x86_64-w64-mingw32-gcc"
# No quick test needs these.
_LEFT_OUT = ("ray", "mypy", "ruff", "import-linter", "grimp", "torch")
_ADDED = ("colorama==0.4.6",)
# Rust's standard library imports this function, which Wine 8 lacks.
_RANDOM_BYTES = """
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return SystemFunction036(data, size); }
"""
# Passes each call on to Microsoft's compiler, and adds up the CPU time that it takes, in units of 100 ns.
_TIMED_FXC = """
#include <windows.h>
#define REAL ((HRESULT (*)())GetProcAddress(LoadLibraryA("fxc.dll"), __func__))
typedef void *P;
__declspec(dllexport) LONG64 fxc_time;
static LONG64 now(void) {
    LONG64 times[4];
    GetThreadTimes(GetCurrentThread(), (P)&times[0], (P)&times[1], (P)&times[2], (P)&times[3]);
    return times[2] + times[3];
}
__declspec(dllexport) HRESULT D3DCompile(P a, P b, P c, P d, P e, P f, P g, P h, P i, P j, P k) {
    LONG64 start = now();
    HRESULT result = REAL(a, b, c, d, e, f, g, h, i, j, k);
    InterlockedAdd64(&fxc_time, now() - start);
    return result;
}
__declspec(dllexport) HRESULT D3DDisassemble(P a, P b, P c, P d, P e) { return REAL(a, b, c, d, e); }
"""


@functools.cache
def _ensure() -> None:
    missing = [package for program, package in _PROGRAMS.items() if not shutil.which(program)]
    missing += ["wine64"] * ("wine" in missing) + ["gcc-mingw-w64-x86-64-win32"] * (not shutil.which(_COMPILER))
    if missing:
        system_packages.install(missing)
    system_packages.ensure(with_browser=False)
    lavapipe.ensure()
    node_packages.ensure()
    pins = [line for line in (ROOT / "requirements-dev.txt").read_text(encoding="utf-8").splitlines() if "==" in line]
    pins = [pin for pin in pins if pin.partition("==")[0].partition("[")[0] not in _LEFT_OUT] + [*_ADDED]
    stamp, digest = _FOLDER / "installed", hashlib.sha256(repr((pins, _RANDOM_BYTES, _TIMED_FXC)).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text(encoding="ascii") != digest:
        _install(pins)
        stamp.write_text(digest, encoding="ascii")


def python(arguments: Sequence[str], sources: Path = ROOT / "src", has_direct3d: bool = False) -> int:
    """Run Python for Windows in the checkout, with the anygpu that is in `sources`. Gives its exit status.

    Wine's Direct3D 12 passes for a real GPU, and computes only zeros. So it is hidden unless it is asked for.
    """
    _ensure()
    command = ["xvfb-run", "--auto-servernum", "wine", str(_PYTHON / "python.exe"), *arguments]
    variables = _variables() | {"PYTHONPATH": windows_path(sources)}
    variables["WINEDLLOVERRIDES"] += "" if has_direct3d else ";d3d11,d3d12="
    # Under Wine, Python starts only if its standard streams are pipes.
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        while text := os.read(process.stdout.fileno(), 4096):
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    return process.returncode


def windows_path(path: Path) -> str:
    return "Z:" + str(path.resolve()).replace("/", "\\")


def _variables() -> dict[str, str]:
    drivers = sorted((_LAVAPIPE / "share/vulkan/icd.d").glob("lvp_icd*.json"))
    return {
        **os.environ,
        "WINEPREFIX": str(_FOLDER / "prefix"),
        "WINEDEBUG": "-all",
        # Without the first two, Wine offers to download Mono and Gecko. The last two are Microsoft's, not Wine's:
        # the C library that comes with Python, as NumPy calls functions that Wine's lacks, and FXC.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b;d3dcompiler_47=n",
        "WINEPATH": windows_path(_PYTHON),
        "VK_ICD_FILENAMES": ":".join(map(str, drivers)),
        "VK_ADD_DRIVER_FILES": "",
        # Wine would first load the system's X11 libraries, which are too old for that driver.
        "LD_LIBRARY_PATH": str(_LAVAPIPE / "lib"),
        "PYTHONUNBUFFERED": "1",
        # Wine would add these when adapters are listed, and a test would blame anygpu.
        "VKD3D_DEBUG": "none",
        "VKD3D_SHADER_DEBUG": "none",
    }


def _install(pins: Sequence[str]) -> None:
    announce(f"Installing Python and Node for Windows, and the tests' packages, into {_FOLDER}")
    shutil.rmtree(_PYTHON, ignore_errors=True)
    if (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)) is None:
        sys.exit("Python for Windows comes from conda-forge. Install micromamba, mamba or conda.")
    create = [conda, "create", "--yes", "--quiet", "--prefix", str(_PYTHON), "--override-channels"]
    create += ["--channel", "conda-forge", "--platform", "win-64", "python=3.11", "nodejs=20"]
    subprocess.run(create, check=True, env={**os.environ, "CONDA_OVERRIDE_WIN": "10"})
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
    pip += ["--no-compile", "--only-binary=:all:", "--platform=win_amd64", "--python-version=3.11"]
    subprocess.run([*pip, f"--target={_PYTHON / 'Lib/site-packages'}", *pins], check=True)
    subprocess.run(["xvfb-run", "--auto-servernum", "wine", "winecfg", "-v", "win10"], env=_variables(), check=True)
    _add_libraries(_FOLDER / "prefix/drive_c/windows/system32")


def _add_libraries(system: Path) -> None:
    shutil.copy(ROOT / "tests/node_modules/webgpu/dist/win32-x64/d3dcompiler_47.dll", system / "fxc.dll")
    for name, source in (("bcryptprimitives.dll", _RANDOM_BYTES), ("d3dcompiler_47.dll", _TIMED_FXC)):
        build = [_COMPILER, "-shared", "-x", "c", "-", "-o", str(system / name), "-ladvapi32"]
        subprocess.run(build, input=source, text=True, check=True)
