"""The graph that every format is read into. `ir` has the functions that build its nodes. Users never see it."""

from anygpu.graph.graph import Body, Graph, ancestors, attribute, current_source, inherit, readers_of, tracing
from anygpu.graph.node import Node, Primitive
from anygpu.graph.reductions import JOINS, neutral
from anygpu.graph.shapes import inverse, is_one, keeps_order, reshape_groups

__all__ = [
    "JOINS", "Body", "Graph", "Node", "Primitive", "ancestors", "attribute", "current_source", "inherit", "inverse",
    "is_one", "keeps_order", "neutral", "readers_of", "reshape_groups", "tracing",
]  # fmt: skip
