"""What all draws share. A kernel says what one element is, and elements that share a texel share its fetch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from anygpu.dtypes import kind_of
from anygpu.expr import Dim, Expr, Shape, at_most, const, intern, unravel, variable
from anygpu.ir import Node
from anygpu.kernels.task import Group, Task, stored_dtype
from anygpu.shader import Launch, Storage
from anygpu.shader.glsl import Sum, fragment_shader
from anygpu.shader.texture import Layout, Texture

Terms = list[tuple[Expr, ...]]


class DrawTask(Task):
    def __init__(self, group: Group, layout_of: Callable[[Node], Layout]) -> None:
        super().__init__(group, {})
        self.destination, self._layout_of = group.destination, layout_of

    def texture(self, node: Node) -> Texture:
        found = self._storage(node)
        assert isinstance(found, Texture)
        return found

    def _storage(self, node: Node) -> Storage:
        if node not in self._storages:
            self._storages[node] = Texture(node, node.shape, node.dtype, stored_dtype(node), self._layout_of(node))
        return self._storages[node]


@dataclass(frozen=True)
class Reduction:
    """An element joins `terms(index, *counters)` over the loops, and `finish` is then applied to it."""

    terms: Callable[..., Terms]
    loops: Mapping[str, Dim] = field(default_factory=dict)
    function: str = "add"
    start: float = 0
    finish: Callable[[Expr], Expr] = lambda value: value


def launch(task: DrawTask, reduction: Reduction | None) -> Launch:
    """Without a reduction, the root is only read."""
    target, kind = task.texture(task.destination), kind_of(task.node.dtype)
    place = dict(zip(("outer", "line", "quad"), target.layout.grid))
    sums: list[Sum] = []
    words: list[Expr] = []
    for index in _indices(target.layout, [variable(name, limit) for name, limit in place.items()]):
        if index is None:
            words.append(const(0, "u32"))
        elif reduction is None:
            words.append(task.store(index, task.load(task.node, index)).value)
        else:
            total = intern("value", kind, payload=f"sum{len(sums)}")
            terms = reduction.terms(index, *(variable(name, limit) for name, limit in reduction.loops.items()))
            sums.append(Sum(total, const(reduction.start, kind), reduction.function, terms))
            words.append(task.store(index, reduction.finish(total)).value)
    return fragment_shader(target, place, reduction.loops if reduction else {}, sums, words)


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
