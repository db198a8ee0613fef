"""Bitonic selection: a network in workgroup memory cuts each chunk to its best k, sorted."""

import functools

from anygpu.codegen.task import power_of_two
from anygpu.codegen.wgsl import Launch, Shader
from anygpu.codegen.wgsl.kernels.sort_stage import Flow, Problem, Stage
from anygpu.graph.expr import ceil_div

_THREADS = 256

_ORDER = """fn order(i: i32, j: i32) {
    let a = pairs[i];
    let b = pairs[j];
    if (better(b, a)) {
        pairs[i] = b;
        pairs[j] = a;
    }
}"""


def stage(problem: Problem, length: int, largest_chunk: int) -> Stage:
    chunk = max(min(power_of_two(length), largest_chunk), 2)
    # Short chunks share a workgroup, so that every thread has a comparison to make.
    held = max(chunk, 2 * _THREADS)
    levels = min(power_of_two(problem.k), chunk).bit_length() - 1
    sorting, halving = levels * (levels + 1) // 2, (chunk.bit_length() - 1 - levels) * (levels + 1)
    workgroups = -(-problem.rows * -(-length // chunk) * chunk // held)
    waiting = held / _THREADS * 0.3 + (sorting * held / (2 * _THREADS) + halving) * 0.04
    instructions = held * (40 + 15 * (sorting + min(halving, levels + 2))) + halving * _THREADS * 8
    time = problem.estimate(workgroups, _THREADS, waiting, instructions)
    build = functools.partial(_build, chunk, held)
    return Stage(f"chunks of {chunk}", problem.left(length, chunk), min(chunk, problem.k), time, build)


def _build(chunk: int, held: int, flow: Flow) -> list[Launch]:
    parts, sharing = -(-flow.length // chunk), held // chunk
    run, kept = min(power_of_two(flow.k), chunk), min(flow.k, chunk)
    shader = Shader(_THREADS, ceil_div(flow.rows * parts, sharing))
    flow.loader(shader, parts * chunk)
    flow.storer(shader, parts * kept)
    shader.shared("pairs", "vec2i", held)
    shader.declare(_ORDER)
    shader.line(f"let first = group * {sharing};")
    shader.line(f"let present = min({shader.text(flow.rows * parts)} - first, {sharing});")
    with shader.loop("i", held, "thread", _THREADS):
        shader.split("i", {"own": sharing, "place": chunk})
        shader.split("first + min(own, present - 1)", {"row": flow.rows, "part": parts})
        shader.line(f"pairs[i] = load(row, part * {chunk} + place).xy;")

    def compare(comparisons: str, first: str, partner: str) -> None:
        shader.barrier()
        with shader.loop("c", comparisons, "thread", _THREADS):
            shader.line(f"let i = {first};", f"order(i, i ^ ({partner}));")

    def tidy(start: str, comparisons: str, spread: str) -> None:
        """Finish sorting bitonic runs. `spread` moves a run to where it lives."""
        with shader.block(f"for (var gap = {start}; gap > 0; gap >>= 1u)"):
            compare(comparisons, f"2 * c - (c & (gap - 1)){spread}", "gap")

    with shader.block(f"for (var half = 1; half < {run}; half <<= 1u)"):
        compare(f"{held // 2}", "2 * c - (c & (half - 1))", "2 * half - 1")
        tidy("half >> 1u", f"{held // 2}", "")
    # The better of one sorted run and the mirror of another is bitonic, and holds the best of both.
    with shader.block(f"for (var span = {run}; span < {chunk}; span <<= 1u)"):
        shader.line(f"let runs = {held // 2} / span;")
        compare(f"runs * {run}", f"(c / {run}) * 2 * span + (c & {run - 1})", f"span + {run - 1}")
        if run > 1:
            tidy(f"{run // 2}", f"runs * {run // 2}", f" + (c / {run // 2}) * (2 * span - {run})")
    shader.barrier()
    with shader.loop("i", f"present * {kept}", "thread", _THREADS):
        shader.split("i", {"own": sharing, "place": kept})
        shader.split("first + own", {"row": flow.rows, "part": parts})
        shader.line(f"store(row, part * {kept} + place, pairs[own * {chunk} + place].xyxy);")
    return [shader.finish()]
