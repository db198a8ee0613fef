"""One thread for each element, or for four: elementwise arithmetic, views, gathers, resizes and scatters."""

import dataclasses
from collections.abc import Callable, Sequence

from anygpu.codegen import inline
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader, Write
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.graph import JOINS, Node, ir
from anygpu.graph.expr import Dim, Shape, ceil_div, divisible, product, unravel

_THREADS = 128


def each_element(shape: Sequence[Dim], write: Callable[[Shape], Write], vectors: bool = True) -> Launch:
    lanes = 4 if vectors and divisible(product(shape), 4) else 1
    return each_item(product(shape) // lanes, lambda i: [write(unravel(i * lanes + k, shape)) for k in range(lanes)])


def each_item(count: Dim, writes: Callable[[Dim], list[Write]]) -> Launch:
    shader = Shader(_THREADS, ceil_div(count, _THREADS))
    shader.storer("compute", {"i": count}, writes, None)
    shader.line(f"let i = group * {_THREADS} + thread;")
    with shader.when(f"i < {shader.text(count)}"):
        shader.line("compute(i);")
    return shader.finish()


def pointwise(node: Node, target: Target) -> list[Candidate]:
    def build(task: Task) -> list[Launch]:
        return [each_element(node.shape, lambda index: task.store(index, task.load(node, index)), not task.is_costly)]

    return [Candidate("pointwise", build)]


@kernel(ir.Scatter)
def scatter(node: Node, target: Target) -> list[Candidate]:
    """Copy, then write the updates over the copy. So a scatter has no epilogue."""
    data, updates, *indices = node.inputs
    merge = JOINS.get(ir.Scatter.of(node).kind)

    def build(task: Task) -> list[Launch]:
        def update(index: Shape) -> Write:
            position = inline.indexed_position(node, indices, index, task.load, task.check)
            write = task.store(position, task.load(updates, index))
            return dataclasses.replace(write, merge=merge)

        copy = each_element(node.shape, lambda index: task.store(index, task.load(data, index)))
        return [copy, each_element(updates.shape, update, vectors=merge is None)]

    return [Candidate("scatter", build)]
