"""Rewrites of the graph, one pass a file. Constants and shapes fold earlier, as the nodes are made."""

from collections.abc import Collection

from anygpu.compiler.passes.blocks import fuse_vectors, keep_blocks
from anygpu.compiler.passes.bytes import multiply_bytes
from anygpu.compiler.passes.caches import attend_to_caches
from anygpu.compiler.passes.deduplicate import deduplicate
from anygpu.compiler.passes.doubles import check_range
from anygpu.compiler.passes.fold import fold_into_weights
from anygpu.compiler.passes.for_webgl import restate_for_webgl
from anygpu.compiler.passes.halve import halve_weights
from anygpu.compiler.passes.layout import sink_transposes
from anygpu.compiler.passes.lower import lower
from anygpu.compiler.passes.merge import merge_products
from anygpu.compiler.passes.narrow import narrow_integers
from anygpu.compiler.passes.pack import pack_weights
from anygpu.compiler.passes.recognise import recognise
from anygpu.compiler.passes.sharpen import sharpen
from anygpu.compiler.passes.split import Cutter, Region
from anygpu.compiler.passes.wide import restate_wide
from anygpu.graph import Graph
from anygpu.graph.dtypes import is_wide


def optimise(graph: Graph, keeps_blocks: bool) -> Graph:
    """The passes that hold for every target. One that `keeps_blocks` has kernels for weights in their files' blocks."""
    unique = deduplicate(graph)
    graph = sink_transposes(recognise(unique))
    graph = merge_products(fold_into_weights(graph if graph is unique else deduplicate(graph)))
    return pack_weights(keep_blocks(graph) if keeps_blocks else graph)


def make_exact(graph: Graph, free: Collection[str]) -> Graph:
    """Gives each number the arithmetic that it needs. The 64-bit integers among the `free` outputs may be narrowed."""
    graph = narrow_integers(sharpen(check_range(graph)), free)
    if not any(map(is_wide, graph.dtypes)) or (restated := restate_wide(graph)) is graph:
        return graph
    return narrow_integers(restated, free)


__all__ = [
    "Cutter",
    "Region",
    "attend_to_caches",
    "fuse_vectors",
    "halve_weights",
    "lower",
    "make_exact",
    "multiply_bytes",
    "optimise",
    "restate_for_webgl",
]
