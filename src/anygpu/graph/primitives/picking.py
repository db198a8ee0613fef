"""Picking a language model's next token."""

import numpy as np

from anygpu.graph.dtypes import INT32, Array
from anygpu.graph.expr import Dim
from anygpu.graph.node import Node, Primitive
from anygpu.graph.primitives.emit import emit

__all__ = ["Pick", "pick"]


class Pick(Primitive):
    """Each device has a random stream of its own."""

    def evaluate(
        self, node: Node, shape: tuple[int, ...], scores: Array, history: Array, settings: Array, seed: Array
    ) -> Array:
        temperature, top_k, top_p, penalty = settings
        seen = np.array([np.isin(np.arange(scores.shape[1]), tokens) for tokens in history.T])
        scores = np.where(seen, np.where(scores < 0, scores * penalty, scores / penalty), scores)
        if not temperature:
            return np.asarray(scores.argmax(1), INT32)
        weights = np.exp((scores - scores.max(1, keepdims=True)).astype(np.float64) / temperature)
        ranked = -np.sort(-weights)
        if 0 < top_k < scores.shape[1]:
            ranked[ranked < ranked[:, int(top_k) - 1, None]] = 0
        totals = ranked.cumsum(1)
        least = np.take_along_axis(ranked, (totals < top_p * totals[:, -1:]).sum(1, keepdims=True), 1)
        waits = np.random.default_rng([seed.item(), len(history)]).exponential(size=weights.shape)
        return np.asarray(np.where(weights >= least, weights / waits, 0).argmax(1), INT32)

    def flops(self, node: Node) -> Dim:
        return node.inputs[0].size


def pick(scores: Node, history: Node, settings: Node, seed: Node) -> Node:
    """A token for each row of float32 scores. `history` has the int32 tokens so far, as (positions, rows).

    `settings` holds the temperature, top-k, top-p and the repetition penalty. They are data, so that one plan serves
    all their values. The draw follows from the uint32 `seed` and the number of positions.
    """
    return emit(Pick(), [scores, history, settings, seed], scores.shape[:1], INT32)
