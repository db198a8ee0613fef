"""Decides which products may round their operands to float16, and which tensors are stored that way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from anygpu.codegen.target import Target
from anygpu.codegen.task import Group, Watch, names_of, stored_dtype
from anygpu.compiler.fusion import Schedule
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32
from anygpu.graph.expr import typical
from anygpu.graph.precision import Precision
from anygpu.plan import Feature

# A tensor that is read in more slices than this is checked as one.
_MOST_SLICES = 4
# A smaller product would gain nothing for its rounding error.
_FEWEST_FLOPS = 1 << 14
# These take an operand's rounding error for no more than it is. A norm or a difference could magnify it.
_TOLERANT = ("add", "multiply", "relu", "maximum", "minimum")


def allow_rounding(order: Schedule, results: Iterable[Node], target: Target, precision: Precision) -> None:
    """A product would round its operand anyway, so one that is stored in float16 loses nothing more."""
    if Feature.F16 not in target.features:
        return

    def holder(node: Node) -> Node:
        return holder(order.aliases[node]) if node in order.aliases else node

    for group in order.groups:
        group.may_round = group.is_heavy and group.depthwise is None and _may_round(group.root, precision)
    if not any(group.may_round or group.destination.is_a(ir.Append) for group in order.groups):
        return
    uses: defaultdict[Node, list[Watch]] = defaultdict(list)
    barred = set(map(holder, results))
    for group in order.groups:
        if group.root.primitive.writes_anywhere or not group.root.primitive.needs_kernel:
            barred |= {group.destination} if group.is_heavy else set()
        for stored, path, reader, place in _reads(group):
            if reader is group.root and group.may_round and place < reader.primitive.factors:
                part = path[-1] if path and path[-1].is_a(ir.Slice) and stored is holder(stored) else None
                uses[holder(stored)].append(Watch(part, (reader,)))
            elif _is_tolerant(reader):
                uses[holder(stored)].append(Watch(None, ()))
            else:
                barred.add(holder(stored))
    written = {x for group in order.groups for x in group.destinations if not x.is_a(ir.Append)}
    halved = {
        node: _merged(node, watches)
        for node, watches in uses.items()
        if node in written and node not in barred and any(watch.products for watch in watches)
    }
    halved |= {alias: halved[holder(alias)] for alias in order.aliases if holder(alias) in halved}
    caches = (group.destination for group in order.groups if group.destination.is_a(ir.Append))
    halved |= {cache: [Watch(None, cache.inputs[:1])] for cache in caches if stored_dtype(cache) == FLOAT16}
    for group in order.groups:
        group.halved = halved


def _may_round(node: Node, precision: Precision) -> bool:
    is_half = node.dtype == FLOAT16 or (node.dtype == FLOAT32 and precision.activations == FLOAT16)
    if not is_half or not node.primitive.factors or typical(node.primitive.flops(node)) < _FEWEST_FLOPS:
        return False
    return precision.exempt.isdisjoint(names_of(node))


def _reads(group: Group) -> Iterator[tuple[Node, tuple[Node, ...], Node, int]]:
    """Each tensor that a kernel loads, the views that it passes through, and the node and place that take those."""
    computed = group.computed

    def moves(node: Node) -> bool:
        return node in computed and (node.is_a(ir.Concat) or (node.primitive.is_view and not node.is_a(ir.Cast)))

    def sources(node: Node, path: tuple[Node, ...]) -> Iterator[tuple[Node, tuple[Node, ...]]]:
        if moves(node):
            for operand in node.inputs:
                yield from sources(operand, (*path, node))
        elif node not in computed:
            yield node, path

    for reader in computed:
        for place, operand in enumerate(() if moves(reader) else reader.inputs):
            yield from ((stored, path, reader, place) for stored, path in sources(operand, ()))
    if not group.is_heavy:
        yield from ((stored, path, group.destination, 0) for stored, path in sources(group.root, ()))


def _is_tolerant(reader: Node) -> bool:
    function = reader.primitive.function if isinstance(reader.primitive, ir.Elementwise) else None
    return function in _TOLERANT or reader.is_a(ir.Pool)


def _merged(tensor: Node, watches: list[Watch]) -> list[Watch]:
    """Slices are checked apart, since the values of a joined Q, K and V may be tiny beside the keys."""
    products = tuple(dict.fromkeys(product for watch in watches for product in watch.products))
    parts = list(dict.fromkeys(watch.part for watch in watches))
    return [Watch(part, products, tensor) for part in (parts if len(parts) <= _MOST_SLICES else [None])]
