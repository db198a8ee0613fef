"""Linear attention as one node, whatever its length.

Each head keeps a matrix S of (key features, value features) in place of a cache. For each token:

    S = decay * S
    S = S + outer(key, rate * (value - key @ S))      without the delta rule: S + outer(key, rate * value)
    output = query @ S
"""

import numpy as np

from anygpu.graph.dtypes import FLOAT32, Array
from anygpu.graph.expr import Dim
from anygpu.graph.node import Accepts, Node, Primitive
from anygpu.graph.primitives.elementwise import cast
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.views import broadcast_to, full, reshape

__all__ = ["LinearAttention", "linear_attention"]


class LinearAttention(Primitive):
    """Each head's result has the rows of its last state, and then a row for each query."""

    delta: bool

    is_arithmetic = is_product = True

    def evaluate(self, node: Node, shape: tuple[int, ...], *operands: Array) -> Array:
        query, key, value, decay, rate, state = operands
        outputs = []
        for time in range(key.shape[2]):
            state = state * decay[:, :, time, :, None]
            recalled = key[:, :, time, None] @ state if self.delta else 0
            state = state + key[:, :, time, :, None] * (rate[:, :, time, None] * (value[:, :, time, None] - recalled))
            outputs.append(query[:, :, time] @ state)
        return np.concatenate([state, *outputs], 2)

    def accepts(self, node: Node, place: int) -> Accepts:
        """Every column of the state reads all of a token's queries, keys and decays."""
        return Accepts.VIEWS if place in (0, 1, 3) else Accepts.ANYTHING

    def flops(self, node: Node) -> Dim:
        query, key = node.inputs[:2]
        return (2 * query.size + (5 if self.delta else 3) * key.size) * node.shape[3]


def linear_attention(
    query: Node, key: Node, value: Node, decay: Node, rate: Node, state: Node, delta: bool
) -> tuple[Node, Node]:
    """Returns the outputs (batch, heads, time, queries, value features) and the last state, both in float32.

    query: (batch, heads, time, queries, key features), with all the queries that share a state.
    key, decay: (batch, heads, time, key features). The decay is a factor, and not its logarithm.
    value: (batch, heads, time, value features).
    rate: (batch, heads, time, 1).
    state: (batch, heads, key features, value features).
    The decay, the rate and the state may be of any shape that broadcasts to those.
    """
    (batch, heads, times, queries, depth), width = query.shape, value.shape[3]
    shapes = [query.shape, *((batch, heads, times, size) for size in (depth, width, depth, 1))]
    shapes.append((batch, heads, depth, width))
    operands = [broadcast_to(cast(x, FLOAT32), s) for x, s in zip((query, key, value, decay, rate, state), shapes)]
    shape = (batch, heads, times, queries, width)
    if query.size == 0 or value.size == 0:
        return full(shape, 0, FLOAT32), operands[-1]
    result = emit(LinearAttention(delta=delta), operands, (batch, heads, int(depth) + times * queries, width), FLOAT32)
    return reshape(result[:, :, int(depth) :], shape), result[:, :, : int(depth)]
