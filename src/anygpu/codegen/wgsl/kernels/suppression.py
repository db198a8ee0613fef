"""Non-maximum suppression, with one workgroup for each row of boxes.

Each thread keeps a list of its boxes that are still in the running. In a round the workgroup agrees on the best, and
each thread drops what that one suppresses, so the lists shrink. They live in scratch memory, where a further launch
can take over if the rounds would make a thread loop too often.
"""

import math

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader, Storage, Write
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, ceil_div, product, typical, unravel

# Some versions of lavapipe silently stop a thread's loops after 65,535 trips in all.
_MOST_TRIPS = 60000

# An entry is (index, score), and an index of -1 stands for none.
_ENTRIES = """var<private> held: i32;
var<private> best: vec2f;

fn better(a: vec2f, b: vec2f) -> vec2f {
    return select(a, b, b.x >= 0.0 && (a.x < 0.0 || b.y > a.y || (b.y == a.y && b.x < a.x)));
}

fn start_list() {
    held = 0;
    best = vec2f(-1.0, 0.0);
}

fn offer(row: i32, thread: i32, entry: vec2f, least: f32) {
    if (entry.y > least && !is_nan(entry.y)) {
        held += 1;
        put(row, held, thread, entry.xyxy);
        best = better(best, entry);
    }
}

fn ordered(box: vec4f) -> vec4f {
    return vec4f(min(box.xy, box.zw), max(box.xy, box.zw));
}

fn area(box: vec4f) -> f32 {
    return max(box.z - box.x, 0.0) * max(box.w - box.y, 0.0);
}"""


