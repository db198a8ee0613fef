"""Picks from the .wgsl files beside it the functions that a shader calls."""

import functools
import re
from importlib import resources

_FILES = ("library.wgsl", "formats.wgsl", "bytes.wgsl", "longs.wgsl", "doubles.wgsl", "double_functions.wgsl")


@functools.cache
def functions() -> dict[str, str]:
    folder = resources.files(__package__)
    text = "".join(folder.joinpath(name).read_text(encoding="utf-8") for name in _FILES)
    return {match[1]: match[0] for match in re.finditer(r"^fn (\w+)\(.*?^}", text, re.MULTILINE | re.DOTALL)}


def needed_by(code: str) -> list[str]:
    known = functions()
    found: set[str] = set()
    pending = [code]
    while pending:
        text = pending.pop()
        called = (known.keys() & re.findall(r"\w+(?=\()", text)) - found
        found |= called
        pending += [known[name] for name in called]
    return [text for name, text in known.items() if name in found]
