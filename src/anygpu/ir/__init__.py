"""The graph that every format is read into. It is private: users never see it."""

from anygpu.ir.node import Body, Graph, Node, ancestors, attribute, current_source, inherit, tracing
from anygpu.ir.reductions import JOINS, neutral
from anygpu.ir.shapes import inverse, is_one, keeps_order, reshape_groups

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
