"""Matmul, convolution and transposed convolution, each described as a matrix product. No operand is ever stored."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

from anygpu import operations as ops
from anygpu.dtypes import kind_of
from anygpu.expr import (
    Dim,
    Expr,
    Shape,
    apply,
    as_dim,
    ceil_div,
    clamp_index,
    maximum,
    minimum,
    product,
    typical,
    unravel,
)
from anygpu.ir import Node, is_one
from anygpu.kernels.gemm import Product, multiply
from anygpu.kernels.gemm_tiles import Extent, Tiling, ranked
from anygpu.kernels.inline import broadcast_index, choose, clamped, guarded, inside
from anygpu.kernels.task import Candidate, Task
from anygpu.shader import Launch, Write
from anygpu.target import Target


def matmul(node: Node, target: Target) -> list[Candidate]:
    a, b = node.inputs
    # Batch axes along which B is the same are just more rows.
    first_row = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if not is_one(size)), default=0)
    batch_shape, row_shape = node.shape[:first_row], node.shape[first_row:-1]
    size = (product(batch_shape), product(row_shape), node.shape[-1], a.shape[-1])

    def describe(task: Task) -> Product:
        weights = in_quads(b)

        def place(batch: Dim, row: Dim) -> Shape:
            return unravel(batch, batch_shape) + unravel(row, row_shape)

        def load_b(batch: Dim, k: Dim, column: Dim) -> Expr:
            index = (*place(batch, 0)[:-1], k, clamp_index(column, weights.shape[-1]))
            return task.load(weights, broadcast_index(index, weights))

        return Product(
            *size,
            kind_of(node.dtype),
            lambda batch, row, k: task.load(a, broadcast_index((*place(batch, row), k), a)),
            load_b,
            lambda batch, row, column, value, when: task.store((*place(batch, row), column), value, when),
        )

    return _candidates("matmul", size, False, describe, target)


def implicit_gemm(node: Node, target: Target) -> list[Candidate]:
    """Rows are output pixels, the depth runs over taps and input channels, and each group is a batch."""
    x, w = node.inputs
    groups, inputs = node.attrs["groups"], w.shape[-2]
    outputs = w.shape[-1] // groups
    size = (groups, product(node.shape[:-1]), outputs, product(w.shape[:-1]))

    def describe(task: Task) -> Product:
        weights = in_quads(w) if groups == 1 else w

        def load_a(group: Dim, row: Dim, k: Dim) -> Expr:
            image, *pixel = unravel(row, node.shape[:-1])
            *tap, channel = unravel(k, w.shape[:-1])
            index = (image, *window_position(node, pixel, tap), group * inputs + channel)
            return guarded(functools.partial(task.load, x), index, x.shape)

        def load_b(group: Dim, k: Dim, column: Dim) -> Expr:
            return task.load(weights, (*unravel(k, w.shape[:-1]), _channel(weights, groups, group, column)))

        def write(group: Dim, row: Dim, column: Dim, value: Expr, when: Expr) -> Write:
            return task.store((*unravel(row, node.shape[:-1]), group * outputs + column), value, when)

        return Product(*size, kind_of(node.dtype), load_a, load_b, write)

    return _candidates("implicit GEMM", size, not is_one(product(w.shape[:-2])), describe, target)


class _Phases:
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


def by_phase(node: Node, target: Target) -> list[Candidate]:
    """Each phase of the output is a small dense convolution, so nothing multiplies a zero."""
    x, w = node.inputs
    groups, inputs = node.attrs["groups"], w.shape[-2]
    outputs = w.shape[-1] // groups
    strides = node.attrs["strides"]
    axes = list(map(_Phases, map(int, w.shape[:-2]), strides, node.attrs["dilations"], map(int, node.attrs["before"])))
    cells = (node.shape[0], *map(ceil_div, node.shape[1:-1], strides))
    size = (groups * math.prod(strides), product(cells), outputs, math.prod(axis.most for axis in axes) * inputs)

    def tap_numbers(phases: Sequence[Dim], k: Dim) -> Shape:
        return unravel(k // inputs, [maximum(axis.count(phase), 1) for axis, phase in zip(axes, phases)])

    def depth_of(batch: Dim) -> Dim:
        return product(map(_Phases.count, axes, unravel(batch, (groups, *strides))[1:])) * inputs

    def describe(task: Task) -> Product:
        weights = in_quads(w) if groups == 1 else w

        def load_a(batch: Dim, row: Dim, k: Dim) -> Expr:
            group, *phases = unravel(batch, (groups, *strides))
            image, *cell = unravel(row, cells)
            pixel = map(_Phases.source, axes, phases, cell, tap_numbers(phases, k))
            return guarded(functools.partial(task.load, x), (image, *pixel, group * inputs + k % inputs), x.shape)

        def load_b(batch: Dim, k: Dim, column: Dim) -> Expr:
            group, *phases = unravel(batch, (groups, *strides))
            tap = clamped(map(_Phases.tap, axes, phases, tap_numbers(phases, k)), w.shape)
            return task.load(weights, (*tap, k % inputs, _channel(weights, groups, group, column)))

        def write(batch: Dim, row: Dim, column: Dim, value: Expr, when: Expr) -> Write:
            group, *phases = unravel(batch, (groups, *strides))
            image, *cell = unravel(row, cells)
            index = (image, *(at * s + phase for at, s, phase in zip(cell, strides, phases)), group * outputs + column)
            return task.store(clamped(index, node.shape), value, apply("and", when, inside(index, node.shape)))

        uneven = any(len(taps) != axis.most for axis in axes for taps in axis.taps)
        return Product(*size, kind_of(node.dtype), load_a, load_b, write, depth_of if uneven else None)

    return _candidates("by phase", size, any(axis.most > 1 for axis in axes), describe, target)


def window_position(node: Node, pixel: Sequence[Dim], tap: Sequence[Dim]) -> list[Dim]:
    """The input pixel under a tap, for a convolution or a pool. It may lie in the padding."""
    geometry = zip(pixel, tap, node.attrs["strides"], node.attrs["dilations"], node.attrs["before"])
    return [at * stride + offset * dilation - before for at, offset, stride, dilation, before in geometry]


def in_quads(weights: Node) -> Node:
    """Constant weights, padded once so that each row is whole vectors."""
    if not weights.is_constant or is_one(weights.size):
        return weights
    widths = [(0, 0)] * (weights.ndim - 1) + [(0, -int(weights.shape[-1]) % 4)]
    return ops.pad(cast(ops.Tensor, weights), widths)


def _channel(weights: Node, groups: int, group: Dim, column: Dim) -> Dim:
    width = weights.shape[-1] // groups
    return group * width + clamp_index(column, width)


def _lookup(position: Dim, table: Sequence[int]) -> Dim:
    if all(entry == table[0] + place for place, entry in enumerate(table)):
        return table[0] + position
    return minimum(maximum(as_dim(choose(position, table)), min(table)), max(table))


def _candidates(
    family: str, size: Shape, gathers: bool, describe: Callable[[Task], Product], target: Target
) -> list[Candidate]:
    def build(tiling: Tiling, task: Task) -> list[Launch]:
        return multiply(task, describe(task), tiling)

    batch, rows, columns, depth = map(typical, size)
    tilings = ranked(Extent(batch, rows, columns, depth, gathers), target)
    return [Candidate(f"{family}: {tiling.name}", functools.partial(build, tiling)) for tiling in tilings]
