"""The tables that stand in for wgpu's C header say what the header says."""

import contextlib
import re
import subprocess
import sys

import cffi
import pytest
from wgpu.backends.wgpu_native import lib_path

from anygpu.runtime import parsed_header, quick_import
from scripts import build_header


@pytest.fixture(scope="module")
def parsed():
    ffi = cffi.FFI()
    ffi.cdef(build_header.header())
    return ffi


def test_the_tables_are_of_the_installed_header():
    assert quick_import.fingerprint(build_header.header()) == parsed_header.FINGERPRINT, "run scripts/build_header.py"


def layout(ffi, name):
    kind = ffi.typeof(name)
    if kind.kind != "struct":
        return kind.kind, ffi.sizeof(kind)
    return ffi.sizeof(kind), [(field, at.offset, ffi.sizeof(at.type)) for field, at in kind.fields]


def test_every_type_has_the_same_layout(parsed):
    names = parsed.list_types()[0]
    assert len(names) > 300
    assert [layout(parsed_header.ffi, name) for name in names] == [layout(parsed, name) for name in names]


def signature(ffi, function):
    """The tables call a type by its tag, and the parser by its typedef."""
    return re.sub(r"\b(struct|enum) ", "", ffi.typeof(function).cname)


def test_every_constant_and_function_is_the_same(parsed):
    def members(ffi):
        library, found = ffi.dlopen(lib_path), {}
        for name in dir(library):
            # cffi gives no value to a constant that the header writes as an expression.
            with contextlib.suppress(parsed_header.ffi.error, NotImplementedError):
                found[name] = getattr(library, name)
        assert len(found) > 800
        return {name: x if isinstance(x, int) else signature(ffi, x) for name, x in found.items()}

    assert members(parsed_header.ffi) == members(parsed)


@pytest.mark.parametrize(
    ("before", "is_parsed"),
    [
        ("", False),
        ("from anygpu.runtime import parsed_header; parsed_header.FINGERPRINT = 'of another header'", True),
        ("import wgpu.backends.wgpu_native", True),
    ],
    ids=["tables", "another header", "imported earlier"],
)
def test_a_kernel_runs_however_wgpu_got_its_types(before, is_parsed):
    program = f"""{before}
import anygpu
print((anygpu.tensor([1.0, 2.0], device="webgpu") * 3).numpy().tolist())
from wgpu.backends.wgpu_native import ffi
print("typedef WGPUDevice" in ffi._parser._declarations)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["[3.0, 6.0]", str(is_parsed)], done.stderr
