"""Selection for a small k, which sorts only the pairs that can win.

The k-th best of any subset of a chunk bounds its best k from below. The first subset is the threads' own best pairs,
which usually lets fewer than 1.5 k through. Those are pooled and ranked by counting. If they overflow the pool, the
pool is the next subset. Which pairs reach it first is a race, but that changes only the number of rounds.
"""

import functools

from anygpu.codegen.task import power_of_two
from anygpu.codegen.wgsl import Launch, Shader
from anygpu.codegen.wgsl.kernels.sort_stage import Flow, Problem, Stage

# The most pairs a thread takes. It also bounds the rounds, since each drops half a pool at least; the worst case
# then loops fewer than 65,535 times.
MOST_TURNS = 128
# Loads in flight in a thread.
_BATCH = 16


def least_threads(k: int) -> int:
    """The pool has a place for each thread."""
    return max(power_of_two(2 * k), 32)


def stage(problem: Problem, length: int, threads: int, most_turns: int) -> Stage:
    parts = -(-length // (threads * most_turns))
    turns = -(-length // (threads * parts))
    trips = -(-turns // _BATCH)
    batch = -(-turns // trips)
    chunk = threads * trips * batch
    ranked = least_threads(problem.k), max(1.3 * problem.k, 8)
    waiting = 0.8 + trips * (0.6 + 0.03 * batch) + 0.006 * sum(ranked)
    instructions = 35 * chunk + 100 * threads + sum(5 * count * max(count, 32) for count in ranked)
    time = problem.estimate(problem.rows * -(-length // chunk), threads, waiting, instructions)
    build = functools.partial(_build, threads, trips, batch)
    return Stage(f"{threads} threads by {trips * batch}", problem.left(length, chunk), problem.k, time, build)


def _build(threads: int, trips: int, batch: int, flow: Flow) -> list[Launch]:
    k, chunk, leaders = flow.k, threads * trips * batch, least_threads(flow.k)
    parts = -(-flow.length // chunk)
    shader = Shader(threads, flow.rows * parts)
    flow.loader(shader, parts * chunk)
    flow.storer(shader, parts * k)
    shader.shared("pool", "vec2i", threads)
    # One thread sets the bound for all. Metal's compiler may lose such a store, unless it is atomic.
    shader.shared("bound", "atomic<i32>", 2)
    shader.declare("var<workgroup> taken: atomic<i32>;")
    # Each turn rotates the threads by a hash, or data with a period would put all its winners in a few threads.
    shader.declare(
        f"""fn fetch(row: i32, start: i32, thread: i32, turn: i32) -> vec2i {{
    let spin = i32((u32(turn * turn) * 0x9e3779b9u) >> 24u);
    return load(row, start + turn * {threads} + ((thread + spin) & {threads - 1})).xy;
}}

fn best_of(a: vec2i, b: vec2i) -> vec2i {{
    return select(b, a, better(a, b));
}}

fn set_bound(pair: vec2i) {{
    atomicStore(&bound[0], pair.x);
    atomicStore(&bound[1], pair.y);
}}"""
    )
    fetches = [f"fetch(row, start, thread, turn + {i})" for i in range(batch)]
    shader.split("group", {"row": flow.rows, "part": parts})
    shader.line(f"let start = part * {chunk};", "var best = padding;")
    with shader.loop("turn", trips * batch, step=batch):
        shader.line(*(f"best = best_of(best, {fetch});" for fetch in fetches))
    shader.line("pool[thread] = best;", "if (thread == 0) { set_bound(padding); }")
    shader.barrier()
    if leaders < threads:
        # Ranking is quadratic, and a subset of 2 k bounds nearly as well as a larger one.
        with shader.when(f"thread < {leaders}"):
            for other in range(leaders, threads, leaders):
                shader.line(f"pool[thread] = best_of(pool[thread], pool[thread + {other}]);")
        shader.barrier()
    shader.line(f"var count = {leaders};", "var complete = false;")
    with shader.block("loop"):
        # At `pool[thread]`, that compiler might take the thread's own padding to be there still.
        shader.line("let own = pool[max(min(thread, count - 1), 0)];", f"var rank = {k};")
        with shader.when("thread < count && own.y != padding.y"):
            shader.line("rank = 0;")
            with shader.loop("i", "count", step=8):
                shader.line(*(f"rank += i32(better(pool[i + {j}], own));" for j in range(8)))
        with shader.when("complete"):
            shader.line(f"if (rank < {k}) {{ store(row, part * {k} + rank, own.xyxy); }}", "break;")
        # The next index makes the bound exclusive.
        shader.line(f"if (rank == {k - 1}) {{ set_bound(own + vec2i(0, 1)); }}")
        shader.line("if (thread == 0) { atomicStore(&taken, 0); }")
        shader.barrier()
        shader.line("pool[thread] = padding;", "let beaten = vec2i(atomicLoad(&bound[0]), atomicLoad(&bound[1]));")
        shader.barrier()
        with shader.when("better(best, beaten)"), shader.loop("turn", trips * batch, step=batch):
            # A mask keeps branches from between the loads.
            shader.line("var passed = 0u;")
            for i, fetch in enumerate(fetches):
                shader.line(f"passed |= select(0u, {1 << i}u, better({fetch}, beaten));")
            with shader.block("for (; passed != 0u; passed &= passed - 1u)"):
                shader.line("let slot = atomicAdd(&taken, 1);", f"if (slot >= {threads}) {{ break; }}")
                shader.line("pool[slot] = fetch(row, start, thread, turn + i32(firstTrailingBit(passed)));")
        shader.barrier()
        shader.broadcast("found", "i32", "atomicLoad(&taken)")
        shader.line(f"complete = found <= {threads};", f"count = min(found, {threads});")
    return [shader.finish()]
