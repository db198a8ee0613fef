"""Joins matrix products that share their left operand, such as attention's Q, K and V, into one wider product."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from anygpu.compiler.passes.rewrite import either_way, replace
from anygpu.graph import Graph, Node, attribute, ir, is_one, readers_of
from anygpu.graph.expr import divisible, same_shape

# Well under the smallest limit on a binding.
_MOST_WEIGHTS = 8 << 20


@dataclass(frozen=True)
class _Member:
    """`end` is the product, or the product plus its bias."""

    product: Node
    end: Node
    bias: Node


def merge_products(graph: Graph) -> Graph:
    nodes, outputs = graph.nodes(), set(graph.outputs.values())
    readers = readers_of(nodes)
    siblings: defaultdict[Node, list[_Member]] = defaultdict(list)
    for node in filter(_mergeable, nodes):
        member = _member(node, [] if node in outputs else readers[node])
        # A product followed by arithmetic would lose its epilogue, and so gain nothing.
        if member.end not in outputs and all(other.primitive.is_layout for other in readers[member.end]):
            siblings[node.inputs[0]].append(member)
    families = {
        member.end: family
        for family in siblings.values()
        if len(family) > 1 and sum(int(member.product.inputs[1].size) for member in family) <= _MOST_WEIGHTS
        for member in family
    }
    parts: dict[Node, Node] = {}

    def substitute(node: Node, replaced: Mapping[Node, Node]) -> Node | None:
        if node in families and node not in parts:
            family = families[node]
            weights = ir.concat([member.product.inputs[1] for member in family], -1)
            wide = ir.matmul(replaced[family[0].product.inputs[0]], weights)
            wide += ir.concat([member.bias for member in family], -1)
            shards = ir.split(wide, [member.end.shape[-1] for member in family], -1)
            names = [name for member in family for x in (member.product, member.end) for name in x.sources or ()]
            attribute([wide], names, family[0].product.principal)
            # The kernels that read the shards do none of the products' work.
            attribute(shards, ())
            parts.update(zip((member.end for member in family), shards))
        return parts.get(node)

    return replace(graph, substitute) if families else graph


def _mergeable(node: Node) -> bool:
    if not node.is_a(ir.Matmul) or node.is_constant:
        return False
    weights = node.inputs[1]
    return weights.is_constant and all(map(is_one, weights.shape[:-2])) and divisible(weights.shape[-1], 4)


def _member(product: Node, readers: list[Node]) -> _Member:
    row = (1,) * (product.ndim - 1) + product.shape[-1:]
    for _, bias in either_way(readers[0], "add") if len(readers) == 1 else ():
        if bias.is_constant and same_shape(bias.shape, row):
            return _Member(product, readers[0], bias)
    return _Member(product, product, ir.full(row, 0, product.dtype))
