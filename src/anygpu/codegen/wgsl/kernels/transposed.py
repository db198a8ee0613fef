"""Transposed convolution, also for WebGL. No kernel multiplies a zero that the stride inserts or tests divisibility."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from anygpu.codegen.inline import choose, clamped, inside
from anygpu.codegen.target import Target
from anygpu.codegen.task import Group, Task, in_vectors
from anygpu.codegen.terms import Reduction, TapLoops, Terms, channel_terms, per_turn, terms_of
from anygpu.codegen.wgsl import Launch, Write
from anygpu.codegen.wgsl.kernels.gemm import Lowered, Product, multiply
from anygpu.codegen.wgsl.kernels.gemm_tiles import Extent, Tiling, ranked
from anygpu.codegen.wgsl.kernels.matrix_gemm import on_matrix_units
from anygpu.codegen.wgsl.kernels.pointwise import each_element
from anygpu.codegen.wgsl.kernels.products import channels_of, in_whole_vectors, load_channel, load_weight, tiled
from anygpu.codegen.wgsl.kernels.registry import Candidate, half_kernel, kernel, plain_cost
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import kind_of, summed
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    added,
    apply,
    as_dim,
    ceil_div,
    clamp_index,
    const,
    divisible,
    less,
    maximum,
    minimum,
    product,
    ravel,
    typical,
    unravel,
)

# The most terms of one output that a thread adds up, unrolled.
_MOST_TERMS = 64
# With so few channels in a group, a matrix tile would be mostly padding.
_FEW_CHANNELS = 4
_TILINGS_OFFERED = 6


class Phases:
    """One axis of a transposed convolution.

    Output o = cell * stride + phase gets tap t from input (o + before - t * dilation) / stride, where that is whole.
    So a phase has a fixed set of taps, evenly spaced.
    """

    def __init__(self, taps: int, stride: int, dilation: int, before: int) -> None:
        self.stride, self.dilation, self.before = stride, dilation, before
        self.spacing = stride // math.gcd(stride, dilation)
        self.taps = [
            [tap for tap in range(taps) if (phase + before - tap * dilation) % stride == 0] for phase in range(stride)
        ]
        self.most = max(map(len, self.taps))

    def count(self, phase: Dim) -> Dim:
        return _lookup(phase, [len(taps) for taps in self.taps])

    def tap(self, phase: Dim, number: Dim) -> Dim:
        return _lookup(phase, [taps[0] if taps else 0 for taps in self.taps]) + number * self.spacing

    def source(self, phase: Dim, cell: Dim, number: Dim) -> Dim:
        firsts = [taps[0] if taps else 0 for taps in self.taps]
        shifts = [(own + self.before - first * self.dilation) // self.stride for own, first in enumerate(firsts)]
        return cell + _lookup(phase, shifts) - number * (self.spacing * self.dilation // self.stride)


@kernel(ir.ConvTranspose)
def transposed(node: Node, target: Target) -> list[Candidate]:
    w, groups = node.inputs[1], ir.ConvTranspose.of(node).groups
    inputs, outputs = typical(w.shape[-2]), typical(w.shape[-1]) // groups
    gathered, columns, phases = _gathered(node, target), _by_columns(node, target), tiled(_by_phase(node, 4), target)
    if groups > 1 and max(inputs, outputs) <= _FEW_CHANNELS:
        return gathered + phases
    # By phase, a few columns would have to pay for reading a deep input once for each tap.
    if outputs <= _FEW_CHANNELS and 2 * inputs >= typical(product(w.shape[:-2])) * outputs and inputs >= 32:
        return columns + phases
    return phases[:4] + columns[:2] + gathered + phases[4:] + columns[2:]


@half_kernel(ir.ConvTranspose)
def half_transposed(group: Group, target: Target) -> list[Candidate]:
    return on_matrix_units(_by_phase, group, target)


def _by_phase(node: Node, lanes: int) -> Lowered:
    """Each phase of the output is a small dense convolution, so nothing multiplies a zero."""
    w, groups = node.inputs[1], ir.ConvTranspose.of(node).groups
    outputs = w.shape[-1] // groups
    strides = ir.ConvTranspose.of(node).strides
    axes = _phases_of(node)
    inputs = in_whole_vectors(channels_of(node), math.prod(axis.most for axis in axes), lanes)
    cells = (node.shape[0], *map(ceil_div, node.shape[1:-1], strides))
    size = (groups * math.prod(strides), product(cells), outputs, math.prod(axis.most for axis in axes) * inputs)

    def tap_numbers(phases: Sequence[Dim], k: Dim) -> Shape:
        return unravel(k // inputs, [maximum(axis.count(phase), 1) for axis, phase in zip(axes, phases)])

    def depth_of(batch: Dim) -> Dim:
        return product(map(Phases.count, axes, unravel(batch, (groups, *strides))[1:])) * inputs

    def describe(task: Task) -> Product:
        weights = in_vectors(w, lanes) if groups == 1 else w

        def load_a(batch: Dim, row: Dim, k: Dim) -> Expr:
            group, *phases = unravel(batch, (groups, *strides))
            image, *cell = unravel(row, cells)
            pixel = map(Phases.source, axes, phases, cell, tap_numbers(phases, k))
            return load_channel(task, node, (image, *pixel), group, k % inputs)

        def load_b(batch: Dim, k: Dim, column: Dim) -> Expr:
            group, *phases = unravel(batch, (groups, *strides))
            tap = clamped(map(Phases.tap, axes, phases, tap_numbers(phases, k)), w.shape)
            return load_weight(task, weights, (*tap, k % inputs), group, column)

        def write(batch: Dim, row: Dim, column: Dim, value: Expr, when: Expr) -> Write:
            group, *phases = unravel(batch, (groups, *strides))
            image, *cell = unravel(row, cells)
            index = (image, *(at * s + phase for at, s, phase in zip(cell, strides, phases)), group * outputs + column)
            return task.store(clamped(index, node.shape), value, apply("and", when, inside(index, node.shape)))

        uneven = any(len(taps) != axis.most for axis in axes for taps in axis.taps)
        return Product(*size, kind_of(node.dtype), load_a, load_b, write, depth_of if uneven else None)

    return Lowered("by phase", size, any(axis.most > 1 for axis in axes), describe)


def _gathered(node: Node, target: Target) -> list[Candidate]:
    """For depthwise layers and their like: a thread makes one vector of the output, straight from the input."""
    x, w = node.inputs
    inputs, outputs = w.shape[-2], w.shape[-1] // ir.ConvTranspose.of(node).groups
    if not isinstance(inputs, int) or inputs * math.prod(axis.most for axis in _phases_of(node)) > _MOST_TERMS:
        return []

    def build(task: Task) -> list[Launch]:
        def term(pixel: Shape, tap: Shape, channel: Dim) -> Expr:
            first = channel // outputs * inputs
            return added(
                [
                    apply("multiply", task.load(x, (*pixel, first + c)), task.load(w, (*tap, c, channel)))
                    for c in range(inputs)
                ]
            )

        return [_sum_of_taps(task, term)]

    return [Candidate("gathered", build, plain_cost(node, target, teraflops=5))]


def _by_columns(node: Node, target: Target) -> list[Candidate]:
    """For few output channels: one product gives each input pixel's share for every tap, and those are added up."""
    x, w = node.inputs
    pixels, shares = product(x.shape[:-1]), (*w.shape[:-2], w.shape[-1])
    columns = product(shares)
    # With a symbolic size, the shares might outgrow a binding.
    fits = isinstance(size := 4 * pixels * columns, int) and size <= min(target.binding_bytes, 1 << 28)
    if (
        ir.ConvTranspose.of(node).groups != 1
        or not fits
        or math.prod(axis.most for axis in _phases_of(node)) > _MOST_TERMS
    ):
        return []

    def build(tiling: Tiling, task: Task) -> list[Launch]:
        scratch = task.scratch((*x.shape[:-1], columns), summed(node.dtype))

        def load_b(batch: Dim, k: Dim, column: Dim) -> Expr:
            *tap, channel = unravel(clamp_index(column, columns), shares)
            return task.load(w, (*tap, k, channel))

        spread = Product(
            1,
            pixels,
            columns,
            x.shape[-1],
            kind_of(node.dtype),
            lambda batch, row, k: task.load(x, (*unravel(row, x.shape[:-1]), k)),
            load_b,
            lambda batch, row, column, value, when: Write(scratch, (*unravel(row, x.shape[:-1]), column), value, when),
        )
        total = _sum_of_taps(task, lambda pixel, tap, channel: scratch.load((*pixel, ravel((*tap, channel), shares))))
        return [*multiply(task, spread, tiling), total]

    extent = Extent(1, typical(pixels), typical(columns), typical(x.shape[-1]), False)
    tilings = [(cost, tiling) for cost, tiling in ranked(extent, target) if tiling.staged][:_TILINGS_OFFERED]
    adding = 3 + 4 * typical(pixels * columns) / (2e6 * target.bandwidth)
    return [Candidate(f"by columns: {x.name}", functools.partial(build, x), cost + adding) for cost, x in tilings]


