"""Takes half the time out of importing wgpu's backend and opening a device, most of which goes on parsing C.

A quarter of the header declares pointer types that nothing uses. And wgpu-py names about forty types in strings, for
each of which cffi would first parse a declaration of every one of the header's hundreds, which takes 20 ms.
"""

import copy
import importlib
import re
from typing import Any

import cffi

_FUNCTION_POINTER = re.compile(r"^typedef [^;{]*\(\*WGPUProc\w+\)[^;]*;", re.MULTILINE)


def import_backend() -> None:
    plain = cffi.FFI.cdef

    def cdef(ffi: Any, source: str, *arguments: Any, **options: Any) -> None:
        if "WGPUProc" in source:
            source = _FUNCTION_POINTER.sub("", source)
            _narrow_lookups(ffi)
        plain(ffi, source, *arguments, **options)

    cffi.FFI.cdef = cdef
    try:
        backend = importlib.import_module("wgpu.backends.wgpu_native._ffi")
    finally:
        cffi.FFI.cdef = plain
    # The program may have imported it earlier.
    _narrow_lookups(backend.ffi)


def _narrow_lookups(ffi: Any) -> None:
    """With a cffi whose insides differ, this does nothing."""
    parser: Any = getattr(ffi, "_parser", None)
    if not (hasattr(parser, "_parse") and hasattr(parser, "_declarations")):
        return

    def parse(source: str) -> Any:
        keys = {f"typedef {word}" for word in re.findall(r"\w+", source)}
        narrow = copy.copy(parser)
        narrow._declarations = {key: parser._declarations[key] for key in keys if key in parser._declarations}
        return type(parser)._parse(narrow, source)

    parser._parse = parse
