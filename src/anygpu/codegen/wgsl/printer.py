"""Prints expressions as WGSL."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from anygpu.codegen.arguments import Argument
from anygpu.codegen.formats import decoder
from anygpu.codegen.storage import Storage, Write, is_copy, load_offset
from anygpu.graph.dtypes import DTYPES, FLOAT16, INT32_MIN, WIDE_KINDS, Kind, bits_of, format_of
from anygpu.graph.expr import SCALARS, Dim, Expr, Int, as_expr, offset_variable, walk
from anygpu.graph.expr.scalar import conversion

LANES = "xyzw"
# The expressions that report to the status buffer, under the number that is their payload.
CHECKS = ("checked", "bounded", "watched")

_LEAVES = ("const", "symbol", "variable", "value")


def type_of(kind: Kind) -> str:
    """A 64-bit number is its low word and its high word."""
    return "vec2u" if kind in WIDE_KINDS else kind


def literal(value: float, kind: Kind) -> str:
    if kind in WIDE_KINDS:
        low, high = np.array([value], DTYPES[kind]).view(np.uint32)
        return f"vec2u({low:#x}u, {high:#x}u)"
    if kind == "bool":
        return "true" if value else "false"
    if kind == "u32":
        return f"{int(value)}u"
    if kind == "i32":
        return f"i32({INT32_MIN})" if value <= INT32_MIN else f"({int(value)})" if value < 0 else f"{int(value)}"
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not math.isfinite(single) or abs(single) > 3e38 or 0 < abs(single) < 1.2e-38:
        # At the ends of the range, compilers disagree on which decimals are allowed.
        return f"from_bits({struct.unpack('I', single.tobytes())[0]:#x}u)"
    return f"({single!s}f)" if math.copysign(1, single) < 0 else f"{single!s}f"


class Printer:
    """Prints one function's body. `buffers` names the bindings; those in `vectors` hold that many elements an entry."""

    def __init__(
        self, buffers: Mapping[Storage, str], vectors: Mapping[Storage, int], symbol_name: Callable[[Expr], str]
    ) -> None:
        self.lines: list[str] = []
        self._buffers, self._vectors, self._symbol_name = buffers, vectors, symbol_name
        self._names: dict[Expr, str] = {}
        self._fetched: dict[str, str] = {}
        self._entries: dict[Expr, str] = {}
        self._shared: set[Expr] = set()

    def prepare(self, roots: Iterable[Expr]) -> None:
        """Note which index expressions occur twice, so that those get a name and the rest stay inline."""
        roots = list(roots)
        uses = Counter(roots)
        seen: set[Expr] = set()
        fetches: set[tuple[Storage, Expr]] = set()
        while roots:
            expr = roots.pop()
            if expr in seen or expr.op in _LEAVES:
                continue
            seen.add(expr)
            args = expr.args
            if expr.op == "load":
                fetch = (expr.payload, self._entry(expr))
                args = () if fetch in fetches else (fetch[1],)
                fetches.add(fetch)
            uses.update(args)
            roots += args
        self._shared = {expr for expr, count in uses.items() if count > 1}

    def text(self, expr: Expr) -> str:
        """A name, a literal or a parenthesised expression."""
        if expr in self._names:
            return self._names[expr]
        if expr.op == "const":
            return literal(expr.payload, expr.kind)
        if expr.op in _LEAVES:
            is_in_uniform = expr.op == "symbol" or isinstance(expr.payload, Argument)
            return self._symbol_name(expr) if is_in_uniform else str(expr.payload)
        if expr.op == "data":
            return self.text(expr.args[0])
        if expr.op == "load":
            name = self._load(expr)
        elif isinstance(expr, Int) and expr not in self._shared:
            return f"({self._index(expr)})" if expr.op in ("sum", "product") else self._index(expr)
        else:
            name = self._let(self._index(expr) if isinstance(expr, Int) else self._operation(expr))
        self._names[expr] = name
        return name

    def write(self, writes: Sequence[Write]) -> None:
        """One write, or four that fill a vector."""
        first = writes[0]
        word = first.storage.word
        values = [self.text(write.value) for write in writes]
        if first.value.kind == "bool":
            values = [f"i32({value})" for value in values]
        offset = first.offset // 4 if len(writes) == 4 else first.offset
        place = self._place(first.storage, as_expr(offset))
        if first.storage.stored == FLOAT16:
            rounded = f"f16({values[0]})" if len(writes) == 1 else f"vec4<f16>({vector('f32', values)})"
            statements = [f"{place} = {rounded};"]
        elif first.merge:
            statements = _atomic_merge(place, values[0], word, first.merge)
        else:
            statements = [f"{place} = {values[0] if len(writes) == 1 else vector(word, values)};"]
        if first.when.op != "const":
            self.lines += [f"if ({self.text(first.when)}) {{", *(f"    {line}" for line in statements), "}"]
        elif first.when.payload:
            self.lines += statements

    def fetch(self, load: Expr) -> str:
        """The name of the binding's entry that holds an element."""
        place = self._place(load.payload, self._entry(load))
        if place not in self._fetched:
            self._fetched[place] = self._let(place)
        return self._fetched[place]

    def assume(self, values: Mapping[Expr, str], entries: Mapping[Expr, str]) -> None:
        """Names for expressions, and for the entries of loads, that another function has computed."""
        self._names.update(values)
        self._entries.update(entries)

    def _place(self, storage: Storage, entry: Expr) -> str:
        return f"{self._buffers[storage]}[${{in_{self._buffers[storage]}}}({self._bare(entry)})]"

    def _let(self, text: str) -> str:
        name = f"t{len(self.lines)}"
        self.lines.append(f"let {name} = {text};")
        return name

    def _bare(self, expr: Expr) -> str:
        inline = expr.op in ("sum", "product") and expr not in self._shared
        return self._index(expr) if inline else self.text(expr)

    def _index(self, expr: Expr) -> str:
        if expr.op == "sum":
            return " + ".join(self._bare(term) for term in expr.args)
        args = [self.text(arg) for arg in expr.args]
        if expr.op == "product":
            return " * ".join(args)
        if expr.op in ("min", "max"):
            return f"{expr.op}({args[0]}, {args[1]})"
        if expr.args[0].low < 0:
            return f"floor_{'divide' if expr.op == 'quotient' else 'remainder'}({args[0]}, {args[1]})"
        return f"i32(u32({args[0]}) {'/' if expr.op == 'quotient' else '%'} u32({args[1]}))"

    def _operation(self, expr: Expr) -> str:
        args = [self.text(arg) for arg in expr.args]
        if expr.op == "convert":
            return conversion(expr.args[0].kind, expr.kind).format(*args)
        if expr.op == "call":
            return f"{expr.payload}({', '.join(args)})"
        if expr.op == "watched":
            return f"{self._symbol_name(expr)}({', '.join(args)})"
        if expr.op in CHECKS:
            number = expr.payload if isinstance(expr.payload, int) else self.text(offset_variable(expr.payload))
            return f"{expr.op}({', '.join(args)}, {number})"
        kind = expr.args[-1].kind
        template = SCALARS[expr.op].template(kind)
        assert template is not None, f"{expr.op} has no form for {kind}"
        return template.format(*args, kind=kind)

    def _entry(self, load: Expr) -> Expr:
        """The place in the binding's array that holds an element."""
        return as_expr(load_offset(load) // self._vectors.get(load.payload, load.payload.per_word))

    def _load(self, load: Expr) -> str:
        storage: Storage = load.payload
        offset = load_offset(load)
        word = self._entries.get(load) or self.fetch(load)
        if (width := self._vectors.get(storage, 1)) > storage.per_word:
            word += "." + LANES[int(offset % width) // storage.per_word]
        if storage.per_word > 1 and not is_copy(load):
            word = self._let(self._unpacked(word, storage, offset % storage.per_word))
        return self._let(f"{word} != 0") if load.kind == "bool" else word

    def _unpacked(self, word: str, storage: Storage, part: Dim) -> str:
        position = self.text(as_expr(part))
        if storage.stored == FLOAT16:
            return f"unpack2x16float({word})[{position}]"
        code = f"extractBits({word}, u32({position}) * {32 // storage.per_word}u, {bits_of(storage.stored)}u)"
        if (form := format_of(storage.stored)) is None or form.kind != "f":
            return f"i32({code})"
        function, arguments = decoder(form)
        return f"{function}({', '.join([code, *map(self.text, arguments)])})"


def vector(kind: Kind, lanes: Sequence[str]) -> str:
    return f"vec4<{kind}>({', '.join(lanes)})"


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op == "load"]


def _atomic_merge(place: str, value: str, kind: Kind, function: str) -> list[str]:
    if (kind, function) == ("u32", "maximum"):
        return [f"atomicMax(&{place}, {value});"]
    template = SCALARS[function].template(kind)
    assert template is not None
    merged = template.format(f"bitcast<{kind}>(old)", value, kind=kind)
    return [
        f"var old = atomicLoad(&{place});",
        "loop {",
        f"    let swap = atomicCompareExchangeWeak(&{place}, old, bitcast<u32>({merged}));",
        "    if (swap.exchanged) { break; }",
        "    old = swap.old_value;",
        "}",
    ]
