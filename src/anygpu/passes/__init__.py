"""Rewrites of the graph, one pass a file. Constants and shapes fold earlier, as the nodes are made."""

from collections.abc import Collection

from anygpu.dtypes import is_wide
from anygpu.ir import Graph
from anygpu.operations import Tensor
from anygpu.passes.deduplicate import deduplicate
from anygpu.passes.doubles import check_range
from anygpu.passes.fold import fold_into_weights
from anygpu.passes.for_draws import restate_for_draws
from anygpu.passes.halve import halve_weights
from anygpu.passes.layout import sink_transposes
from anygpu.passes.lower import lower
from anygpu.passes.merge import merge_products
from anygpu.passes.narrow import narrow_integers
from anygpu.passes.pack import pack_weights
from anygpu.passes.recognise import recognise
from anygpu.passes.sharpen import sharpen
from anygpu.passes.split import Cutter, Region
from anygpu.passes.wide import restate_wide


def optimise(graph: Graph[Tensor]) -> Graph[Tensor]:
    """The passes that hold for every target."""
    for step in (deduplicate, recognise, sink_transposes, deduplicate, fold_into_weights, merge_products):
        graph = step(graph)
    return pack_weights(graph)


def make_exact(graph: Graph[Tensor], free: Collection[str]) -> Graph[Tensor]:
    """Gives each number the arithmetic that it needs. The 64-bit integers among the `free` outputs may be narrowed."""
    graph = narrow_integers(sharpen(check_range(graph)), free)
    if not any(is_wide(node.dtype) for node in graph.nodes()) or (restated := restate_wide(graph)) is graph:
        return graph
    return narrow_integers(restated, free)


__all__ = ["Cutter", "Region", "halve_weights", "lower", "make_exact", "optimise", "restate_for_draws"]
