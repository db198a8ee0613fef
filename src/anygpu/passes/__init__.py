"""Rewrites of the graph, one pass a file. Constants and shapes fold earlier, as the nodes are made."""

from anygpu.ir import Graph
from anygpu.operations import Tensor
from anygpu.passes.deduplicate import deduplicate
from anygpu.passes.fold import fold_into_weights
from anygpu.passes.for_draws import restate_for_draws
from anygpu.passes.halve import halve_weights
from anygpu.passes.layout import sink_transposes
from anygpu.passes.lower import lower
from anygpu.passes.merge import merge_products
from anygpu.passes.pack import pack_weights
from anygpu.passes.recognise import recognise
from anygpu.passes.split import Cutter, Region


def optimise(graph: Graph[Tensor]) -> Graph[Tensor]:
    """The passes that hold for every target."""
    for step in (deduplicate, recognise, sink_transposes, deduplicate, fold_into_weights, merge_products):
        graph = step(graph)
    return pack_weights(graph)


__all__ = ["Cutter", "Region", "halve_weights", "lower", "optimise", "restate_for_draws"]
