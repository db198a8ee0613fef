"""Prints a fragment shader in GLSL ES 3.00: nested loops that add to some sums, and then the texels that they give.

Each value is defined in the outermost loop that knows it, since some drivers do not move code out of loops.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anygpu.codegen.arguments import Argument
from anygpu.codegen.webgl import library
from anygpu.codegen.webgl.texture import Texture
from anygpu.codegen.webgl.translation import TYPES
from anygpu.codegen.wgsl.builder import Launch
from anygpu.codegen.wgsl.printer import LANES, literal, type_of
from anygpu.graph.dtypes import WIDE_KINDS
from anygpu.graph.expr import Dim, Expr, Int, as_expr, product, same

_BITS = {"f32": "floatBitsToUint({})", "u32": "{}", "i32": "uint({})", "bool": "uint({})"}
# A vector is made by calling its type.
_SPELLINGS = TYPES | {"bitcast<f32>": "intBitsToFloat", "bitcast<i32>": "int"}

# SwiftShader samples much faster than it fetches, and wraps a texel's number into rows exactly. A GPU does neither.
_TEXEL = """\
#ifdef SWIFTSHADER
#define STEP(s) (1.0 / vec2(textureSize(s, 0).x, textureSize(s, 0).x * textureSize(s, 0).y))
#define TEXEL(s, n, layer, step, mask, shift) texture(s, vec3((float(n) + 0.5) * step, layer))
#else
#define STEP(s) vec2(0)
#define TEXEL(s, n, layer, step, mask, shift) texelFetch(s, ivec3(n & mask, n >> shift, layer), 0)
#endif"""
# Up to here, the rounding of float32 stays well below half a texel.
_MOST_SAMPLED = 1 << 20


@dataclass(frozen=True, eq=False)
class Sum:
    """In each turn of the loops, `function` joins every term to `value`. A term is a product of its factors."""

    value: Expr
    start: Expr
    function: str
    terms: Sequence[Sequence[Expr]]


def fragment_shader(
    target: Texture,
    place: Mapping[str, Dim],
    loops: Mapping[str, Dim],
    sums: Sequence[Sum],
    words: Sequence[Expr],
    spared: Expr | None = None,
) -> Launch:
    """`place` names the parts of a texel's number, with their limits. `words` fill the layers' texels in order.

    A texel that is `spared` keeps what it holds.
    """
    loops = {name: limit for name, limit in loops.items() if not same(limit, 1)}
    printer = _Printer(list(loops))
    count, width = product(place.values()), target.layout.width
    rest, parts = "texel", [(name, limit) for name, limit in place.items() if not same(limit, 1)]
    printer.lines[0].append(f"int texel = int(gl_FragCoord.y) * {width} + int(gl_FragCoord.x);")
    # The rest of the last row does no harm, but that of the widest textures would take time.
    if isinstance(count, Int):
        printer.lines[0].append(f"if (texel >= {printer.text(count)}) discard;")
    for name, limit in reversed(parts):
        size = printer.text(as_expr(limit))
        printer.lines[0].append(f"int {name} = {rest}{'' if name == parts[0][0] else f' % {size}'};")
        rest = f"{rest} / {size}"
    if spared is not None:
        printer.lines[0].append(f"if ({printer.text(spared)}) discard;")
    headers = [f"for (int {k} = 0; {k} < {printer.text(as_expr(limit))}; {k}++) {{" for k, limit in loops.items()]

    additions = []
    for total in sums:
        name, kind = printer.text(total.value), total.value.kind
        printer.lines[0].append(f"{type_of(kind)} {name} = {printer.text(total.start)};")
        template, times = (library.template(function, kind) for function in (total.function, "multiply"))
        terms = [functools.reduce(times.format, map(printer.text, factors)) for factors in total.terms]
        for term in [" + ".join(terms)] if total.function == "add" and terms and kind not in WIDE_KINDS else terms:
            additions.append(f"{name} = {template.format(name, f'({term})', kind=kind)};")
    body = [*printer.lines[len(loops)], *additions]
    for header, before in zip(reversed(headers), reversed(printer.lines[: len(loops)])):
        body = [*before, header, *(f"    {line}" for line in body), "}"]

    printer.lines[0] = []
    texts = [_BITS[word.kind].format(printer.text(word)) for word in words]
    outputs = [f"output{i} = uvec4({', '.join(texts[4 * i : 4 * i + 4])});" for i in range(target.layout.layers)]
    main = "\n".join(["void main() {", *(f"    {line}" for line in (*body, *printer.lines[0], *outputs)), "}"])
    declarations = [f"uniform highp usampler2DArray {name};" for name in printer.samplers.values()]
    declarations += [f"uniform int sizes[{len(printer.symbols)}];"] * bool(printer.symbols)
    declarations += [f"layout(location = {i}) out uvec4 output{i};" for i in range(target.layout.layers)]
    declarations += [_TEXEL] * ("TEXEL(" in main)
    code = "\n\n".join([library.PRELUDE.strip(), "\n".join(declarations), *library.needed_by(main), main])
    return Launch(code + "\n", tuple(printer.samplers), (target,), False, tuple(printer.symbols), count)


