"""The scalar table and the function library in GLSL ES 3.00, translated from their WGSL."""

import functools
import re
from importlib import resources

from anygpu.codegen import library
from anygpu.codegen.webgl import translation
from anygpu.codegen.wgsl.printer import type_of
from anygpu.graph.dtypes import Kind
from anygpu.graph.expr import SCALARS, scalar

# Nothing sets the uniform, so it is zero.
PRELUDE = """precision highp float;
precision highp int;
#define f32 float
#define i32 int
#define u32 uint
#define vec2u uvec2
uniform uint opaque_zero;
"""


@functools.cache
def template(op: str, kind: Kind) -> str:
    """A row of the scalar table, in which `{0}`, `{1}` stand for names, literals or parenthesised expressions."""
    source = SCALARS[op].template(kind)
    assert source is not None, f"{op} has no form for {kind}"
    arguments = {f"{{{place}}}": translation.TYPES[type_of(kind)] for place in range(3)}
    if op == "where":
        arguments["{0}"] = "bool"
    return translation.expression(source.replace("{kind}", kind), _results(), arguments)


@functools.cache
def conversion(source: Kind, kind: Kind) -> str:
    """The template of a "convert" expression."""
    if source == "f32" and kind in ("i32", "u32"):
        return f"truncate_{kind}({{0}})"
    arguments = {"{0}": translation.TYPES[type_of(source)]}
    return translation.expression(scalar.conversion(source, kind), _results(), arguments)


def needed_by(text: str) -> list[str]:
    """The definitions of the functions that a text calls, each after those that it calls in turn."""
    found: dict[str, None] = {}

    def visit(code: str, caller: str | None) -> None:
        for name in dict.fromkeys(re.findall(r"\b(\w+)\(", code)):
            if name != caller and name not in found and (name in _by_hand() or name in _results()):
                visit(_definition(name), name)
                found[name] = None

    visit(text, None)
    return list(map(_definition, found))


@functools.cache
def _definition(name: str) -> str:
    return _by_hand().get(name) or translation.function(library.functions()[name], _results())


@functools.cache
def _results() -> dict[str, str]:
    # A fragment shader has no status buffer to report to.
    return translation.signatures("\n".join(text for text in library.functions().values() if "status[" not in text))


@functools.cache
def _by_hand() -> dict[str, str]:
    text = resources.files(__package__).joinpath("library.glsl").read_text(encoding="utf-8")
    overloads: dict[str, list[str]] = {}
    for match in re.finditer(r"^\w+ (\w+)\(.*?^}", text, re.MULTILINE | re.DOTALL):
        overloads.setdefault(match[1], []).append(match[0])
    return {name: "\n".join(definitions) for name, definitions in overloads.items()}
