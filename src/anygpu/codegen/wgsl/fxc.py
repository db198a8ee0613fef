"""Rewrites a shader for FXC, the compiler of Direct3D, without changing what it computes.

FXC takes five times as long over an array of arrays in workgroup memory, so those get one axis. It also walks through
every trip of a loop whose length it knows, so lengths are hidden. Other compilers make good use of both.
"""

import math
import re

_DECLARATION = re.compile(r"var<workgroup> (\w+): (?:array<){2,}(\w+(?:<\w+>)?)((?:, \d+>)+);")
_BRACKET = re.compile(r"[\[\]]")
_LOOP_TEST = re.compile(r"(for \(var (\w+) = [^;]+; \2 < )([^;&|]+);")


def for_fxc(code: str) -> str:
    head, main, body = _flattened(code).rpartition("fn main(")
    if "group_id: vec3u" in body:
        # This is zero, as no grid is so deep, but FXC cannot tell that there is even one trip. It is the same for the
        # whole workgroup, so the loop may still hold a barrier.
        body = _LOOP_TEST.sub(r"\1\3 - i32((group_id.z >> 8u) << 23u);", body)
    return head + main + body


def _flattened(code: str) -> str:
    """Every use of such an array must give all its indices."""
    shapes: dict[str, list[int]] = {}

    def declared(match: re.Match[str]) -> str:
        shape = shapes[match[1]] = [int(size) for size in re.findall(r"\d+", match[3])][::-1]
        return f"var<workgroup> {match[1]}: array<{match[2]}, {math.prod(shape)}>;"

    code = _DECLARATION.sub(declared, code)
    for name, shape in shapes.items():
        code = _with_one_index(code, name, shape)
    return code


def _with_one_index(code: str, name: str, shape: list[int]) -> str:
    use, parts, end = re.compile(rf"(?<![\w.]){name}(?=\[)"), [], 0
    while found := use.search(code, end):
        parts.append(code[end : found.end()])
        terms, end = [], found.end()
        for axis in range(len(shape)):
            start, end = end, _after_brackets(code, end)
            index = _with_one_index(code[start + 1 : end - 1], name, shape)
            terms.append(f"{math.prod(shape[axis + 1 :])} * i32({index})")
        parts.append(f"[{' + '.join(terms)}]")
    return "".join([*parts, code[end:]])


def _after_brackets(code: str, start: int) -> int:
    assert code[start] == "[", "an array in workgroup memory is used with all its indices"
    depth = 0
    for bracket in _BRACKET.finditer(code, start):
        if not (depth := depth + (1 if bracket[0] == "[" else -1)):
            return bracket.end()
    raise AssertionError("a bracket is not closed")
