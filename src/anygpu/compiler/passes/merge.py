"""Joins products that share their left operand, such as attention's Q, K and V or a detector's heads, into one."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from anygpu.compiler.passes.pack import form_of_codes
from anygpu.compiler.passes.rewrite import either_way, replace
from anygpu.graph import Graph, Node, attribute, ir, is_one, readers_of
from anygpu.graph.dtypes import FLOAT32, INT32, is_float
from anygpu.graph.expr import Shape, divisible, is_fixed, same_shape
from anygpu.graph.primitives.packed import rows_of

# Well under the smallest limit on a binding.
_MOST_WEIGHTS = 8 << 20


@dataclass(frozen=True)
class _Member:
    """`end` is the product, or the product plus its bias.

    An integer product may first become float32, and be multiplied by a run-time `scale` times constant `factors`.
    """

    product: Node
    end: Node
    bias: Node
    scale: Node | None = None
    factors: Node | None = None
    between: tuple[Node, ...] = ()


def merge_products(graph: Graph) -> Graph:
    products = list(filter(_mergeable, graph.live))
    if len({node.inputs[0] for node in products}) == len(products):
        return graph
    readers, outputs = readers_of(graph.live), set(graph.outputs.values())
    # Weights in blocks are joined only with others of their layout.
    siblings: defaultdict[tuple[Node, Hashable, Node | None, str | None], list[_Member]] = defaultdict(list)
    for node in products:
        member = _member(node, lambda x: readers[x][0] if len(readers[x]) == 1 and x not in outputs else None)
        # A product followed by arithmetic would lose its epilogue, and so gain nothing.
        if member.end not in outputs and all(other.primitive.is_layout for other in readers[member.end]):
            blocks = rows_of(node.inputs[1], node.ndim - 2) if node.is_a(ir.Matmul) else None
            siblings[node.inputs[0], _settings(node), member.scale, blocks and blocks.layout].append(member)
    families = {
        member.end: family
        for (*_, layout), family in siblings.items()
        if len(family) > 1 and (layout or sum(int(member.product.inputs[1].size) for member in family) <= _MOST_WEIGHTS)
        for member in family
    }
    parts: dict[Node, Node] = {}

    def substitute(node: Node, replaced: Mapping[Node, Node]) -> Node | None:
        if node in families and node not in parts:
            # Those of whole vectors go first, and so stay aligned.
            family = sorted(families[node], key=lambda member: not divisible(member.product.shape[-1], 4))
            first, weights = family[0].product, ir.concat([member.product.inputs[1] for member in family], -1)
            wide = ir.rebuild(first, [replaced[first.inputs[0]], weights], (*first.shape[:-1], weights.shape[-1]))
            if (scale := family[0].scale) is not None:
                factors = ir.concat([member.factors for member in family if member.factors], -1)
                wide = ir.cast(wide, FLOAT32) * (replaced[scale] * factors)
            wide += ir.concat([member.bias for member in family], -1)
            shards = ir.split(wide, [member.end.shape[-1] for member in family], -1)
            merged = [x for member in family for x in (member.product, *member.between, member.end)]
            names = [name for x in merged for name in x.sources or ()]
            attribute([wide], names, family[0].product.principal)
            # The kernels that read the shards do none of the products' work.
            attribute(shards, ())
            parts.update(zip((member.end for member in family), shards))
        return parts.get(node)

    return replace(graph, substitute) if families else graph


def _mergeable(node: Node) -> bool:
    if isinstance(conv := node.primitive, ir.Conv):
        is_plain = conv.groups == 1 and is_float(node.dtype) and is_fixed(conv.before) and not node.is_constant
        return is_plain and node.inputs[1].is_constant
    if not isinstance(node.primitive, ir.Matmul):
        return False
    weights = node.inputs[1]
    return weights.is_constant and all(map(is_one, weights.shape[:-2])) and divisible(weights.shape[-1], 4)


def _settings(product: Node) -> Hashable:
    """What convolutions must have in common. Symbolic sizes are not compared, since that would record guards."""
    if not isinstance(conv := product.primitive, ir.Conv):
        return None
    sizes = tuple(size if isinstance(size, int) else str(size.serial) for size in product.shape[:-1])
    weights = product.inputs[1]
    return conv.strides, conv.dilations, conv.before, sizes, weights.shape[:-1], form_of_codes(weights)


def _member(product: Node, only_reader: Callable[[Node], Node | None]) -> _Member:
    row = (1,) * (product.ndim - 1) + product.shape[-1:]
    member = _rescaled(product, row, only_reader) or _Member(product, product, ir.full(row, 0, product.dtype))
    if (reader := only_reader(member.end)) is not None:
        for _, bias in either_way(reader, "add"):
            if bias.is_constant and same_shape(bias.shape, row):
                return dataclasses.replace(member, end=reader, bias=bias)
    return member


def _rescaled(product: Node, row: Shape, only_reader: Callable[[Node], Node | None]) -> _Member | None:
    cast = only_reader(product) if product.dtype == INT32 else None
    if cast is None or not cast.is_a(ir.Cast) or cast.dtype != FLOAT32 or (end := only_reader(cast)) is None:
        return None
    for _, amount in either_way(end, "multiply"):
        fits = same_shape(amount.shape, row) or is_one(amount.size)
        for scale, factors in either_way(scales := _unshaped(amount), "multiply") if fits else ():
            if factors.is_constant and is_one(scale.size):
                factors = ir.broadcast_to(ir.reshape(factors, amount.shape), row)
                # Adding this zero changes no value, and not even the sign of a zero.
                bias = ir.full(row, -0.0, FLOAT32)
                return _Member(product, end, bias, _unshaped(scale), factors, (cast, scales, end))
    return None


def _unshaped(x: Node) -> Node:
    while x.is_a(ir.Reshape) and not x.is_constant:
        x = x.inputs[0]
    return x
