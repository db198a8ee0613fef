"""Builds a compute shader from a kernel's own text and its load and store hooks.

Hooks are kept as expressions until the end, because a buffer is bound as vectors only if every access suits that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from anygpu.codegen import halves, library, peaks
from anygpu.codegen.storage import Gathering, Storage, Write, is_copy, is_one_vector, load_offset
from anygpu.codegen.wgsl.hooks import Hook, LoadsAhead, Prefetcher, entry_type
from anygpu.codegen.wgsl.printer import CHECKS, LANES, Printer, loads_in, type_of
from anygpu.graph.dtypes import FLOAT16, Kind, is_wide
from anygpu.graph.expr import Dim, Expr, as_expr, const, intern, same, variable, walk
from anygpu.graph.expr.index import high
from anygpu.plan import GRID_WIDTH, Feature, ShaderTemplate

# A hook's integer parameters, each with the bound that the kernel keeps it below.
Limits = Mapping[str, Dim]

_DIRECTIVES = {
    Feature.F16: ["enable f16;"],
    Feature.SUBGROUPS: ["enable subgroups;", "diagnostic(off, subgroup_uniformity);"],
    Feature.MATRICES: [
        "enable chromium_experimental_subgroup_matrix;",
        # A subgroup's own number is uniform enough, though the compiler cannot tell.
        "diagnostic(off, chromium.subgroup_matrix_uniformity);",
    ],
}
_BUILT_INS = {"workgroup_id": "group_id: vec3u", "local_invocation_index": "local_index: u32"}
_SUBGROUP_BUILT_INS = {
    "subgroup_id": "subgroup: u32",
    "subgroup_invocation_id": "subgroup_lane: u32",
    "subgroup_size": "subgroup_size: u32",
}


@dataclass(frozen=True, eq=False)
class Launch:
    """A finished shader. It binds `reads`, `writes`, the status buffer and the symbols' uniform, in that order."""

    code: str
    reads: tuple[Storage, ...]
    writes: tuple[Storage, ...]
    checks_indices: bool
    symbols: tuple[str | int, ...]
    workgroups: Dim
    features: tuple[Feature, ...] = ()
    template: ShaderTemplate | None = None


