"""Have cffi parse wgpu's C header into src/anygpu/runtime/parsed_header.py. Run it when wgpu's release changes."""

import io
from importlib.metadata import distribution, version
from pathlib import Path

import cffi

from anygpu.runtime.quick_import import fingerprint

_TARGET = Path(__file__).resolve().parent.parent / "src/anygpu/runtime/parsed_header.py"


def header() -> str:
    return Path(str(distribution("wgpu").locate_file("wgpu/resources/combined_header.h"))).read_text(encoding="utf-8")


def module_text() -> str:
    ffi, tables = cffi.FFI(), io.StringIO()
    ffi.cdef(header())
    ffi.set_source("wgpu", None)
    ffi.emit_python_code(tables)
    return (
        f'"""The C interface of wgpu {version("wgpu")}, parsed by scripts/build_header.py."""\n\n'
        "# ruff: noqa\n# mypy: ignore-errors\n# fmt: off\n"
        f'FINGERPRINT = "{fingerprint(header())}"\n{tables.getvalue()}'
    )


if __name__ == "__main__":
    _TARGET.write_text(module_text(), encoding="utf-8", newline="\n")
