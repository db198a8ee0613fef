"""Takes most of the time out of importing wgpu's backend and opening a device, which would go on parsing C.

wgpu-py has cffi parse its header in every process. `parsed_header` holds the result, in the form that cffi offers for
this. Where that cannot serve, there remain about forty types that wgpu-py names in strings, for each of which cffi
would first parse a declaration of every one of the header's hundreds, which takes 20 ms.
"""

import copy
import hashlib
import importlib
import re
from typing import Any

import cffi


def fingerprint(header: str) -> str:
    return hashlib.sha256(header.encode()).hexdigest()


def import_backend() -> None:
    plain = cffi.FFI.cdef

    def cdef(ffi: Any, source: str, *arguments: Any, **options: Any) -> None:
        if not _adopt_tables(ffi, source):
            plain(ffi, source, *arguments, **options)

    cffi.FFI.cdef = cdef
    try:
        backend = importlib.import_module("wgpu.backends.wgpu_native._ffi")
    finally:
        cffi.FFI.cdef = plain
    # For another header, or a program that imported wgpu earlier.
    _narrow_lookups(backend.ffi)


def _adopt_tables(ffi: Any, header: str) -> bool:
    """Make `ffi` answer from the tables, if they were made from this header."""
    from anygpu.runtime import parsed_header

    if fingerprint(header) != parsed_header.FINGERPRINT:
        return False
    tables = parsed_header.ffi
    vars(ffi).update({name: getattr(tables, name) for name in dir(tables) if not name.startswith("_")})
    return True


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