def _sum_of_taps(task: Task, term: Callable[[Shape, Shape, Dim], Expr]) -> Launch:
    """Each output is the sum of `term(input pixel, tap, channel)` over the taps that reach it."""
    node, (x, w), axes = task.node, task.node.inputs, _phases_of(task.node)

    def write(index: Shape) -> Write:
        image, *place, channel = index
        cells, phases = zip(*((at // axis.stride, at % axis.stride) for at, axis in zip(place, axes)))
        terms = []
        for numbers in itertools.product(*(range(max(axis.most, 1)) for axis in axes)):
            pixel = (image, *map(Phases.source, axes, phases, cells, numbers))
            tap = clamped(map(Phases.tap, axes, phases, numbers), w.shape)
            exists = inside(pixel, x.shape)
            for axis, phase, number in zip(axes, phases, numbers):
                exists = apply("and", exists, less(number, axis.count(phase)))
            value = term(clamped(pixel, x.shape), tap, channel)
            terms.append(apply("where", exists, value, const(0, value.kind)))
        return task.store(index, added(terms))

    return each_element(node.shape, write, vectors=divisible(node.shape[-1], 4))


@terms_of(ir.ConvTranspose)
def _terms(task: Task) -> tuple[str, Reduction]:
    """For WebGL and 64-bit types. An output pixel visits only the taps of its phase."""
    (x, w), axes = task.node.inputs, _phases_of(task.node)
    weights, window = in_vectors(w), TapLoops(w, [max(axis.most, 1) for axis in axes])

    def terms(index: Shape, *counters: Dim) -> Terms:
        cells, phases = zip(*((at // axis.stride, at % axis.stride) for at, axis in zip(index[1:], axes)))
        found: Terms = []
        for numbers in window.taps(counters):
            pixel = (index[0], *map(Phases.source, axes, phases, cells, numbers))
            tap = clamped(map(Phases.tap, axes, phases, numbers), w.shape)
            exists = inside((*pixel[1:], *numbers), (*x.shape[1:-1], *map(Phases.count, axes, phases)))
            found += channel_terms(task, weights, pixel, tap, exists, index[-1], counters[-1])
        return found

    return "by phase", Reduction(terms, {**window.loops, "k": ceil_div(w.shape[-2], per_turn(w))})


def _phases_of(node: Node) -> list[Phases]:
    taps, conv = map(int, node.inputs[1].shape[:-2]), ir.ConvTranspose.of(node)
    return list(map(Phases, taps, conv.strides, conv.dilations, map(int, conv.before)))


def _lookup(position: Dim, table: Sequence[int]) -> Dim:
    if all(entry == table[0] + place for place, entry in enumerate(table)):
        return table[0] + position
    return minimum(maximum(as_dim(choose(position, table)), min(table)), max(table))
