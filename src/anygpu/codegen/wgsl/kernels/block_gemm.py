"""Many rows times weights in blocks, which are decoded on their way into a tile. Also rows that are looked up."""

import functools
from collections.abc import Callable

from anygpu.codegen import halves
from anygpu.codegen.blocks import QUADS, Matrix
from anygpu.codegen.target import Target
from anygpu.codegen.task import Group, Task
from anygpu.codegen.wgsl import Launch, Write
from anygpu.codegen.wgsl.kernels.gemm import Lowered, Product
from anygpu.codegen.wgsl.kernels.matrix_gemm import on_matrix_units
from anygpu.codegen.wgsl.kernels.pointwise import each_element
from anygpu.codegen.wgsl.kernels.products import tiled
from anygpu.codegen.wgsl.kernels.registry import Candidate, half_kernel, kernel
from anygpu.graph import Node, ir
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    apply,
    as_dim,
    clamp_index,
    const,
    intern,
    maximum,
    minimum,
    product,
    unravel,
)
from anygpu.graph.primitives.packed import GROUP


def _lowered(node: Node, lanes: int) -> Lowered:
    x, data = node.inputs
    size = (1, product(node.shape[:-1]), node.shape[-1], x.shape[-1])

    def describe(task: Task) -> Product:
        matrix = Matrix(task, data, ir.BlockProduct.of(node).layout)
        place = functools.partial(unravel, shape=node.shape[:-1])
        return Product(
            *size,
            "f32",
            lambda batch, row, k: task.load(x, (*place(row), k)),
            lambda batch, k, column: matrix.value(clamp_index(column, node.shape[-1]), k),
            lambda batch, row, column, value, when: task.store((*place(row), column), value, when),
            b_run=functools.partial(_as_halves, matrix),
        )

    return Lowered("blocks", size, False, describe, run=GROUP)


def _as_halves(matrix: Matrix, column: Dim, group: Dim, check: Callable[[], int]) -> list[Expr]:
    """A group as words of two float16s."""
    if matrix.layout == "f16":
        return [matrix.word(column, group, number) for number in range(GROUP // 2)]
    if not matrix.is_quantised:
        return halves.words([matrix.value(column, GROUP * group + k) for k in range(GROUP)], check)

    def watched(factor: Expr, most: int) -> Expr:
        """Checking the bound that a factor sets is far cheaper than checking each value."""
        bound = halves.watched(apply("multiply", factor, const(most, "f32")), check())
        return apply("multiply", bound, const(1 / most, "f32"))

    values: list[Expr] = []
    for quad in (matrix.quad(column, group, number) for number in range(QUADS)):
        quad = quad._replace(scale=watched(quad.scale, 2 << quad.bits), offset=quad.offset and watched(quad.offset, 2))
        values += map(quad.value, range(4))
    return [intern("call", "u32", pair, "pack_halves") for pair in zip(values[::2], values[1::2])]


@kernel(ir.BlockProduct)
def block_product(node: Node, target: Target) -> list[Candidate]:
    """Only the staged form decodes a weight once for many rows."""
    return [found for found in tiled(_lowered(node, 4), target) if "staged" in found.name]


@half_kernel(ir.BlockProduct)
def half_block_product(group: Group, target: Target) -> list[Candidate]:
    return on_matrix_units(_lowered, group, target)


@kernel(ir.BlockRows)
def block_rows(node: Node, target: Target) -> list[Candidate]:
    data, indices = node.inputs

    def build(task: Task) -> list[Launch]:
        matrix = Matrix(task, data, ir.BlockRows.of(node).layout)

        def write(index: Shape) -> Write:
            row = minimum(maximum(as_dim(task.load(indices, (*index[:-1], 0))), 0), data.shape[0] - 1)
            return task.store(index, matrix.value(row, index[-1]))

        return [each_element(node.shape, write)]

    return [Candidate("rows of blocks", build)]
