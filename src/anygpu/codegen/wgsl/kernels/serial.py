"""Products, windows and reductions in 64 bits: a thread takes the terms of one element in turn."""

import contextlib
import functools

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.terms import TERMS
from anygpu.codegen.wgsl import Launch, Shader, Write, literal
from anygpu.codegen.wgsl.kernels.registry import Candidate
from anygpu.errors import UnsupportedError, quoted
from anygpu.graph import Node
from anygpu.graph.dtypes import kind_of
from anygpu.graph.expr import SCALARS, Dim, Expr, apply, ceil_div, product, typical, unravel

_THREADS = 64
# Some software drivers end a shader's loops after 65,535 turns in all.
_MOST_SOFTWARE_TURNS = 30_000


def serial(node: Node, target: Target) -> list[Candidate]:
    def build(task: Task) -> list[Launch]:
        (_, reduction), kind = TERMS[type(node.primitive)](task), kind_of(node.dtype)
        if target.is_software and (turns := typical(product(reduction.loops.values()))) > _MOST_SOFTWARE_TURNS:
            subject = f"node {quoted((node.sources or (node.primitive.name,))[-1])}"
            raise UnsupportedError(f"{subject} has {turns:,} terms in {node.dtype}, too many for a software adapter.")

        def term(i: Dim, *counters: Dim) -> list[Expr]:
            (factors,) = reduction.terms(unravel(i, node.shape), *counters)
            return [functools.reduce(functools.partial(apply, "multiply"), factors)]

        def store(i: Dim, lanes: list[Expr]) -> list[Write]:
            return [task.store(unravel(i, node.shape), reduction.finish(lanes[0]))]

        join = SCALARS[reduction.function].template(kind)
        assert join is not None
        shader = Shader(_THREADS, ceil_div(node.size, _THREADS))
        shader.loader("term_at", {"i": node.size, **reduction.loops}, term)
        shader.storer("store", {"i": node.size}, store, kind, 1)
        shader.line(f"let i = group * {_THREADS} + thread;", f"var total = {literal(reduction.start, kind)};")
        with shader.when(f"i < {shader.text(node.size)}"):
            with contextlib.ExitStack() as loops:
                for name, limit in reduction.loops.items():
                    loops.enter_context(shader.loop(name, limit))
                shader.line(f"let term = term_at(i, {', '.join(reduction.loops)});")
                shader.line(f"total = {join.format('total', 'term', kind=kind)};")
            shader.line("store(i, total);")
        return [shader.finish()]

    return [Candidate(f"{node.primitive.name}: in 64 bits", build)]
