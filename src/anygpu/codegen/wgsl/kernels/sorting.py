"""Top-k and sorting along the last axis. A candidate is a chain of stages, which ends with one sorted run of k.

Candidates differ in their first stage, which reads the whole input. The estimates choose the stages after it.
"""

import functools
from collections.abc import Iterator

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Storage, Write
from anygpu.codegen.wgsl.kernels import sort_bitonic, sort_filter, sort_merge, sort_radix
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.codegen.wgsl.kernels.sort_stage import Flow, Problem, Read, Stage
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32, INT32_MIN
from anygpu.graph.expr import Dim, Expr, apply, as_expr, const, convert, intern, product, typical, unravel

_Chain = tuple[Stage, ...]

# The most candidates that one family offers.
_VARIANTS = 5


def sort_key(value: Expr) -> Expr:
    """A signed integer that sorts as the value does."""
    if value.kind == "f32":
        return intern("call", "i32", (value,), "sort_key")
    return apply("xor", convert(value, "i32"), const(INT32_MIN, "i32")) if value.kind == "u32" else value


@kernel(ir.Argsort)
def argsort(node: Node, target: Target) -> list[Candidate]:
    *rows, length = node.inputs[0].shape
    problem = Problem(typical(product(rows)), int(node.shape[-1]), target)
    chains: dict[str, _Chain] = {}
    for family, stages in (("filtered top-k", _filters), ("bitonic top-k", _networks), ("radix select", _radixes)):
        found = {f"{family}: {first.name}": _completed(problem, first) for first in stages(problem, int(length))}
        chains |= sorted(found.items(), key=lambda item: _time(item[1]))[:_VARIANTS]
    ranked = sorted(chains, key=lambda name: _time(chains[name]))
    return [Candidate(name, functools.partial(build, chains[name])) for name in ranked]


def _filters(problem: Problem, length: int) -> Iterator[Stage]:
    for threads in (32, 64, 128, 256):
        if sort_filter.least_threads(problem.k) <= threads <= min(length, problem.target.workgroup_threads):
            for turns in (8, 16, 32, 64, sort_filter.MOST_TURNS):
                yield sort_filter.stage(problem, length, threads, turns)


def _networks(problem: Problem, length: int) -> Iterator[Stage]:
    for chunk in (256, 1024, 2048):
        if 8 * chunk <= problem.target.workgroup_bytes:
            yield sort_bitonic.stage(problem, length, chunk)


def _radixes(problem: Problem, length: int) -> Iterator[Stage]:
    for parts in (1, 4, 8, 32, 64, 128, 256):
        if problem.k < length <= parts * sort_radix.LONGEST_PART:
            yield sort_radix.stage(problem, length, parts)


def _time(chain: _Chain) -> float:
    return sum(stage.microseconds for stage in chain)


def _completed(problem: Problem, first: Stage) -> _Chain:
    return (first, *_rest(problem, first.left, first.run))


@functools.lru_cache(4096)
def _rest(problem: Problem, length: int, run: int) -> _Chain:
    """The cheapest way on from sorted runs. Each stage must shorten the row well or lengthen the runs, so it ends."""
    if length <= run:
        return ()
    stages = [*_filters(problem, length), *_networks(problem, length)]
    stages = [stage for stage in stages if stage.run > run or 4 * stage.left <= length or stage.left <= stage.run]
    if run >= 32:
        stages += [sort_merge.direct(problem, length, run, ways) for ways in (2, 4, 8, 16)]
        stages.append(sort_merge.tiled(problem, length, run))
    return min((_completed(problem, stage) for stage in stages), key=_time)


def build(chain: _Chain, task: Task) -> list[Launch]:
    node, x = task.node, task.node.inputs[0]
    rows, length, k = product(x.shape[:-1]), int(x.shape[-1]), int(node.shape[-1])

    def first_read(row: Dim, place: Dim) -> tuple[Expr, Expr]:
        key = sort_key(task.load(x, (*unravel(row, x.shape[:-1]), place)))
        return key if ir.Argsort.of(node).largest else apply("not", key), as_expr(place)

    def last_store(row: Dim, place: Dim, key: Expr, index: Expr, when: Expr) -> list[Write]:
        return [task.store((*unravel(row, x.shape[:-1]), place), index, when)]

    launches: list[Launch] = []
    read: Read = first_read
    for stage in chain[:-1]:
        pairs = task.scratch((rows, stage.left, 2), INT32)
        launches += stage.build(Flow(task, rows, k, length, stage.left, read, functools.partial(_store_pair, pairs)))
        read, length = functools.partial(_read_pair, pairs), stage.left
    return launches + chain[-1].build(Flow(task, rows, k, length, k, read, last_store))


def _read_pair(pairs: Storage, row: Dim, place: Dim) -> tuple[Expr, Expr]:
    return pairs.load((row, place, 0)), pairs.load((row, place, 1))


def _store_pair(pairs: Storage, row: Dim, place: Dim, key: Expr, index: Expr, when: Expr) -> list[Write]:
    return [Write(pairs, (row, place, 0), key, when), Write(pairs, (row, place, 1), index, when)]