class _Printer:
    def __init__(self, loops: Sequence[str]) -> None:
        # The definitions outside all loops, and those inside each.
        self.lines: list[list[str]] = [[] for _ in range(len(loops) + 1)]
        self.samplers: dict[Texture, str] = {}
        self.symbols: list[str] = []
        self._loops = {name: depth for depth, name in enumerate(loops, 1)}
        self._depths: dict[Expr, int] = {}
        self._names: dict[Expr, str] = {}
        self._defined: dict[str, str] = {}

    def text(self, expr: Expr) -> str:
        """A name, a literal, or a lane of a name."""
        if expr not in self._names:
            self._names[expr] = self._new(expr)
        return self._names[expr]

    def _depth(self, expr: Expr) -> int:
        if expr not in self._depths:
            own = self._loops.get(expr.payload, 0) if expr.op == "variable" else 0
            self._depths[expr] = max(own, *map(self._depth, expr.args), 0)
        return self._depths[expr]

    def _let(self, type_name: str, text: str, depth: int) -> str:
        if text not in self._defined:
            self._defined[text] = f"t{len(self._defined)}"
            self.lines[depth].append(f"{type_name} {self._defined[text]} = {text};")
        return self._defined[text]

    def _new(self, expr: Expr) -> str:
        match expr.op:
            case "const":
                return literal(expr.payload, expr.kind)
            case "variable" if isinstance(expr.payload, Argument):
                return self._uniform(expr.payload)
            case "variable" | "value":
                return str(expr.payload)
            case "symbol":
                return self._uniform(expr.payload.name)
            case "data":
                return self.text(expr.args[0])
            case "texel":
                return self._texel(expr)
            case "sum":
                return self._sum(expr)
            case "lane" if expr.args[1].op == "const":
                return f"{self.text(expr.args[0])}.{LANES[expr.args[1].payload]}"
        type_name = type_of(expr.kind)
        if expr.op == "call":
            type_name = TYPES.get(str(expr.payload), type_name)
        return self._let(type_name, self._operation(expr, [self.text(arg) for arg in expr.args]), self._depth(expr))

    def _uniform(self, name: str) -> str:
        self.symbols.append(name)
        return f"sizes[{len(self.symbols) - 1}]"

    def _texel(self, expr: Expr) -> str:
        sampler, layout = self.samplers.setdefault(expr.payload, f"input{len(self.samplers)}"), expr.payload.layout
        number, layer = map(self.text, expr.args)
        place = f"{number} & {layout.width - 1}, {number} >> {layout.width.bit_length() - 1}"
        fetch = f"texelFetch({sampler}, ivec3({place}, {layer}), 0)"
        if isinstance(layout.texels, int) and layout.texels <= _MOST_SAMPLED:
            step = self._let("vec2", f"STEP({sampler})", 0)
            fetch = f"TEXEL({sampler}, {number}, {layer}, {step}, {layout.width - 1}, {layout.width.bit_length() - 1})"
        return self._let("uvec4", fetch, self._depth(expr))

    def _sum(self, expr: Expr) -> str:
        """The terms that each loop knows are added there."""
        total: list[str] = []
        for depth in sorted({self._depth(term) for term in expr.args}):
            total += [self.text(term) for term in expr.args if self._depth(term) == depth]
            total = [self._let("i32", " + ".join(total), depth)] if len(total) > 1 else total
        return total[0]

    def _operation(self, expr: Expr, args: list[str]) -> str:
        match expr.op:
            case "lane":
                return f"{args[0]}[{args[1]}]"
            case "half":
                return f"unpackHalf2x16({args[0]})[{args[1]}]"
            case "call":
                return f"{_SPELLINGS.get(str(expr.payload), expr.payload)}({', '.join(args)})"
            case "convert":
                return library.conversion(expr.args[0].kind, expr.kind).format(*args)
        if isinstance(expr, Int):
            return _index(expr, args)
        kind = expr.args[-1].kind
        return library.template(expr.op, kind).format(*args, kind=kind)


def _index(expr: Int, args: list[str]) -> str:
    if expr.op == "product":
        return " * ".join(args)
    if expr.op in ("min", "max"):
        return f"{expr.op}({args[0]}, {args[1]})"
    is_quotient, divisor = expr.op == "quotient", expr.args[1]
    if divisor.op == "const" and divisor.payload.bit_count() == 1:
        return (
            f"{args[0]} >> {divisor.payload.bit_length() - 1}" if is_quotient else f"{args[0]} & {divisor.payload - 1}"
        )
    if expr.args[0].low < 0:
        return f"floor_{'divide' if is_quotient else 'remainder'}({args[0]}, {args[1]})"
    return f"{args[0]} {'/' if is_quotient else '%'} {args[1]}"
