"""Takes most of the time out of opening a device.

wgpu-py names about forty C types in strings. For each, cffi parses a declaration of every one of the header's
hundreds of types first, which takes 20 ms. It needs only those that the string mentions.
"""

import copy
import re
from typing import Any


def install(ffi: Any) -> None:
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
