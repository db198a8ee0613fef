"""Top-k and sorting along the last axis, on (key, index) pairs in which a larger key is better.

Each workgroup reduces a chunk to its best k with a bitonic network. That repeats while it shrinks the row; for a
large k, sorted runs are merged by rank instead. Padding is marked by its index, since every key is a possible value.
"""

import functools
from collections.abc import Callable

from anygpu.dtypes import INT32, INT32_MAX, INT32_MIN
from anygpu.expr import Dim, Expr, apply, as_expr, clamp_index, const, convert, intern, less, product, unravel
from anygpu.ir import Node
from anygpu.kernels.task import Candidate, Task, power_of_two
from anygpu.shader import Launch, Shader, Storage, Write
from anygpu.target import Target

# Gives (key, index) at a place in a row, and takes them.
_Read = Callable[[Dim, Dim], tuple[Expr, Expr]]
_Store = Callable[[Dim, Dim, Expr, Expr], list[Write]]

_BETTER = """fn better(a: vec2i, b: vec2i) -> bool {
    return a.x > b.x || (a.x == b.x && a.y < b.y);
}"""


def sort_key(value: Expr) -> Expr:
    """A signed integer that sorts as the value does."""
    if value.kind == "f32":
        return intern("call", "i32", (value,), "sort_key")
    return apply("xor", convert(value, "i32"), const(INT32_MIN, "i32")) if value.kind == "u32" else value


def argsort(node: Node, target: Target) -> list[Candidate]:
    chunks = [size for size in (1024, 2048, 256) if 8 * size <= target.workgroup_bytes]
    if power_of_two(int(node.shape[-1])) > 128:
        chunks.sort(reverse=True)
    return [Candidate(f"bitonic top-k: chunks of {size}", functools.partial(_build, size)) for size in chunks]


