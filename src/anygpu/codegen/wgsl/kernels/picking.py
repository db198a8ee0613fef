"""Picks the next token in two launches, whatever the settings are.

The first applies the repetition penalty, and finds the best of each chunk of scores. In the second, a workgroup takes a
row, and without a temperature it only compares those. Otherwise it finds where top-k and then top-p cut, by radix
select on each score's gap to the best. Sums are in fixed point, so that the order of the atomics changes nothing.
"""

import math

from anygpu.codegen.inline import guarded
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task, power_of_two
from anygpu.codegen.wgsl import LANES, Launch, Shader, Write
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel, plain_cost
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.expr import Dim, Expr

_THREADS = 256
_CHUNK = 4 * _THREADS
# A token whose gap is this many temperatures has a chance of 4e-11, and is left out.
_WIDEST_GAP = 24.0
# A gap's 31 bits are three digits. The bins of a digit are searched in runs.
_DIGIT, _RUN = 11, 32
_BINS = 1 << _DIGIT

# The first of the places with the largest key. A contest is reset before the barrier that precedes it.
_CONTEST = """\
var<workgroup> best_key: atomic<i32>;
var<workgroup> best_place: atomic<i32>;

fn reset_contest() {
    atomicStore(&best_key, i32(-2147483648));
    atomicStore(&best_place, 2147483647);
}

fn winner(key: i32, place: i32) -> i32 {
    atomicMax(&best_key, key);
    workgroupBarrier();
    if (key == atomicLoad(&best_key)) { atomicMin(&best_place, place); }
    workgroupBarrier();
    return atomicLoad(&best_place);
}"""

# Of tokens that each wait for an exponential time over their weight, the first is a draw from the softmax.
_WAIT = """\
fn mixed(word: u32) -> u32 {
    var x = (word ^ (word >> 16u)) * 0x85ebca6bu;
    x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return x ^ (x >> 16u);
}

fn waiting_time(bits: u32) -> f32 {
    let x = min((f32(bits) + 0.5) / 4294967296.0, 0.9999999);
    // Short waits decide the draw, and `log` is poor near 1.
    return select(-log(1.0 - x), x * (1.0 + x * (0.5 + x / 3.0)), x < 0.02);
}"""

_SEARCH = f"""\
var<workgroup> bins: array<atomic<u32>, {_BINS}>;
var<workgroup> runs: array<u32, {_BINS // _RUN}>;
var<workgroup> mass: atomic<u32>;
var<workgroup> found: vec2u;

// The bin in which the running sum reaches `wanted`, and what is still wanted on entering it.
fn search(wanted: u32) -> vec2u {{
    var left = wanted;
    var run = 0u;
    for (; run < {_BINS // _RUN - 1}u && runs[run] < left; run++) {{ left -= runs[run]; }}
    var bin = run * {_RUN}u;
    for (; bin < {_BINS - 1}u && atomicLoad(&bins[bin]) < left; bin++) {{ left -= atomicLoad(&bins[bin]); }}
    return vec2u(bin, left);
}}"""


