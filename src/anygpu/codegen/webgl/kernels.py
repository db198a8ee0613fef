"""The kernels of WebGL. Each is one draw, in which a fragment computes one texel of every layer of the result.

Elements that read the same texel share its fetch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from anygpu.codegen.arguments import Arguments
from anygpu.codegen.task import Group, Task, stored_dtype
from anygpu.codegen.webgl.printer import Sum, fragment_shader
from anygpu.codegen.webgl.texture import Layout, Texture
from anygpu.codegen.wgsl import Launch, Storage
from anygpu.codegen.wgsl.kernels import TERMS
from anygpu.graph import Node, Primitive
from anygpu.graph.dtypes import is_wide, kind_of
from anygpu.graph.expr import Dim, Expr, Shape, as_expr, at_most, const, intern, same, unravel, variable


class DrawTask(Task):
    def __init__(self, group: Group, layout_of: Callable[[Node], Layout], arguments: Arguments) -> None:
        super().__init__(group, {}, arguments)
        self.destination, self._layout_of = group.destination, layout_of

    def texture(self, node: Node) -> Texture:
        found = self._storage(node)
        assert isinstance(found, Texture)
        return found

    def _storage(self, node: Node) -> Storage:
        if not isinstance(self._storages.get(node), Texture):
            self._storages[node] = Texture(node, node.shape, node.dtype, stored_dtype(node), self._layout_of(node))
        return self._storages[node]


class DrawLoop(NamedTuple):
    """A kernel that repeats a `body` of draws, between a `first` and a `last`."""

    name: str
    first: Launch
    trips: Dim
    body: Sequence[Launch]
    last: Launch


LOOPS: dict[type[Primitive], Callable[[DrawTask], DrawLoop]] = {}


def has_draw(node: Node) -> bool:
    return type(node.primitive) in TERMS or type(node.primitive) in LOOPS


def draw(task: DrawTask, is_heavy: bool) -> tuple[str, Launch]:
    """A kernel's name, and its shader."""
    name, reduction = TERMS[type(task.node.primitive)](task) if is_heavy else ("pointwise", None)
    kind = kind_of(task.node.dtype)
    sums: list[Sum] = []

    def element(index: Shape) -> Expr:
        if reduction is None:
            return task.store(index, task.load(task.node, index)).value
        total = intern("value", kind, payload=f"sum{len(sums)}")
        terms = reduction.terms(index, *(variable(name, limit) for name, limit in reduction.loops.items()))
        sums.append(Sum(total, const(reduction.start, kind), reduction.function, terms))
        return task.store(index, reduction.finish(total)).value

    return name, result_shader(task, element, reduction.loops if reduction else {}, sums)


def result_shader(
    task: DrawTask, element: Callable[[Shape], Expr], loops: Mapping[str, Dim] | None = None, sums: Sequence[Sum] = ()
) -> Launch:
    """The draw that writes each `element` of a kernel's result. Asking for one may add to the `sums`."""
    target = task.texture(task.destination)
    place = dict(zip(("outer", "line", "quad"), target.layout.grid))
    words: list[Expr] = []
    for index in _indices(target.layout, [variable(name, limit) for name, limit in place.items()]):
        if index is None:
            words.append(const(0, "u32"))
        elif not is_wide(target.dtype):
            words.append(element(index))
        elif same(index[-1], 0):
            value = element(index[:-1])
            words += [intern("lane", "u32", (value, as_expr(word))) for word in range(2)]
    return fragment_shader(target, place, loops or {}, sums, words)


def _indices(layout: Layout, place: Sequence[Dim]) -> list[Shape | None]:
    """The element of each word that a fragment writes, or None where that is padding for certain.

    Other padding is computed like the rest, from whatever lies beyond the operands' ends.
    """
    (outer, line, quad), (_, rows, columns), shape = place, layout.folded, layout.shape
    indices: list[Shape | None] = []
    for row in (line * layout.layers + layer for layer in range(layout.layers)):
        for column in (4 * quad + lane for lane in range(4)):
            if at_most(rows, row) or at_most(columns, column):
                indices.append(None)
            elif layout.is_flat:
                indices.append(unravel(column, shape))
            else:
                indices.append((*unravel(outer, shape[:-2]), row, column)[-len(shape) :])
    return indices
