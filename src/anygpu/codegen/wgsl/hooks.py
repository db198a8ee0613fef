"""The functions through which a shader loads and stores.

A GPU waits for a load only where its value is first used. So a hook can come in two halves, and a kernel calls the
first, which starts the loads, long before the second.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from anygpu.codegen.storage import Storage, Write, load_offset
from anygpu.codegen.wgsl.printer import Printer, loads_in, type_of, vector
from anygpu.graph.dtypes import Kind
from anygpu.graph.expr import Expr, as_expr, walk

# The elements in each entry of the buffers that are bound as vectors.
Vectors = Mapping[Storage, int]


@dataclass(frozen=True, eq=False)
class Hook:
    """Gives one result, a vector of four or an array of such vectors, or else makes its writes."""

    name: str
    parameters: Sequence[str]
    results: Sequence[Expr] = ()
    writes: Sequence[Write] = ()

    @property
    def by_branch(self) -> list[Sequence[Write]]:
        """Its own writes, and then those of each branch."""
        return [self.writes, *zip(*(write.branches for write in self.writes), strict=True)]

    def roots(self) -> list[Expr]:
        parts = [(write.value, write.when, as_expr(write.offset)) for writes in self.by_branch for write in writes]
        return [*self.results, *(expr for part in parts for expr in part)]

    def code(self, new_printer: Callable[[], Printer], vectors: Vectors) -> str:
        printer = new_printer()
        printer.prepare(self.roots())
        return self._function(self.name, self.parameters, printer, vectors)

    def _function(self, name: str, parameters: Sequence[str], printer: Printer, vectors: Vectors) -> str:
        signature = f"{name}({', '.join(parameters)})"
        if self.results:
            type_, value = _gathered(self.results[0].kind, [printer.text(result) for result in self.results])
            signature += f" -> {type_}"
            printer.lines.append(f"return {value};")
        for writes in filter(None, self.by_branch):
            for together in [writes] if writes[0].storage in vectors else ([write] for write in writes):
                printer.write(together)
        return _defined(signature, printer.lines)

    def _first_half(
        self, loads: Sequence[Expr], values: Sequence[Expr], first: Printer, second: Printer, vectors: Vectors
    ) -> str:
        """`fetch_name(indices)` and the type that it gives. `second` then finds these expressions in `fetched`."""
        first.prepare([*loads, *values])
        entries, computed = {load: first.fetch(load) for load in loads}, {value: first.text(value) for value in values}
        types = {text: entry_type(load.payload, vectors) for load, text in entries.items()}
        types |= {text: type_of(value.kind) for value, text in computed.items()}
        types = types or {"0": "i32"}
        fields = {text: f"fetched.f{number}" for number, text in enumerate(types)}
        second.assume(*({expr: fields[text] for expr, text in found.items()} for found in (computed, entries)))
        members = ", ".join(f"f{number}: {type_}" for number, type_ in enumerate(types.values()))
        indices = ", ".join(x for x in self.parameters if not x.startswith("value:"))
        lines = [*first.lines, f"return Fetched_{self.name}({', '.join(types)});"]
        function = _defined(f"fetch_{self.name}({indices}) -> Fetched_{self.name}", lines)
        return f"struct Fetched_{self.name} {{ {members} }}\n\n{function}"


class Prefetcher(Hook):
    """The second half is `finish_name(fetched)`. It needs no indices, and it does even the unpacking."""

    def code(self, new_printer: Callable[[], Printer], vectors: Vectors) -> str:
        second = new_printer()
        first = self._first_half(*_around_loads(self.results), new_printer(), second, vectors)
        last = self._function(f"finish_{self.name}", [f"fetched: Fetched_{self.name}"], second, vectors)
        return f"{first}\n\n{last}"


class LoadsAhead(Hook):
    """The second half is `name(indices, value, fetched)`."""

    def code(self, new_printer: Callable[[], Printer], vectors: Vectors) -> str:
        loads = [load for load in loads_in(self.roots()) if all(x.op != "value" for x in walk([load]))]
        second = new_printer()
        second.prepare(self.roots())
        first = self._first_half(loads, (), new_printer(), second, vectors)
        last = self._function(self.name, [*self.parameters, f"fetched: Fetched_{self.name}"], second, vectors)
        return f"{first}\n\n{last}"


def entry_type(storage: Storage, vectors: Vectors) -> str:
    words = vectors.get(storage, storage.per_word) // storage.per_word
    return type_of(storage.word) if words == 1 else f"vec{words}<{storage.word}>"


def _gathered(kind: Kind, lanes: Sequence[str]) -> tuple[str, str]:
    """The type and the value that hold these lanes."""
    if len(lanes) == 1:
        return type_of(kind), lanes[0]
    quads = [vector(kind, lanes[start : start + 4]) for start in range(0, len(lanes), 4)]
    if len(quads) == 1:
        return f"vec4<{kind}>", quads[0]
    return f"array<vec4<{kind}>, {len(quads)}>", f"array({', '.join(quads)})"


def _defined(signature: str, lines: Sequence[str]) -> str:
    return "\n".join([f"fn {signature} {{", *(f"    {line}" for line in lines), "}"])


def _around_loads(roots: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The last loads that the roots wait for, and the other values that the arithmetic after those needs."""
    waiting: set[Expr] = set()
    for expr in walk(roots):
        if expr.op == "load" or not waiting.isdisjoint(expr.args):
            waiting.add(expr)
    loads, values, pending = [], [], list(roots)
    seen: set[Expr] = set()
    for expr in pending:
        if expr in seen or expr.op == "const":
            continue
        seen.add(expr)
        if expr not in waiting:
            values.append(expr)
        elif expr.op == "load":
            loads.append(expr)
            pending.append(as_expr(load_offset(expr) % expr.payload.per_word))
        else:
            pending += expr.args
    return loads, values