class _Kernel:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.scores, self.history, self.settings, self.seed = task.node.inputs
        self.rows, self.words = self.scores.shape[0], int(self.scores.shape[1])
        self.chunks, self.quads = math.ceil(self.words / _CHUNK), math.ceil(self.words / 4)
        self.penalised = task.scratch((self.rows, self.chunks * _CHUNK))
        self.bests = task.scratch((self.rows, self.chunks, 2), INT32)

    def _shader(self, threads: int, workgroups: Dim) -> Shader:
        shader = Shader(threads, workgroups)
        shader.declare(_CONTEST)
        shader.loader("load_settings", {}, lambda: [self.task.load(self.settings, (k,)) for k in range(4)])
        shader.line("let settings = load_settings();", "if (thread == 0) { reset_contest(); }")
        shader.line("var key = i32(-2147483648);", "var place = 0;")
        return shader

    def survey(self) -> Launch:
        shader, load, length = self._shader(_THREADS, self.rows * self.chunks), self.task.load, self.history.shape[0]

        def scores(row: Dim, quad: Dim) -> list[Expr]:
            places = ((row, 4 * quad + k) for k in range(4))
            return [guarded(lambda at: load(self.scores, at), place, self.scores.shape, -math.inf) for place in places]

        def keep(row: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
            return [Write(self.penalised, (row, 4 * quad + k), value) for k, value in enumerate(lanes)]

        def note(row: Dim, chunk: Dim, lanes: list[Expr]) -> list[Write]:
            return [Write(self.bests, (row, chunk, k), lanes[k]) for k in range(2)]

        quads = {"row": self.rows, "quad": self.chunks * _THREADS}
        shader.loader("load_scores", quads, scores)
        shader.loader("load_token", {"at": length, "row": self.rows}, lambda *at: [load(self.history, at)])
        shader.storer("store_scores", quads, keep, "f32")
        shader.storer("store_best", {"row": self.rows, "chunk": self.chunks}, note, "i32")
        shader.shared("seen", "atomic<u32>", _THREADS)
        shader.split("group", {"row": self.rows, "chunk": self.chunks})
        shader.line(f"let quad = chunk * {_THREADS} + thread;", "var scores = load_scores(row, quad);")
        shader.line("atomicStore(&seen[thread], 0u);")
        shader.barrier()
        with shader.when("settings.w != 1.0"):
            with shader.loop("at", length, "thread", _THREADS):
                shader.line(f"let token = u32(load_token(at, row) - chunk * {_CHUNK});")
                shader.line(f"if (token < {_CHUNK}u) {{ atomicOr(&seen[token / 4u], 1u << (token % 4u)); }}")
            shader.barrier()
            shader.line("let lowered = select(scores / settings.w, scores * settings.w, scores < vec4f());")
            shader.line("let flags = vec4u(atomicLoad(&seen[thread])) & vec4u(1u, 2u, 4u, 8u);")
            shader.line("scores = select(scores, lowered, flags != vec4u());")
        shader.line("store_scores(row, quad, scores);")
        for k, lane in enumerate(LANES):
            _enter(shader, f"sort_key(scores.{lane})", f"4 * quad + {k}")
        shader.line("let best = winner(key, place);")
        shader.line("if (thread == 0) { store_best(row, chunk, vec4i(atomicLoad(&best_key), best, 0, 0)); }")
        return shader.finish()

    def choice(self, threads: int) -> Launch:
        shader, task, row = self._shader(threads, self.rows), self.task, {"row": self.rows}
        for text in (_WAIT, _SEARCH):
            shader.declare(text)
        shader.loader("load_seed", {}, lambda: [task.load(self.seed, ())])
        shader.loader("load_best", row | {"chunk": self.chunks, "part": 2}, lambda *at: [self.bests.load(at)])
        shader.loader(
            "load_scores",
            row | {"quad": self.quads},
            lambda row, quad: [self.penalised.load((row, 4 * quad + k)) for k in range(4)],
        )
        shader.storer("store", row, lambda row, value: [task.store((row,), value[0])], "i32", 1)
        with shader.shared_out("chunk", self.chunks):
            _enter(shader, "load_best(group, chunk, 0)", "load_best(group, chunk, 1)")
        shader.barrier()
        shader.line("var best = winner(key, place);")
        with shader.when("settings.x > 0.0"):
            shader.line("let peak = load_scores(group, best / 4)[best % 4];")
            shader.line(f"var widest = bitcast<u32>({_WIDEST_GAP} * settings.x);")
            with shader.when(f"settings.y > 0.0 && settings.y < {self.words}.0"):
                self._cut(shader, "1u", "u32(settings.y)")
            with shader.when("settings.z < 1.0"):
                self._weigh(shader)
                self._cut(shader, "u32({weight} * scale + 0.5)", "u32(ceil(settings.z * f32(total)))")
            self._draw(shader)
        shader.line("if (thread == 0) { store(group, best); }")
        return shader.finish()

    def _each_kept(self, shader: Shader, statement: str) -> None:
        """The statement may name a token's `{place}`, the `{bits}` of its gap, and its `{weight}`."""
        # Several loads are in flight at once, as one workgroup must read the whole row.
        turns = range(min(4, math.ceil(self.quads / shader.threads)))
        with shader.loop("first", self.quads, "thread", len(turns) * shader.threads):
            for i in turns:
                shader.line(f"let quad{i} = first + {i * shader.threads};")
                shader.line(f"let gaps{i} = peak - load_scores(group, min(quad{i}, {self.quads - 1}));")
            for i in turns:
                for k, lane in enumerate(LANES):
                    bits, weight = f"bitcast<u32>(gaps{i}.{lane})", f"exp(-gaps{i}.{lane} / settings.x)"
                    text = statement.format(place=f"4 * quad{i} + {k}", bits=bits, weight=weight)
                    shader.line(f"if (quad{i} < {self.quads} && {bits} <= widest) {{ {text} }}")

    def _weigh(self, shader: Shader) -> None:
        """Define the `scale` at which the weights add up to at most 2^31."""
        unit = float(2**31 // power_of_two(self.words))
        shader.line("if (thread == 0) { atomicStore(&mass, 0u); }", "var sum = 0.0;")
        shader.barrier()
        self._each_kept(shader, "sum += {weight};")
        shader.line(f"atomicAdd(&mass, u32(ceil(sum * {unit})));")
        shader.barrier()
        shader.line(f"let scale = 2147483648.0 / (f32(atomicLoad(&mass)) / {unit});")

    def _cut(self, shader: Shader, amount: str, wanted: str) -> None:
        """Narrow `widest` to the gap at which the tokens' amounts reach what is wanted of their `total`."""
        shader.line("var prefix = 0u;")
        with shader.loop("digit", 3):
            shader.line(f"let shift = u32({2 * _DIGIT} - {_DIGIT} * digit);")
            with shader.shared_out("bin", _BINS):
                shader.line("atomicStore(&bins[bin], 0u);")
            shader.barrier()
            place = f"let bin = ({{bits}} >> shift) - (prefix << {_DIGIT}u);"
            self._each_kept(shader, f"{place} if (bin < {_BINS}u) {{{{ atomicAdd(&bins[bin], {amount}); }}}}")
            shader.barrier()
            with shader.shared_out("run", _BINS // _RUN):
                shader.line("var part = 0u;")
                with shader.loop("i", _RUN):
                    shader.line(f"part += atomicLoad(&bins[run * {_RUN} + (i + run) % {_RUN}]);")
                shader.line("runs[run] = part;")
            shader.barrier()
            with shader.when("thread == 0"):
                with shader.when("digit == 0"):
                    shader.line("var total = 0u;")
                    with shader.loop("run", _BINS // _RUN):
                        shader.line("total += runs[run];")
                    shader.line(f"found.y = max(min({wanted}, total), 1u);")
                shader.line("found = search(found.y);")
            shader.barrier()
            shader.line(f"prefix = (prefix << {_DIGIT}u) + found.x;")
        shader.line("widest = min(widest, prefix);")

    def _draw(self, shader: Shader) -> None:
        shader.barrier()
        shader.line("if (thread == 0) { reset_contest(); }", "key = -1;", "place = best;")
        shader.line(f"let stream = mixed(load_seed() + mixed(u32({shader.text(self.history.shape[0])})));")
        bits = f"mixed(mixed(u32(group * {self.words} + {{place}})) + stream)"
        speed = f"let speed = bitcast<i32>({{weight}} / waiting_time({bits}));"
        self._each_kept(shader, speed + " if (speed > key) {{ key = speed; place = {place}; }}")
        shader.barrier()
        shader.line("best = winner(key, place);")


def _enter(shader: Shader, key: str, place: str) -> None:
    with shader.block():
        shader.line(f"let entry = vec2i({key}, {place});", "if (entry.x > key) { key = entry.x; place = entry.y; }")


@kernel(ir.Pick)
def pick(node: Node, target: Target) -> list[Candidate]:
    threads = min(max(power_of_two(int(node.inputs[0].shape[1]) // 16), 64), target.workgroup_threads, 1024)

    def build(task: Task) -> list[Launch]:
        return [(picking := _Kernel(task)).survey(), picking.choice(threads)]

    return [Candidate("pick", build, 3 + plain_cost(node, target, 1))]
