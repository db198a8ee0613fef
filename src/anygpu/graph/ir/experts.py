"""Mixtures of experts."""

from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT32
from anygpu.graph.node import Node
from anygpu.graph.primitives.block_products import BlockVectors, by_expert
from anygpu.graph.primitives.elementwise import cast
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.packed import float_rows, rows_of
from anygpu.graph.primitives.views import with_rank

__all__ = ["expert_product"]


def expert_product(x: Node, weights: Node, chosen: Node) -> Node:
    """Each row of `x` (..., inputs) times the expert that `chosen` (...) names in `weights` (experts, outputs, inputs).

    The leading axes of `x` broadcast to those of `chosen`, whose entries must be in range.
    """
    fits = x.dtype == weights.dtype and x.dtype in (FLOAT16, FLOAT32) and x.shape[-1] == weights.shape[2]
    if not fits or (found := rows_of(weights, 2) or float_rows(weights)) is None:
        return by_expert(x, weights, chosen)
    operands = with_rank(x, chosen.ndim + 1), found.data, cast(chosen, INT32)[..., None]
    return emit(BlockVectors((found.layout,)), operands, (*chosen.shape, weights.shape[1]), x.dtype)
