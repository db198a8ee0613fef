"""The graph that every format is read into. It is private: users never see it."""

from anygpu.ir.node import Body, Graph, Node, ancestors, attribute, current_source, tracing
from anygpu.ir.shapes import inverse, is_one, keeps_order, reshape_groups

__all__ = [
    "Body",
    "Graph",
    "Node",
    "ancestors",
    "attribute",
    "current_source",
    "inverse",
    "is_one",
    "keeps_order",
    "reshape_groups",
    "tracing",
]
