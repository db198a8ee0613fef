"""Radix select: finds the k-th best key a byte at a time, and then collects the best k pairs, in no order.

For each value of the next byte, a pass counts the keys that reach it. A row is either one workgroup's, in one launch,
or split into parts, with a launch for each pass. Each part saves its own counts, so no buffer needs clearing.
Ties go by place, so this must be the first stage. Padding then counts like any pair: it comes last, and is never due.
"""

import functools
from collections.abc import Callable

from anygpu.codegen.wgsl import Launch, Shader, Storage, Write
from anygpu.codegen.wgsl.kernels.sort_stage import Flow, Problem, Stage
from anygpu.graph.dtypes import INT32
from anygpu.graph.expr import Dim, Expr

# One for each value of a byte.
_THREADS = 256
# Loads in flight in a thread.
_BATCH = 8
# Floats crowd into a few values of their first byte, so neighbouring threads count in separate copies.
_COPIES = 4
# A part saves 256 counts, then the count of keys beyond them all, then the bytes known so far, in whole vectors.
_BEYOND, _PREFIX, _RECORD = 256, 257, 260
# With more pairs than this in a part, a thread could loop 65,535 times.
LONGEST_PART = _THREADS * 16384

_FUNCTIONS = """var<workgroup> terms: array<i32, 256>;
var<workgroup> blocks: array<i32, 16>;
var<workgroup> chosen: atomic<u32>;
var<workgroup> taken: atomic<i32>;

fn ordinal(pair: vec4i) -> u32 {
    return bitcast<u32>(pair.x) ^ 0x80000000u;
}

// The sum of `own` over this thread and the later ones.
fn sum_from(thread: i32, own: i32) -> i32 {
    terms[thread] = own;
    workgroupBarrier();
    var sum = 0;
    for (var i = thread; i <= (thread | 15); i++) { sum += terms[i]; }
    if ((thread & 15) == 0) { blocks[thread >> 4u] = sum; }
    workgroupBarrier();
    for (var i = (thread >> 4u) + 1; i < 16; i++) { sum += blocks[i]; }
    return sum;
}"""


