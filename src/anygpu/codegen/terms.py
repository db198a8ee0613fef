"""Products, windows and reductions, each as loops over the terms of one element. No operand is ever stored.

These serve WebGL, and 64-bit types. Those have long code for each term, so their loops are not unrolled.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from anygpu.codegen.inline import broadcast_index, inside
from anygpu.codegen.task import Task, in_vectors
from anygpu.graph import JOINS, Node, Primitive, ir, neutral
from anygpu.graph.dtypes import is_wide
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    apply,
    as_expr,
    at_most,
    ceil_div,
    const,
    convert,
    divisible,
    less,
    same,
)

# The taps of a filter's row are unrolled up to here, so that neighbouring pixels share what they fetch.
_WIDEST = 11

Terms = list[tuple[Expr, ...]]


@dataclass(frozen=True)
class Reduction:
    """An element joins `terms(index, *counters)` over the loops, and `finish` is then applied to it.

    A term is the product of its factors.
    """

    terms: Callable[..., Terms]
    loops: Mapping[str, Dim] = field(default_factory=dict)
    function: str = "add"
    start: float = 0
    finish: Callable[[Expr], Expr] = lambda value: value


Family = Callable[[Task], tuple[str, Reduction]]
# Each gives a kernel's name and its terms.
TERMS: dict[type[Primitive], Family] = {}


def terms_of(primitive: type[Primitive]) -> Callable[[Family], Family]:
    return lambda family: TERMS.setdefault(primitive, family)


@terms_of(ir.Matmul)
def _matmul(task: Task) -> tuple[str, Reduction]:
    a, b = task.node.inputs
    weights, depth = in_vectors(b), a.shape[-1]

    def terms(index: Shape, turn: Dim) -> Terms:
        *batch, row, column = index
        return [
            (
                _unless(exists, task.load(a, broadcast_index((*batch, row, k), a))),
                _unless(exists, task.load(weights, broadcast_index((*batch, k, column), weights))),
            )
            for k, exists in _lanes(turn, depth, per_turn(b))
        ]

    return "matmul", Reduction(terms, {"k": ceil_div(depth, per_turn(b))})


@terms_of(ir.Conv)
def _convolution(task: Task) -> tuple[str, Reduction]:
    node, conv, w = task.node, ir.Conv.of(task.node), task.node.inputs[1]
    weights, window = in_vectors(w), TapLoops(node, [int(size) for size in w.shape[:-2]])

    def terms(index: Shape, *counters: Dim) -> Terms:
        found: Terms = []
        for tap in window.taps(counters):
            pixel = (index[0], *conv.position(index[1:-1], tap))
            found += channel_terms(task, weights, pixel, tap, _in_picture(node, pixel[1:]), index[-1], counters[-1])
        return found

    name = "depthwise" if conv.groups > 1 and w.shape[-2] == 1 else "direct"
    return name, Reduction(terms, {**window.loops, "k": ceil_div(w.shape[-2], per_turn(w))})


def channel_terms(task: Task, weights: Node, pixel: Shape, tap: Shape, exists: Expr, output: Dim, turn: Dim) -> Terms:
    """The terms of one turn's input channels at one tap."""
    (x, w), groups = task.node.inputs, ir.Convolution.of(task.node).groups
    first = output // (w.shape[-1] // groups) * w.shape[-2] if groups > 1 else 0
    return [
        (
            _unless(apply("and", exists, is_channel), task.load(x, (*pixel, first + channel))),
            _unless(is_channel, task.load(weights, (*tap, channel, output))),
        )
        for channel, is_channel in _lanes(turn, w.shape[-2], per_turn(w))
    ]


@terms_of(ir.Pool)
def _pool(task: Task) -> tuple[str, Reduction]:
    node, pool, (x,) = task.node, ir.Pool.of(task.node), task.node.inputs
    window, fill = TapLoops(node, pool.taps), neutral(pool.kind, node.dtype)

    def terms(index: Shape, *counters: Dim) -> Terms:
        pixels = [pool.position(index[1:-1], tap) for tap in window.taps(counters)]
        return [(_unless(inside(at, x.shape[1:]), task.load(x, (index[0], *at, index[-1])), fill),) for at in pixels]

    return "pool", Reduction(terms, window.loops, JOINS[pool.kind], fill)


@terms_of(ir.Reduce)
def _reduce(task: Task) -> tuple[str, Reduction]:
    node, reduce, (x,) = task.node, ir.Reduce.of(task.node), task.node.inputs
    *outer, inner = reduce.axes
    fill, lanes = neutral(reduce.kind, node.dtype), 1 if is_wide(node.dtype) else 4

    def terms(index: Shape, *counters: Dim) -> Terms:
        found: Terms = []
        for position, exists in _lanes(counters[-1], x.shape[inner], lanes):
            places = {**dict(zip(outer, counters)), inner: position}
            value = task.load(x, [places.get(axis, at) for axis, at in enumerate(index)])
            found.append((_unless(exists, value, fill),))
        return found

    def finish(total: Expr) -> Expr:
        count = as_expr(reduce.length(node))
        return apply("divide", total, convert(count, total.kind)) if reduce.kind == "mean" else total

    loops = {f"i{axis}": x.shape[axis] for axis in outer} | {"k": ceil_div(x.shape[inner], lanes)}
    return "reduce", Reduction(terms, loops, JOINS[reduce.kind], fill, finish)


def _in_picture(node: Node, pixel: Shape) -> Expr:
    """Along an axis with no padding, only results that are themselves padding read outside."""
    sizes, last_tap = node.inputs[0].shape[1:], [size - 1 for size in node.inputs[1].shape[:-2]]
    ends = ir.Conv.of(node).position([size - 1 for size in node.shape[1:-1]], last_tap)
    axes = zip(pixel, sizes, ir.Conv.of(node).before, ends)
    padded = [(at, size) for at, size, before, end in axes if not (at_most(before, 0) and at_most(end, size - 1))]
    return inside([at for at, _ in padded], [size for _, size in padded])


class TapLoops:
    def __init__(self, node: Node, sizes: Sequence[int]) -> None:
        self._unrolled = sizes[-1] if sizes[-1] <= _WIDEST and not is_wide(node.dtype) else 1
        self.loops = {f"tap{axis}": size for axis, size in enumerate((*sizes[:-1], sizes[-1] // self._unrolled))}

    def taps(self, counters: Sequence[Dim]) -> Iterator[Shape]:
        *rest, last = itertools.islice(counters, len(self.loops))
        return ((*rest, last + step) for step in range(self._unrolled))


def per_turn(weights: Node) -> int:
    """The terms of the depth in one turn of the loop. With no row of taps to unroll, the depth is unrolled."""
    if is_wide(weights.dtype):
        return 1
    has_taps = weights.ndim > 3 and not same(weights.shape[-3], 1)
    return next((count for count in (16, 8) if not has_taps and divisible(weights.shape[-2], count)), 4)


def _lanes(turn: Dim, size: Dim, count: int) -> list[tuple[Dim, Expr]]:
    """The positions in a turn that may lie below `size`, each with the condition that it does."""
    found = [(count * turn + lane, less(count * turn + lane, size)) for lane in range(count)]
    return [(position, exists) for position, exists in found if exists is not const(False, "bool")]


def _unless(exists: Expr, value: Expr, otherwise: float = 0) -> Expr:
    """Padding may hold NaN, so a factor of zero would not do."""
    return apply("where", exists, value, const(otherwise, value.kind))
