"""Computes a repeated expression once."""

from collections.abc import Hashable

from anygpu.compiler.passes.rewrite import Readers, rewrite
from anygpu.graph import Graph, Node, ir
from anygpu.graph.expr import Expr, is_fixed

_SMALL = 64
# Each layer counts its positions anew, and its mask is shared only if those constants are seen to be equal.
_SMALL_INTEGERS = 4096


def deduplicate(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}
    # Most nodes are the only one of their kind on their operands, and need no closer look.
    firsts: dict[Hashable, Node | None] = {}

    def rule(node: Node, readers: Readers) -> Node | None:
        if node.primitive.is_given:
            return None
        kind = (node.primitive.label, *[x for x in node.inputs if not isinstance(x.primitive, ir.Constant)])
        if (first := firsts.setdefault(kind, node)) is node:
            return None
        if first is not None:
            seen[_key(first)], firsts[kind] = first, None
        first = seen.setdefault(_key(node), node)
        return None if first is node else first

    return rewrite(graph, rule)


def _key(node: Node) -> Hashable:
    primitive = node.primitive
    settings = tuple(primitive.value.flat if isinstance(primitive, ir.Sizes) else vars(primitive).values())
    return primitive.name, tuple(map(_identity, node.inputs)), _plain(node.shape), node.dtype, _plain(settings)


def _identity(node: Node) -> Hashable:
    if node.is_a(ir.Constant) and node.size <= (_SMALL if node.dtype.kind == "f" else _SMALL_INTEGERS):
        return (node.dtype, node.shape, ir.Constant.of(node).value.tobytes())
    return node


def _plain(value: Hashable) -> Hashable:
    """Comparing symbolic sizes would record guards, so they stand in by number."""
    if isinstance(value, tuple):
        return value if is_fixed(value) else tuple(map(_plain, value))
    return ("expr", value.serial) if isinstance(value, Expr) else value