@kernel(ir.Suppress)
def suppress(node: Node, target: Target) -> list[Candidate]:
    length, capacity = node.inputs[1].shape[-1], int(node.shape[-2]) - 1
    threads = 256 if typical(length) > 512 and target.workgroup_threads >= 256 else 64

    def build(task: Task) -> list[Launch]:
        most = length if isinstance(length, int) else _guarded_bound(length)
        trips_a_round = -(-most // threads) + 2
        rounds = max((_MOST_TRIPS - capacity // threads) // trips_a_round - 4, 1)
        needed = min(capacity, most)
        # Entry 0 of a list is what the next launch needs: its length, and the number of results.
        lists = task.scratch((product(node.shape[:-2]), ceil_div(length, threads) + 1, threads, 2))
        if 2 * needed <= rounds:
            return [_Writer(task, lists).at_once()]
        return [_Writer(task, lists).stage(rounds, done == 0) for done in range(0, needed, rounds)]

    return [Candidate(f"suppression: {threads} threads a row", build)]


def _guarded_bound(length: Dim) -> int:
    """The number of launches depends on the length, so a plan holds only up to a bound. Comparing records that."""
    bound = 16384
    while length > bound:
        bound *= 2
    return bound


class _Writer:
    """Writes one launch."""

    def __init__(self, task: Task, lists: Storage) -> None:
        self.node = task.node
        self.threads, self.capacity = int(lists.shape[2]), int(task.node.shape[-2]) - 1
        self.length = task.node.inputs[1].shape[-1]
        self.shader = Shader(self.threads, lists.shape[0])
        self._define_hooks(task, lists)
        self.shader.shared("entries", "vec2f", self.threads)
        self.shader.declare(_ENTRIES)
        self.shader.line("let row = group;", "let limits = settings();", "var least = limits.y;", "var count = 0;")

    def at_once(self) -> Launch:
        """Try with only the high scores first. If those fill the result, the others could not have changed it."""
        shader = self.shader
        self._collect()
        # The worst of the threads' best scores leaves each a handful of boxes.
        shader.line("best = vec2f(0.0, -select(least, best.y, held > 0));")
        self._agree("cut")
        shader.line("least = max(least, -cut.y);")
        with shader.loop("attempt", 2):
            self._collect()
            self._rounds(self.capacity)
            shader.line(f"if (count == {self.capacity} || attempt == 1 || !(-cut.y > limits.y)) {{ break; }}")
            shader.line("least = limits.y;", "count = 0;")
        return self._finish()

    def stage(self, rounds: int, is_first: bool) -> Launch:
        shader = self.shader
        if is_first:
            self._collect()
        else:
            shader.line("let saved = take(row, 0, thread).xy;", "start_list();")
            with shader.loop("slot", "i32(saved.x)"):
                shader.line("offer(row, thread, take(row, slot + 1, thread).xy, least);")
            shader.broadcast("done_before", "f32", "saved.y")
            shader.line("count = i32(done_before);")
        self._rounds(rounds)
        shader.line("put(row, 0, thread, vec4f(f32(held), f32(count), 0.0, 0.0));")
        return self._finish()

    def _define_hooks(self, task: Task, lists: Storage) -> None:
        shader, (boxes, scores, *settings) = self.shader, self.node.inputs
        rows, slots, *_ = lists.shape

        def batch(row: Dim) -> tuple[Dim, ...]:
            return tuple(unravel(row, scores.shape[:-1]))

        each_box, each_slot = {"row": rows, "i": self.length}, {"row": rows, "slot": slots, "thread": self.threads}
        shader.loader("corners", each_box, lambda row, i: [task.load(boxes, (*batch(row), i, k)) for k in range(4)])
        shader.loader("score", each_box, lambda row, i: [task.load(scores, (*batch(row), i))])
        shader.loader("settings", {}, lambda: [task.load(setting, ()) for setting in (*settings, settings[0])])
        shader.loader("take", each_slot, lambda *at: [lists.load((*at, k)) for k in range(2)] * 2)
        shader.storer("put", each_slot, lambda *at: [Write(lists, (*at[:3], k), at[3][k]) for k in range(2)], "f32")
        shader.storer(
            "store",
            {"row": rows, "place": self.capacity + 1},
            lambda row, place, entry: [task.store((*batch(row), place, k), entry[k]) for k in range(2)],
            "f32",
        )

    def _collect(self) -> None:
        self.shader.line("start_list();")
        with self.shader.loop("i", self.length, "thread", self.threads):
            self.shader.line("offer(row, thread, vec2f(f32(i), score(row, i)), least);")

    def _agree(self, name: str) -> None:
        """Define `name` as the best of every thread's `best`."""
        shader, side = self.shader, math.isqrt(self.threads)

        def best_of(stride: int) -> str:
            terms = [f"entries[thread + {place * stride}]" for place in range(side)]
            while len(terms) > 1:
                terms = [f"better({a}, {b})" for a, b in zip(terms[::2], terms[1::2])]
            return terms[0]

        shader.line("entries[thread] = best;", "workgroupBarrier();")
        shader.line(f"if (thread < {side}) {{ entries[thread] = {best_of(side)}; }}", "workgroupBarrier();")
        shader.line("var leading = best;", f"if (thread == 0) {{ leading = {best_of(1)}; }}")
        shader.broadcast(name, "vec2f", "leading")

    def _rounds(self, most: int) -> None:
        shader = self.shader
        with shader.block(f"for (var done = 0; done < {most} && count < {self.capacity}; done += 1)"):
            self._agree("winner")
            shader.line("if (winner.x < 0.0) { break; }", "if (thread == 0) { store(row, count, winner.xyxy); }")
            shader.line("count += 1;", "let chosen = ordered(corners(row, i32(winner.x)));")
            shader.line("let before = held;", "start_list();")
            with shader.loop("slot", "before"):
                self._compare()

    def _compare(self) -> None:
        shader = self.shader
        shader.line(
            "var entry = take(row, slot + 1, thread).xy;",
            "let box = ordered(corners(row, i32(entry.x)));",
            "let both = area(vec4f(max(box.xy, chosen.xy), min(box.zw, chosen.zw)));",
            "let either = area(box) + area(chosen) - both;",
            "let overlap = select(0.0, both / either, both > 0.0);",
        )
        # A GPU's division may miss an exact ratio, which the product then finds.
        shader.line("let at_limit = overlap == limits.x || (both > 0.0 && both == limits.x * either);")
        tie = "|| at_limit" if ir.Suppress.of(self.node).suppress_equal else "&& !at_limit"
        shader.line(f"let too_close = (overlap > limits.x) {tie};")
        if ir.Suppress.of(self.node).soft:
            shader.line("if (limits.z > 0.0 && both > 0.0) { entry.y *= exp(-0.5 / limits.z * overlap * overlap); }")
        shader.line("if (entry.x != winner.x && !too_close) { offer(row, thread, entry, least); }")

    def _finish(self) -> Launch:
        shader = self.shader
        with shader.loop("place", self.capacity, "count + thread", self.threads):
            shader.line("store(row, place, vec4f());")
        shader.line(f"if (thread == 0) {{ store(row, {self.capacity}, vec4f(f32(count), 0.0, 0.0, 0.0)); }}")
        return shader.finish()
