"""Matmul and convolution, each described as a matrix product. No operand is ever stored."""

import functools
from collections.abc import Callable, Sequence

from anygpu.codegen.inline import broadcast_index, element, guarded
from anygpu.codegen.target import Target
from anygpu.codegen.task import Group, Task, in_vectors
from anygpu.codegen.wgsl import Launch, Write
from anygpu.codegen.wgsl.kernels.gemm import Lowered, Product, multiply
from anygpu.codegen.wgsl.kernels.gemm_tiles import Tiling, ranked
from anygpu.codegen.wgsl.kernels.matrix_gemm import on_matrix_units
from anygpu.codegen.wgsl.kernels.matvec import matrix_vector
from anygpu.codegen.wgsl.kernels.registry import Candidate, half_kernel, kernel
from anygpu.graph import Node, ir, is_one
from anygpu.graph.dtypes import kind_of
from anygpu.graph.expr import Dim, Expr, Shape, ceil_div, clamp_index, less, product, same, typical, unravel

_FEWEST_PADDED = 16


@kernel(ir.Matmul)
def matmul(node: Node, target: Target) -> list[Candidate]:
    lowered = _matmul(node, 4)
    return tiled(lowered, target) + matrix_vector(lowered, node.inputs[1], target)


@half_kernel(ir.Matmul)
def half_matmul(group: Group, target: Target) -> list[Candidate]:
    return on_matrix_units(_matmul, group, target)


def _matmul(node: Node, lanes: int) -> Lowered:
    a, b = node.inputs
    # Batch axes along which B is the same are just more rows.
    first_row = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if not is_one(size)), default=0)
    batch_shape, row_shape = node.shape[:first_row], node.shape[first_row:-1]
    size = (product(batch_shape), product(row_shape), node.shape[-1], a.shape[-1])

    def describe(task: Task) -> Product:
        weights = in_vectors(b, lanes)
        load = _interleaved(task, weights) if weights.is_a(ir.Unpack) else functools.partial(task.load, weights)

        def place(batch: Dim, row: Dim) -> Shape:
            return unravel(batch, batch_shape) + unravel(row, row_shape)

        def load_b(batch: Dim, k: Dim, column: Dim) -> Expr:
            outer, column = place(batch, 0)[:-1], clamp_index(column, weights.shape[-1])
            if same(a.shape[-1], b.shape[-2]):
                return load(broadcast_index((*outer, k, column), weights))
            # A's rows have been padded to whole vectors.
            return guarded(lambda at: load(broadcast_index((*outer, *at, column), weights)), [k], b.shape[-2:-1])

        return Product(
            *size,
            kind_of(node.dtype),
            lambda batch, row, k: task.load(a, broadcast_index((*place(batch, row), k), a)),
            load_b,
            lambda batch, row, column, value, when: task.store((*place(batch, row), column), value, when),
        )

    return Lowered("matmul", size, False, describe)


def implicit_gemm(node: Node, lanes: int) -> Lowered:
    """Rows are output pixels, the depth runs over taps and input channels, and each group is a batch."""
    w, groups = node.inputs[1], ir.Conv.of(node).groups
    outputs = w.shape[-1] // groups
    depth = (*w.shape[:-2], in_whole_vectors(channels_of(node), product(w.shape[:-2]), lanes))
    size = (groups, product(node.shape[:-1]), outputs, product(depth))

    def describe(task: Task) -> Product:
        weights = in_vectors(w, lanes) if groups == 1 else w

        def load_a(group: Dim, row: Dim, k: Dim) -> Expr:
            image, *pixel = unravel(row, node.shape[:-1])
            *tap, channel = unravel(k, depth)
            return load_channel(task, node, (image, *ir.Conv.of(node).position(pixel, tap)), group, channel)

        def load_b(group: Dim, k: Dim, column: Dim) -> Expr:
            return load_weight(task, weights, unravel(k, depth), group, column)

        def write(group: Dim, row: Dim, column: Dim, value: Expr, when: Expr) -> Write:
            return task.store((*unravel(row, node.shape[:-1]), group * outputs + column), value, when)

        return Product(*size, kind_of(node.dtype), load_a, load_b, write)

    return Lowered("implicit GEMM", size, not is_one(product(w.shape[:-2])), describe)


def _interleaved(task: Task, weights: Node) -> Callable[[Shape], Expr]:
    """Loads packed weights from a copy in which the codes of a few rows lie side by side.

    Memory is fetched 32 bytes at a time. A narrow tile, as for one token, would use only 4 of those in each row.
    """
    codes = weights.inputs[0]
    rows, run = (4, 4) if ir.Unpack.of(weights).per_word == 1 else (8, 1)
    *batch, depth, width = codes.shape
    padded = ir.pad(codes, [*[(0, 0)] * len(batch), (0, -depth % rows), (0, 0)], "edge")
    stored = ir.moveaxis(ir.reshape(padded, (*batch, -1, rows, width // run, run)), -3, -2)

    def load(node: Node, index: Shape) -> Expr:
        if node is not codes:
            return task.load(node, index)
        *outer, k, column = index
        return task.load(stored, (*outer, k // rows, column // run, k % rows, column % run))

    return lambda index: element(weights, index, load, task.check)


def channels_of(node: Node) -> Dim:
    """The input channels of a convolution's group. With one group, the input may have been padded."""
    x, w = node.inputs
    return x.shape[-1] if x.is_a(ir.Scratch) and ir.Convolution.of(node).groups == 1 else w.shape[-2]


def in_whole_vectors(channels: Dim, taps: Dim, lanes: int) -> Dim:
    """A tap's share of the depth. Rounded up, a vector's lanes share one pixel, whose address is most of the work."""
    return channels if is_one(taps) or typical(channels) < _FEWEST_PADDED else ceil_div(channels, lanes) * lanes


def load_channel(task: Task, node: Node, pixel: Sequence[Dim], group: Dim, channel: Dim) -> Expr:
    """A convolution's input, or zero in the padding and past the group's channels."""
    x, inputs = node.inputs[0], channels_of(node)
    index, shape = (*pixel, channel), (*x.shape[:-1], inputs)
    return guarded(lambda at: task.load(x, (*at[:-1], group * inputs + at[-1])), index, shape)


def load_weight(task: Task, weights: Node, row: Sequence[Dim], group: Dim, column: Dim) -> Expr:
    """`row` is a tap and an input channel, past whose end the weight is zero."""
    width = weights.shape[-1] // ir.Convolution.of(task.node).groups
    column = group * width + clamp_index(column, width)
    return guarded(lambda at: task.load(weights, (*row[:-1], *at, column)), row[-1:], weights.shape[-2:-1])


def store_quad(task: Task, pixel: Sequence[Dim], group: Dim, width: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
    """Four of a group's `width` output channels, but for those past its end."""
    channels = [4 * quad + lane for lane in range(4)]
    return [
        task.store((*pixel, group * width + clamp_index(channel, width)), value, less(channel, width))
        for channel, value in zip(channels, lanes)
    ]


def tiled(lowered: Lowered, target: Target) -> list[Candidate]:
    def build(tiling: Tiling, task: Task) -> list[Launch]:
        return multiply(task, lowered.describe(task), tiling)

    extent = lowered.extent
    return [
        Candidate(f"{lowered.family}: {tiling.name}", functools.partial(build, tiling), cost)
        for cost, tiling in ranked(extent, target)
    ]
