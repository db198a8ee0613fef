"""Merges sorted runs by rank: a pair's place is the number of better ones in all the runs, found by binary search.

Searching many runs at once saves launches. Where there are too many pairs for that, a workgroup finds the stretches of
two runs that make one tile of the result, and searches only those, in its own memory.
"""

import functools

from anygpu.codegen.wgsl import Launch, Shader
from anygpu.codegen.wgsl.kernels.sort_stage import Flow, Problem, Stage
from anygpu.graph.expr import ceil_div

_THREADS = 128
_TILE = 1024


def direct(problem: Problem, length: int, run: int, most_ways: int) -> Stage:
    ways = min(-(-length // run), most_ways)
    steps, workgroups = run.bit_length(), -(-problem.rows * length // _THREADS)
    time = problem.estimate(workgroups, _THREADS, 0.6 + 0.2 * steps, _THREADS * (40 + 20 * steps * (ways - 1)))
    build = functools.partial(_direct, run, ways)
    return Stage(f"{ways} ways", problem.left(length, ways * run), min(ways * run, problem.k), time, build)


def tiled(problem: Problem, length: int, run: int) -> Stage:
    kept = min(2 * run, problem.k)
    workgroups = problem.rows * -(-length // (2 * run)) * -(-kept // _TILE)
    time = problem.estimate(workgroups, _THREADS, 4 + 0.25 * run.bit_length(), 150 * _TILE)
    return Stage("tiles", problem.left(length, 2 * run), kept, time, functools.partial(_tiled, run))


def _direct(run: int, ways: int, flow: Flow) -> list[Launch]:
    chunk = ways * run
    parts, kept = -(-flow.length // chunk), min(chunk, flow.k)
    shader = Shader(_THREADS, ceil_div(flow.rows * flow.length, _THREADS))
    flow.loader(shader, parts * chunk)
    flow.storer(shader, parts * kept)
    shader.declare(
        f"""fn advance(row: i32, start: i32, ahead: i32, stride: i32, pair: vec2i) -> i32 {{
    let further = min(ahead + stride, {run});
    return select(ahead, further, better(load(row, start + further - 1).xy, pair));
}}"""
    )
    shader.line(f"let item = group * {_THREADS} + thread;")
    shader.line(f"if (item >= {shader.text(flow.rows * flow.length)}) {{ return; }}")
    shader.split("item", {"row": flow.rows, "place": flow.length})
    shader.split("place", {"part": parts, "side": ways, "own": run})
    shader.line("let pair = load(row, place).xy;")
    others = range(1, ways)
    for other in others:
        shader.line(f"let start{other} = part * {chunk} + (side + {other}) % {ways} * {run};", f"var ahead{other} = 0;")
    # The searches go in step, so that their loads overlap.
    with shader.block(f"for (var stride = {1 << (run.bit_length() - 1)}; stride > 0; stride >>= 1u)"):
        shader.line(*(f"ahead{other} = advance(row, start{other}, ahead{other}, stride, pair);" for other in others))
    shader.line(f"let rank = own + {' + '.join(f'ahead{other}' for other in others)};")
    shader.line(f"if (rank < {kept}) {{ store(row, part * {kept} + rank, pair.xyxy); }}")
    return [shader.finish()]


def _tiled(run: int, flow: Flow) -> list[Launch]:
    parts, kept = -(-flow.length // (2 * run)), min(2 * run, flow.k)
    tiles = -(-kept // _TILE)
    shader = Shader(_THREADS, flow.rows * parts * tiles)
    flow.loader(shader, parts * 2 * run)
    flow.storer(shader, parts * kept)
    shader.shared("pairs", "vec2i", _TILE)
    shader.shared("cuts", "i32", 2)
    shader.split("group", {"row": flow.rows, "part": parts, "tile": tiles})
    shader.line(f"let start = part * {2 * run};", f"let done = tile * {_TILE};")
    shader.line(f"let size = min({kept} - done, {_TILE});")
    # At each end of the tile, how many of the pairs so far come from the first run.
    with shader.when("thread < 2"):
        shader.line("let end = done + thread * size;", f"var low = max(end - {run}, 0);")
        shader.line(f"var high = min(end, {run});")
        with shader.block("while (low < high)"):
            shader.line("let middle = (low + high) >> 1u;", "let own = load(row, start + middle).xy;")
            shader.line(f"let rival = load(row, start + {run - 1} + end - middle).xy;")
            shader.line("if (better(rival, own)) { high = middle; } else { low = middle + 1; }")
        shader.line("cuts[thread] = low;")
    shader.barrier()
    shader.line("let cut = cuts[0];", "let firsts = cuts[1] - cut;")
    with shader.loop("i", _TILE, "thread", _THREADS):
        shader.line("let at = min(i, size - 1);")
        shader.line(f"pairs[i] = load(row, start + at + select({run} + done - cut - firsts, cut, at < firsts)).xy;")
    shader.barrier()
    with shader.loop("i", "size", "thread", _THREADS):
        shader.line("let pair = pairs[i];", "var low = select(0, firsts, i < firsts);")
        shader.line("var high = select(firsts, size, i < firsts);")
        with shader.block("while (low < high)"):
            shader.line("let middle = (low + high) >> 1u;")
            shader.line("if (better(pairs[middle], pair)) { low = middle + 1; } else { high = middle; }")
        # Padding ties with padding, but it all ranks past the row's end.
        shader.line(f"store(row, part * {kept} + done + i + low - firsts, pair.xyxy);")
    return [shader.finish()]