def stage(problem: Problem, length: int, most_parts: int) -> Stage:
    trips = -(-length // (most_parts * _THREADS * _BATCH))
    chunk = trips * _THREADS * _BATCH
    parts = -(-length // chunk)
    waiting, instructions = 1 + 0.45 * trips, 25 * chunk + 150 * _THREADS
    if parts == 1:
        time = problem.estimate(problem.rows, _THREADS, 5 * waiting, 5 * instructions)
    else:
        waiting += 0.6 + 0.4 * -(-parts // (4 * _BATCH))
        time = 5 * problem.estimate(problem.rows * parts, _THREADS, waiting, instructions + 1500 * parts)
    name = "whole rows" if parts == 1 else f"{parts} parts"
    return Stage(name, problem.k, 1, time, functools.partial(_whole if parts == 1 else _split, chunk))


class _Pass:
    """A shader on one part of a row. In its body, `prefix` is the k-th best key, with unknown bytes as zero."""

    def __init__(self, flow: Flow, chunk: int) -> None:
        self.flow, self.chunk, self.parts = flow, chunk, -(-flow.length // chunk)
        shader = self.shader = Shader(_THREADS, flow.rows * self.parts)
        flow.loader(shader, self.parts * chunk)
        shader.declare(_FUNCTIONS)
        shader.split("group", {"row": flow.rows, "part": self.parts})
        shader.line(f"let start = part * {chunk};", "var prefix = 0u;")
        # wgpu does not clear workgroup memory, though WGSL promises it.
        shader.line("if (thread == 0) { atomicStore(&chosen, 0u); atomicStore(&taken, 0); }")

    def count(self, shift: str) -> None:
        """Define `reaching`, the part's keys that reach `thread` in this byte, and `beyond`, those past the byte."""
        shader = self.shader
        shader.shared("bins", "atomic<i32>", _THREADS * _COPIES)
        shader.declare("var<workgroup> past: atomic<i32>;")
        bins = [f"&bins[thread * {_COPIES} + {copy}]" for copy in range(_COPIES)]
        shader.line(*(f"atomicStore({place}, 0);" for place in bins), "if (thread == 0) { atomicStore(&past, 0); }")
        shader.barrier()
        shader.line("var own_past = 0;")

        def tally(pair: str) -> None:
            with shader.when(f"ordinal({pair}) >= prefix"):
                shader.line(f"let digit = (ordinal({pair}) - prefix) >> {shift};")
                place = f"&bins[i32(digit) * {_COPIES} + (thread & {_COPIES - 1})]"
                shader.line(f"if (digit < 256u) {{ atomicAdd({place}, 1); }} else {{ own_past++; }}")

        self._sweep(tally)
        shader.line("if (own_past > 0) { atomicAdd(&past, own_past); }")
        shader.barrier()
        shader.line("let beyond = atomicLoad(&past);")
        shader.line(f"let reaching = beyond + sum_from(thread, {' + '.join(f'atomicLoad({at})' for at in bins)});")

    def choose(self, reaching: str, shift: str) -> None:
        """Add to `prefix` the highest byte that k of the row's keys reach."""
        with self.shader.when(f"{reaching} >= {self.flow.k}"):
            self.shader.line(f"atomicMax(&chosen, prefix | (u32(thread) << {shift}));")
        self.shader.barrier()
        self.shader.line("prefix = atomicLoad(&chosen);")

    def save(self, records: Storage) -> None:
        def write(row: Dim, part: Dim, place: Dim, value: list[Expr]) -> list[Write]:
            return [Write(records, (row, part, place), value[0])]

        shader = self.shader
        shader.storer("save", {"row": self.flow.rows, "part": self.parts, "place": _RECORD}, write, "i32", 1)
        shader.line("save(row, part, thread, reaching);")
        with shader.when("thread == 0"):
            shader.line(f"save(row, part, {_BEYOND}, beyond);", f"save(row, part, {_PREFIX}, bitcast<i32>(prefix));")

    def resume(self, records: Storage, shift: str) -> None:
        """Choose the byte that the last launch counted. Four teams share the sum over the parts."""
        shader, parts = self.shader, self.parts
        limits = {"row": self.flow.rows, "part": parts, "quad": _RECORD // 4}
        shader.loader("saved", limits, lambda row, part, at: [records.load((row, part, 4 * at + i)) for i in range(4)])
        shader.shared("sums", "vec4i", _THREADS)
        shader.line(f"prefix = bitcast<u32>(saved(row, part, {_PREFIX // 4})[{_PREFIX % 4}]);", "var sum = vec4i(0);")
        with shader.loop("other", parts, "thread >> 6u", 4 * _BATCH):
            for i in range(0, min(parts, 4 * _BATCH), 4):
                counts = f"saved(row, min(other + {i}, {parts - 1}), thread & 63)"
                shader.line(f"sum += select(vec4i(0), {counts}, other + {i} < {parts});")
        shader.line("sums[thread] = sum;")
        shader.barrier()
        shader.line(f"let total = {' + '.join(f'sums[(thread >> 2u) + {64 * team}]' for team in range(4))};")
        self.choose("total[thread & 3]", shift)

    def collect(self) -> None:
        """Store the part's winners from `first` on: `above` of them beat `prefix`, and `due` of its `tied` equal it."""
        shader, turns = self.shader, self.chunk // _THREADS
        self.flow.storer(shader, self.flow.k)

        def take(pair: str) -> None:
            with shader.when(f"ordinal({pair}) > prefix || (ordinal({pair}) == prefix && due >= tied)"):
                shader.line(f"store(row, first + atomicAdd(&taken, 1), {pair});")

        self._sweep(take)
        # In at most one part, only the first ties win. There each thread walks a stretch of its own, to keep order.
        shader.line(f"let stretch = select(0, {turns}, due > 0 && due < tied);", "var own_tied = 0;")
        with shader.loop("i", "stretch", step=_BATCH):
            for i in range(_BATCH):
                shader.line(f"own_tied += i32(ordinal(load(row, start + thread * {turns} + i + {i})) == prefix);")
        shader.line("var rank = tied - sum_from(thread, own_tied);", "let last = min(rank + own_tied, due);")
        with shader.block("for (var i = 0; i < stretch && rank < last; i++)"):
            shader.line(f"let pair = load(row, start + thread * {turns} + i);")
            shader.line("if (ordinal(pair) == prefix) { store(row, first + above + rank, pair); rank++; }")

    def _sweep(self, visit: Callable[[str], None]) -> None:
        with self.shader.loop("at", self.chunk, "thread", _THREADS * _BATCH):
            self.shader.line(*(f"let pair{i} = load(row, start + at + {i * _THREADS});" for i in range(_BATCH)))
            for i in range(_BATCH):
                visit(f"pair{i}")


def _whole(chunk: int, flow: Flow) -> list[Launch]:
    kernel = _Pass(flow, chunk)
    shader = kernel.shader
    shader.shared("counts", "i32", _BEYOND + 1)
    with shader.block("for (var shift = 24; shift >= 0; shift -= 8)"):
        kernel.count("u32(shift)")
        shader.line("counts[thread] = reaching;", f"if (thread == 0) {{ counts[{_BEYOND}] = beyond; }}")
        kernel.choose("reaching", "u32(shift)")
    shader.line("let above = counts[(prefix & 255u) + 1u];", "let tied = counts[prefix & 255u] - above;")
    shader.line("let first = 0;", f"let due = {flow.k} - above;")
    kernel.collect()
    return [shader.finish()]


def _split(chunk: int, flow: Flow) -> list[Launch]:
    kernel, launches = _Pass(flow, chunk), []
    for shift in ("24u", "16u", "8u", "0u"):
        records = flow.task.scratch((flow.rows, kernel.parts, _RECORD), INT32)
        kernel.count(shift)
        kernel.save(records)
        launches.append(kernel.shader.finish())
        kernel = _Pass(flow, chunk)
        kernel.resume(records, shift)
    shader = kernel.shader
    shader.declare(
        """var<workgroup> all_above: atomic<i32>;
var<workgroup> earlier_above: atomic<i32>;
var<workgroup> earlier_tied: atomic<i32>;

// How many of a part's keys beat the k-th, and how many equal it.
fn standing(row: i32, part: i32, digit: i32) -> vec2i {
    let above = saved(row, part, (digit + 1) >> 2u)[(digit + 1) & 3];
    return vec2i(above, saved(row, part, digit >> 2u)[digit & 3] - above);
}"""
    )
    with shader.when("thread == 0"):
        shader.line(*(f"atomicStore(&{name}, 0);" for name in ("all_above", "earlier_above", "earlier_tied")))
    shader.barrier()
    shader.line("let own = standing(row, part, i32(prefix & 255u));", "let above = own.x;", "let tied = own.y;")
    with shader.loop("other", kernel.parts, "thread", _THREADS):
        shader.line("let theirs = standing(row, other, i32(prefix & 255u));", "atomicAdd(&all_above, theirs.x);")
        shader.line("if (other < part) { atomicAdd(&earlier_above, theirs.x); atomicAdd(&earlier_tied, theirs.y); }")
    shader.barrier()
    shader.line(f"let room = {flow.k} - atomicLoad(&all_above);", "let given = min(atomicLoad(&earlier_tied), room);")
    shader.line("let first = atomicLoad(&earlier_above) + given;", "let due = room - given;")
    kernel.collect()
    return [*launches, shader.finish()]