class Shader:
    """The body runs with `group` (the workgroup's number) and `thread` (its place in it) defined, both i32.

    With subgroups or matrices among its features, it also has `subgroup`, `subgroup_lane` and `subgroup_size`, as u32.
    """

    def __init__(self, threads: int, workgroups: Dim, *features: Feature) -> None:
        self.threads, self.workgroups, self._features = threads, workgroups, set(features)
        self._watched: dict[int, int] = {}
        self._declarations: list[str] = []
        self._hooks: list[Hook] = []
        self._body: list[str] = []
        self._depth = 1
        self._symbols: dict[Expr, str] = {}

    def line(self, *lines: str) -> None:
        self._body += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def when(self, condition: str, needed: bool = True) -> contextlib.AbstractContextManager[None]:
        return self.block(f"if ({condition})" if needed else "")

    def loop(
        self, name: str, stop: Dim | str, start: str = "0", step: int = 1
    ) -> contextlib.AbstractContextManager[None]:
        end = stop if isinstance(stop, str) else self.text(stop)
        return self.block(f"for (var {name} = {start}; {name} < {end}; {name} += {step})")

    @contextlib.contextmanager
    def shared_out(self, name: str, count: int) -> Iterator[None]:
        """The workgroup's threads take the items in turn. A driver would unroll even a loop that runs once."""
        if count > self.threads:
            with self.loop(name, count, "thread", self.threads):
                yield
        else:
            with self.when(f"thread < {count}", needed=count < self.threads):
                self.line(f"let {name} = thread;")
                yield

    def barrier(self) -> None:
        self.line("workgroupBarrier();")

    def shared(self, name: str, element: str, *shape: int) -> None:
        """Each index that is not a literal gets clamped. So in a hot loop `a[3][x]` beats `a[x + 24]` by far."""
        for count in reversed(shape):
            element = f"array<{element}, {count}>"
        self.declare(f"var<workgroup> {name}: {element};")

    def broadcast(self, name: str, element: str, value: str) -> None:
        """Define `name` as thread 0's `value`, in a way that may steer barriers. It includes two of those.

        All threads store. Where only one does, Metal's compiler may let the others keep what they read before.
        """
        if (declaration := f"var<workgroup> each_{name}: array<{element}, {self.threads}>;") not in self._declarations:
            self.declare(declaration)
        self.line(f"each_{name}[thread] = {value};", f"let {name} = workgroupUniformLoad(&each_{name}[0]);")

    def declare(self, text: str) -> None:
        self._declarations.append(text)

    def text(self, value: Dim) -> str:
        """An index expression, for use in the body."""
        return Printer({}, {}, self._symbol_name).text(as_expr(value))

    def split(self, source: str, parts: Limits) -> None:
        """Define the parts of a row-major number that is below the product of their limits."""
        names = list(parts)
        rest = f"u32({source})"
        for name in reversed(names):
            if same(parts[name], 1):
                self.line(f"let {name} = 0;")
                continue
            limit = f"u32({self.text(parts[name])})"
            self.line(f"let {name} = i32({rest}{'' if name == names[0] else f' % {limit}'});")
            rest = f"{rest} / {limit}"

    def loader(
        self, name: str, limits: Limits, values: Callable[..., Sequence[Expr]], takes: Kind | None = None
    ) -> None:
        """Define `name(parameters)`, which gives one value or a vector of four. It may also take a vector."""
        arguments, parameters = self._parameters(limits, takes, 4)
        self._hooks.append(Hook(name, parameters, values(*arguments)))

    def prefetcher(self, name: str, limits: Limits, values: Callable[..., Sequence[Expr]]) -> None:
        """A loader in two halves: `fetch_name(parameters)` gives a `Fetched_name` for `finish_name`.

        A GPU waits for a load only at its first use, so even unpacking it must be kept out of the first half.
        """
        arguments, parameters = self._parameters(limits, None, 4)
        self._hooks.append(Prefetcher(name, parameters, values(*arguments)))

    def storer(
        self, name: str, limits: Limits, writes: Callable[..., Sequence[Write]], takes: Kind | None, lanes: int = 4
    ) -> None:
        """Define `name(parameters, value)`. `writes` gets the value as a list of lanes."""
        arguments, parameters = self._parameters(limits, takes, lanes)
        self._hooks.append(Hook(name, parameters, writes=writes(*arguments)))

    def load_ahead(self, name: str, varying: str) -> bool:
        """Move a hook's loads into `fetch_name(indices)`, whose result the hook then takes last.

        That is done only if some load follows the index `varying`, since the others stay in the cache.
        """
        place, hook = next((place, hook) for place, hook in enumerate(self._hooks) if hook.name == name)
        if is_worth_it := any(x.op == "variable" and x.payload == varying for x in walk(loads_in(hook.roots()))):
            self._hooks[place] = LoadsAhead(name, hook.parameters, hook.results, hook.writes)
        return is_worth_it

    def gather(self, gathering: Gathering) -> None:
        """End the body by joining the threads' peaks. So no thread may have returned."""
        self._features |= {Feature.SUBGROUPS} if gathering.has_subgroups else set()
        self.declare(peaks.DECLARATIONS)
        zeros = [Write(gathering.cleared, (side,), const(0, "u32")) for side in range(2)]
        raised = functools.partial(Write, gathering.peaks, merge="maximum")
        self.storer("raise_peak", {"side": 2}, lambda side, value: [raised((side,), value[0])], "u32", 1)
        self.storer("clear_peaks", {}, lambda: zeros, None)
        self.line(*peaks.joining(gathering.has_subgroups))

    def finish(self) -> Launch:
        for gathering in {write.gathering for hook in self._hooks for write in hook.writes if write.gathering}:
            self.gather(gathering)
        everything = [root for hook in self._hooks for root in hook.roots()]
        loads = loads_in(everything)
        stores = [writes for hook in self._hooks for writes in hook.by_branch]
        written = {write.storage: write for writes in stores for write in writes}
        # Memory that is written is bound once, and can be read through that binding too.
        read = tuple(dict.fromkeys(load.payload for load in loads if load.payload not in written))
        storages = [*read, *written]
        names = {storage: f"{'output' if storage in written else 'input'}{i}" for i, storage in enumerate(storages)}
        vectors = _vector_widths(storages, loads, stores)
        features = self._features | {Feature.F16 for storage in written if storage.stored == FLOAT16}
        features |= {Feature.F16, Feature.SUBGROUPS} if Feature.MATRICES in features else set()

        printer = functools.partial(Printer, names, vectors, self._symbol_name)
        functions = [hook.code(printer, vectors) for hook in self._hooks]
        main = self._main(Feature.SUBGROUPS in features)
        bindings = [_binding(names[storage], storage, written.get(storage), vectors) for storage in storages]
        checks = any(expr.op in CHECKS for expr in walk(everything))
        if checks:
            bindings.append("var<storage, read_write> status: array<i32>;")
        declarations = [*self._declarations, *map(halves.watcher, self._watched.values())]
        declarations += [halves.REPORT] * bool(self._watched)
        if self._symbols:
            bindings.append("var<uniform> sizes: Sizes;")
            declarations.append(f"struct Sizes {{ {', '.join(f'{name}: i32' for name in self._symbols.values())} }}")
        head = "\n".join(f"@group(0) @binding({i}) {binding}" for i, binding in enumerate(bindings))
        directives = [line for feature, lines in _DIRECTIVES.items() if feature in features for line in lines]
        head = "\n".join([*directives, head])
        called = library.needed_by("\n".join([*declarations, *functions, *main]))
        if library.functions()["fence"] in called:
            # A grid is never this deep, but no compiler knows that.
            declarations.append("var<private> opaque_zero: u32;")
            main.insert(2, "    opaque_zero = group_id.z >> 8u;")
        text = "\n\n".join([head, *called, *declarations, *functions, "\n".join(main)]) + "\n"
        template = ShaderTemplate(text, (*names.values(), *["status"] * checks))
        symbols = tuple(x.payload.name if x.op == "symbol" else x.payload for x in self._symbols)
        bound = read, tuple(written), checks, symbols, self.workgroups
        return Launch(template.code(), *bound, tuple(sorted(features)), template)

    def _symbol_name(self, symbol: Expr) -> str:
        # Numbered within the shader, so that the text does not depend on the plan.
        if symbol.op == "watched":
            return f"watched{self._watched.setdefault(symbol.payload, len(self._watched))}"
        return "sizes." + self._symbols.setdefault(symbol, f"s{len(self._symbols)}")

    @staticmethod
    def _parameters(limits: Limits, takes: Kind | None, lanes: int) -> tuple[list[Dim | list[Expr]], list[str]]:
        arguments: list[Dim | list[Expr]] = [variable(name, limit) for name, limit in limits.items()]
        parameters = [f"{name}: i32" for name in limits]
        if takes is not None:
            names = ["value"] if lanes == 1 else [f"value.{lane}" for lane in LANES]
            arguments.append([intern("value", takes, payload=name) for name in names])
            parameters.append(f"value: {type_of(takes) if lanes == 1 else f'vec4<{takes}>'}")
        return arguments, parameters

    def _main(self, has_subgroups: bool) -> list[str]:
        start = ["let thread = i32(local_index);$layer"]
        if high(self.workgroups) <= GRID_WIDTH:
            start.append("let group = i32(group_id.x);")
        else:
            start.append(f"let group = i32(group_id.y * {GRID_WIDTH}u + group_id.x);")
            start.append(f"if (group >= {self.text(self.workgroups)}) {{ return; }}")
        parameters = _BUILT_INS | _SUBGROUP_BUILT_INS if has_subgroups else _BUILT_INS
        # A check's number comes in the uniform, so that alike layers go on sharing a shader.
        checks = {slot: self._symbol_name(as_expr(number)) for number, slot in self._watched.items()}
        return [
            f"@compute @workgroup_size({self.threads})",
            f"fn main({', '.join(f'@builtin({name}) {parameter}' for name, parameter in parameters.items())}) {{",
            *(f"    {line}" for line in start),
            *self._body,
            *(f"    report_range(watched_peak{slot}, {check}, thread);" for slot, check in checks.items()),
            "}",
        ]


def _vector_widths(
    storages: Sequence[Storage], loads: Sequence[Expr], stores: Sequence[Sequence[Write]]
) -> dict[Storage, int]:
    """The elements in each entry of the buffers that can be bound as vectors."""
    copied = {load.payload for load in loads if is_copy(load)}
    widths = {storage: 8 if storage in copied else 4 for storage in storages if not is_wide(storage.stored)}
    for load in loads:
        while (width := widths.get(load.payload, 1)) > 2 and not isinstance(load_offset(load) % width, int):
            widths[load.payload] //= 2
    scattered = {write.storage for writes in stores if not is_one_vector(writes) for write in writes}
    return {storage: width for storage, width in widths.items() if width > 2 and storage not in scattered}


def _binding(name: str, storage: Storage, write: Write | None, vectors: Mapping[Storage, int]) -> str:
    element = "atomic<u32>" if write and write.merge else entry_type(storage, vectors)
    if write and storage.stored == FLOAT16:
        element = "vec4<f16>" if storage in vectors else "f16"
    return f"var<storage, {'read_write' if write else 'read'}> {name}: array<{element}>;"
