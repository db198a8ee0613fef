"""Winograd's 3x3 convolution, which trades most multiplications for two passes over memory.

Overlapping tiles of the input are transformed; each place in a tile is then one matrix product with transformed
weights; and the products are transformed back. An infinity in the input turns its whole tile to NaN.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32
from anygpu.expr import Dim, Expr, added, apply, ceil_div, clamp_index, const, product, same_shape, typical, unravel
from anygpu.ir import Node
from anygpu.kernels.gemm import Product, multiply
from anygpu.kernels.gemm_tiles import Extent, Tiling, estimate, ranked
from anygpu.kernels.inline import clamped, guarded, inside
from anygpu.kernels.pointwise import each_item
from anygpu.kernels.products import in_quads
from anygpu.kernels.task import Candidate, Task
from anygpu.shader import Launch, Write
from anygpu.target import Target

_Matrix = Sequence[Sequence[float]]

_FEWEST_CHANNELS = 32
_TILINGS_OFFERED = 4
# It rounds more and takes more memory, so it must promise to save this share of the time.
_LEAST_GAIN = 0.25
_BYTES_A_MICROSECOND = 1.5e6
_DISPATCH_MICROSECONDS = 3.5


@dataclass(frozen=True)
class _Form:
    """The transforms of one axis, from interpolation at 0, ±1, perhaps ±2, and infinity."""

    data: _Matrix
    weights: _Matrix
    result: _Matrix


_FORMS = (
    _Form(
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    _Form(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6] * 3,
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
)


def winograd(node: Node, target: Target) -> tuple[list[Candidate], list[Candidate]]:
    """The candidates that are likely to beat the implicit GEMM, and the others."""
    w, attrs = node.inputs[1], node.attrs
    plain = attrs["groups"] == 1 and {*attrs["strides"], *attrs["dilations"]} == {1}
    # Transformed weights are floats, which would undo the packing.
    plain = plain and w.op != "unpack"
    if not (plain and w.is_constant and w.dtype == node.dtype == FLOAT32 and same_shape(w.shape[:-2], (3, 3))):
        return [], []
    inputs, outputs = map(int, w.shape[-2:])
    if min(inputs, outputs) < _FEWEST_CHANNELS:
        return [], []
    options = []
    for form in _FORMS:
        side, places = len(form.result), len(form.data) ** 2
        tiles = product(_tiles(node, side))
        largest = 4 * places * max(typical(tiles), inputs) * (max(inputs, outputs) + 3)
        # A symbolic size may grow until the transformed tiles no longer fit a binding.
        if isinstance(tiles, int) and largest <= min(target.binding_bytes, 1 << 28):
            extent = Extent(places, tiles, outputs, inputs, False)
            moved = 4 * ((places + side**2) * tiles * (inputs + outputs) + places * inputs * outputs)
            fixed = 2 * _DISPATCH_MICROSECONDS + moved / _BYTES_A_MICROSECOND
            for tiling in [tiling for tiling in ranked(extent, target) if tiling.splits == 1][:_TILINGS_OFFERED]:
                name = f"Winograd: {side}x{side} tiles, {tiling.name}"
                options.append((fixed + estimate(extent, tiling), name, functools.partial(_build, form, tiling)))
    whole = Extent(1, typical(product(node.shape[:-1])), outputs, 9 * inputs, True)
    is_welcome = not (target.is_software or target.compiles_slowly)
    limit = is_welcome * (1 - _LEAST_GAIN) * estimate(whole, ranked(whole, target)[0])
    candidates = [Candidate(name, build) for _, name, build in sorted(options, key=lambda option: option[:2])]
    better = sum(cost < limit for cost, _, _ in options)
    return candidates[:better], candidates[better:]


def _tiles(node: Node, side: int) -> tuple[Dim, ...]:
    return (node.shape[0], *(ceil_div(size, side) for size in node.shape[1:3]))


def _build(form: _Form, tiling: Tiling, task: Task) -> list[Launch]:
    node, (x, w) = task.node, task.node.inputs
    side, span, (inputs, outputs) = len(form.result), len(form.data), w.shape[-2:]
    grid = _tiles(node, side)
    tiles, places = product(grid), span * span
    taps = ops.reshape(cast(ops.Tensor, w), (9, inputs * outputs))
    mixed = ops.matmul(ops.constant(np.kron(form.weights, form.weights).astype(np.float32)), taps)
    weights = in_quads(ops.reshape(mixed, (places, inputs, outputs)))
    data, products = task.scratch((places, tiles, inputs)), task.scratch((places, tiles, outputs))

    def forward(item: Dim) -> list[Write]:
        tile, channel = unravel(item, (tiles, inputs))
        image, *corner = unravel(tile, grid)
        top, left = (at * side - before for at, before in zip(corner, node.attrs["before"]))
        load = functools.partial(task.load, x)
        values = _transformed(form.data, lambda i, j: guarded(load, (image, top + i, left + j, channel), x.shape))
        return [Write(data, (i * span + j, tile, channel), value) for (i, j), value in values.items()]

    def backward(item: Dim) -> list[Write]:
        tile, channel = unravel(item, (tiles, outputs))
        image, row, column = unravel(tile, grid)
        values = _transformed(form.result, lambda i, j: products.load((i * span + j, tile, channel)))
        pixels = [((image, row * side + i, column * side + j, channel), value) for (i, j), value in values.items()]
        return [task.store(clamped(at, node.shape), value, inside(at, node.shape)) for at, value in pixels]

    batched = Product(
        places,
        tiles,
        outputs,
        inputs,
        "f32",
        lambda place, tile, k: data.load((place, tile, k)),
        lambda place, k, column: task.load(weights, (place, k, clamp_index(column, weights.shape[-1]))),
        lambda place, tile, column, value, when: Write(products, (place, tile, column), value, when),
    )
    return [each_item(tiles * inputs, forward), *multiply(task, batched, tiling), each_item(tiles * outputs, backward)]


def _transformed(matrix: _Matrix, element: Callable[[int, int], Expr]) -> dict[tuple[int, int], Expr]:
    """matrix @ tile @ matrix.T"""
    span = range(len(matrix[0]))
    halves = [[_dot(row, [element(i, j) for i in span]) for j in span] for row in matrix]
    return {(i, j): _dot(row, half) for i, half in enumerate(halves) for j, row in enumerate(matrix)}


def _dot(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = [x if f == 1 else apply("multiply", const(f, "f32"), x) for f, x in zip(factors, values) if f]
    return added(terms)
