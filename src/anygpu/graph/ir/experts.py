"""Mixtures of experts."""

from anygpu.graph.node import Node
from anygpu.graph.primitives.indexing import take
from anygpu.graph.primitives.products import matmul
from anygpu.graph.primitives.views import moveaxis

__all__ = ["expert_product"]


def expert_product(x: Node, weights: Node, chosen: Node) -> Node:
    """Each row of `x` (..., inputs) times the expert that `chosen` (...) names in `weights` (experts, outputs, inputs).

    The leading axes of `x` broadcast to those of `chosen`, whose entries must be in range.
    """
    return matmul(x[..., None, :], moveaxis(take(weights, chosen, trusted=True), -1, -2))[..., 0, :]
