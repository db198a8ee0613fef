"""Makes a finished shader serve several runs at once, one for each z of its grid."""

import re
from collections.abc import Collection

_BINDING = re.compile(r"@binding\((\d+)\) var<storage, \w+> (\w+):")
_MAIN = re.compile(r"^fn main\(.*\{$", re.MULTILINE)


def layered(shader: str, layers: int, shared: Collection[int]) -> str:
    """Each buffer is cut into equal parts, one a run, but for the `shared` bindings. No index leaves its part."""
    header, _, code = shader.partition("\n\n")
    names = [name for number, name in _BINDING.findall(code) if int(number) not in shared]
    functions = [
        f"fn in_{name}(index: u32) -> u32 {{\n    let size = arrayLength(&{name}) / {layers}u;\n"
        "    return run_layer * size + min(index, size - 1u);\n}"
        for name in names
    ]
    code = _MAIN.sub(r"\g<0>\n    run_layer = group_id.z;", _redirected(code, names))
    return "\n\n".join([header, code.rstrip(), "var<private> run_layer: u32;", *functions]) + "\n"


def _redirected(code: str, names: Collection[str]) -> str:
    closings: list[str] = []

    def bracket(match: re.Match[str]) -> str:
        if match[0] == "]":
            return closings.pop()
        closings.append("))]" if match[1] in names else "]")
        return f"{match[0]}in_{match[1]}(u32(" if match[1] in names else match[0]

    return re.sub(r"(\b\w+)?\[|]", bracket, code)