def _build(largest_chunk: int, task: Task) -> list[Launch]:
    node, x = task.node, task.node.inputs[0]
    rows, length, k = product(x.shape[:-1]), int(x.shape[-1]), int(node.shape[-1])

    def first_read(row: Dim, place: Dim) -> tuple[Expr, Expr]:
        key = sort_key(task.load(x, (*unravel(row, x.shape[:-1]), place)))
        return key if node.attrs["largest"] else apply("not", key), as_expr(place)

    def last_store(row: Dim, place: Dim, key: Expr, index: Expr) -> list[Write]:
        return [task.store((*unravel(row, x.shape[:-1]), clamp_index(place, k)), index, less(place, k))]

    launches: list[Launch] = []
    read: _Read = first_read
    run = 0
    while True:
        by_network = run == 0 or 4 * run <= largest_chunk
        chunk = max(min(power_of_two(length), largest_chunk), 2) if by_network else 2 * run
        kept, count = min(power_of_two(k), chunk), -(-length // chunk)
        pairs = task.scratch((rows, count * kept, 2), INT32) if count > 1 else None
        store = last_store if pairs is None else functools.partial(_store_pair, pairs)
        launches.append((_select if by_network else _merge)(rows, length, chunk, kept, read, store))
        if pairs is None:
            return launches
        read, length, run = functools.partial(_read_pair, pairs), count * kept, kept


def _read_pair(pairs: Storage, row: Dim, place: Dim) -> tuple[Expr, Expr]:
    return pairs.load((row, place, 0)), pairs.load((row, place, 1))


def _store_pair(pairs: Storage, row: Dim, place: Dim, key: Expr, index: Expr) -> list[Write]:
    return [Write(pairs, (row, place, 0), key), Write(pairs, (row, place, 1), index)]


def _hooks(shader: Shader, rows: Dim, length: int, chunk: int, kept: int, read: _Read, store: _Store) -> None:
    count = -(-length // chunk)

    def load(row: Dim, place: Dim) -> list[Expr]:
        pair, padding = read(row, clamp_index(place, length)), (INT32_MIN, INT32_MAX)
        return [apply("where", less(place, length), real, const(fill, "i32")) for real, fill in zip(pair, padding)] * 2

    shader.declare(_BETTER)
    shader.loader("load", {"row": rows, "place": count * chunk}, load)
    shader.storer("store", {"row": rows, "place": count * kept}, lambda row, at, v: store(row, at, *v[:2]), "i32")


def _select(rows: Dim, length: int, chunk: int, kept: int, read: _Read, store: _Store) -> Launch:
    count = -(-length // chunk)
    shader = Shader(min(chunk // 2, 256), rows * count)
    _hooks(shader, rows, length, chunk, kept, read, store)
    shader.shared("pairs", "vec2i", chunk)
    shader.declare(
        """fn order(i: i32, j: i32) {
    let a = pairs[i];
    let b = pairs[j];
    if (better(b, a)) {
        pairs[i] = b;
        pairs[j] = a;
    }
}"""
    )
    shader.split("group", {"row": rows, "part": count})
    with shader.loop("i", chunk, "thread", shader.threads):
        shader.line(f"pairs[i] = load(row, part * {chunk} + i).xy;")

    def compare(comparisons: str, first: str, partner: str) -> None:
        shader.barrier()
        with shader.loop("c", comparisons, "thread", shader.threads):
            shader.line(f"let i = {first};", f"order(i, i ^ ({partner}));")

    def tidy(start: str, comparisons: str, spread: str) -> None:
        """Finish sorting bitonic runs. `spread` moves a run of `kept` to where it lives."""
        with shader.block(f"for (var gap = {start}; gap > 0; gap >>= 1u)"):
            compare(comparisons, f"2 * c - (c & (gap - 1)){spread}", "gap")

    with shader.block(f"for (var half = 1; half < {kept}; half <<= 1u)"):
        compare(f"{chunk // 2}", "2 * c - (c & (half - 1))", "2 * half - 1")
        tidy("half >> 1u", f"{chunk // 2}", "")
    # The better of one sorted run and the mirror of another is bitonic, and holds the best of both.
    with shader.block(f"for (var span = {kept}; span < {chunk}; span <<= 1u)"):
        shader.line(f"let runs = {chunk // 2} / span;")
        compare(f"runs * {kept}", f"(c / {kept}) * 2 * span + (c & {kept - 1})", f"span + {kept - 1}")
        if kept > 1:
            tidy(f"{kept // 2}", f"runs * {kept // 2}", f" + (c / {kept // 2}) * (2 * span - {kept})")
    shader.barrier()
    with shader.loop("i", kept, "thread", shader.threads):
        shader.line(f"store(row, part * {kept} + i, pairs[i].xyxy);")
    return shader.finish()


def _merge(rows: Dim, length: int, chunk: int, kept: int, read: _Read, store: _Store) -> Launch:
    """An element's place in two merged runs is its own, plus the number of better ones in the other run."""
    count, run, threads = -(-length // chunk), chunk // 2, 128
    shader = Shader(threads, rows * count * (chunk // threads))
    _hooks(shader, rows, length, chunk, kept, read, store)
    shader.line(f"let item = group * {threads} + thread;")
    shader.split("item", {"row": rows, "part": count, "side": 2, "own": run})
    shader.line(f"let pair = load(row, part * {chunk} + side * {run} + own);")
    shader.line(f"let other = part * {chunk} + (1 - side) * {run};", "var low = 0;", f"var high = {run};")
    with shader.block("while (low < high)"):
        shader.line("let middle = (low + high) >> 1u;", "let rival = load(row, other + middle).xy;")
        # Only padding ties, and there the first run goes first.
        shader.line("let ahead = select(better(rival, pair.xy), !better(pair.xy, rival), side == 1);")
        shader.line("if (ahead) { low = middle + 1; } else { high = middle; }")
    shader.line(f"if (own + low < {kept}) {{ store(row, part * {kept} + own + low, pair); }}")
    return shader.finish()
