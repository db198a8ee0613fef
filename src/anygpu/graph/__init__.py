"""The graph that every format is read into. `ir` has the functions that build its nodes. Users never see it."""

from anygpu.graph.node import Body, Graph, Node, ancestors, attribute, current_source, inherit, tracing
from anygpu.graph.reductions import JOINS, neutral
from anygpu.graph.shapes import inverse, is_one, keeps_order, reshape_groups

__all__ = [
    "JOINS",
    "Body",
    "Graph",
    "Node",
    "ancestors",
    "attribute",
    "current_source",
    "inherit",
    "inverse",
    "is_one",
    "keeps_order",
    "neutral",
    "reshape_groups",
    "tracing",
]
