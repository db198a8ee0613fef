"""Computes a 64-bit integer in 32 bits where its range proves that enough, as for most indices and sizes."""

from collections.abc import Collection

from anygpu.graph import Graph, Node, ancestors, inherit, ir
from anygpu.graph.dtypes import INT32, INT64, UINT32, UINT64, is_float
from anygpu.graph.expr import walk
from anygpu.graph.expr.index import as_expr
from anygpu.graph.ranges import Range, size_range

_HALVES = {INT64: INT32, UINT64: UINT32}


def narrow_integers(graph: Graph, free: Collection[str]) -> Graph:
    """The `free` outputs may come out in 32 bits."""
    if graph.dtypes.isdisjoint(_HALVES):
        return graph
    nodes = ancestors(graph.outputs.values(), stop=lambda node: node.is_constant)
    longs = [node for node in nodes if node.dtype in _HALVES]
    ranges: dict[Node, Range] = {}
    for node in ancestors(longs, stop=lambda node: node.is_constant or node.dtype.kind in "fb"):
        ranges[node] = _range(node, [ranges.get(x) or Range.of(x.dtype) for x in node.inputs])
    # Each node in its own dtype, and those that fit in 32 bits too. A form that nothing reads is dropped.
    whole: dict[Node, Node] = {}
    short: dict[Node, Node] = {}
    for node in nodes:
        half = _HALVES.get(node.dtype)
        fits = half is not None and ranges[node].fits(half)
        result = _in_32_bits(node, fits, whole, short) or _rebuilt(node, whole, short)
        whole[node] = _rebuilt(node, whole, short) if node.is_a(ir.Copy) else ir.cast(result, node.dtype)
        if half is not None and fits:
            short[node] = ir.cast(result, half)
        inherit([whole[node], short.get(node, result)], node)
    shortened = {name for name in free if graph.outputs[name] in short and not graph.outputs[name].is_a(ir.Input)}
    return Graph({name: (short if name in shortened else whole)[node] for name, node in graph.outputs.items()})


def _range(node: Node, operands: list[Range]) -> Range:
    """Arithmetic that may wrap can give any value."""
    if is_float(node.dtype):
        found = None
    elif not node.is_constant:
        found = node.primitive.value_range(node, operands)
    elif node.size == 0 or (not node.is_a(ir.Constant) and node.dtype.itemsize < 8):
        # Narrow constants may be large weights, which are not worth reading for this.
        found = None
    else:
        found = Range(int((value := ir.value_of(node)).min()), int(value.max()))
    return found if found is not None and found.fits(node.dtype) else Range.of(node.dtype)


def _indices(node: Node) -> range:
    """The places of the operands that may have any integer dtype."""
    return range(0) if node.primitive.first_index is None else range(node.primitive.first_index, len(node.inputs))


def _rebuilt(node: Node, whole: dict[Node, Node], short: dict[Node, Node]) -> Node:
    if node.is_constant:
        return node
    inputs = [short[x] if place in _indices(node) and x in short else whole[x] for place, x in enumerate(node.inputs)]
    return node if all(new is old for new, old in zip(inputs, node.inputs)) else ir.rebuild(node, inputs)


def _in_32_bits(node: Node, fits: bool, whole: dict[Node, Node], short: dict[Node, Node]) -> Node | None:
    if node.is_constant or not node.primitive.works_in_any_width:
        return None
    values = [x for place, x in enumerate(node.inputs) if x.dtype in _HALVES and place not in _indices(node)]
    inputs = [short.get(x, whole[x]) for x in node.inputs]
    if not all(x in short for x in values):
        return None
    # Comparisons keep their dtype. So do sorts, which count in 32 bits anyway: tuning results go by that dtype.
    if node.dtype not in _HALVES or node.is_a(ir.Ranking):
        return ir.rebuild(node, inputs) if values else None
    if not fits or (node.is_a(ir.Sizes) and not _is_index_arithmetic(node)):
        return None
    if node.is_a(ir.Sizes):
        return ir.sizes(ir.Sizes.of(node).value, _HALVES[node.dtype])
    if node.is_a(ir.Cast):
        return ir.cast(inputs[0], _HALVES[node.dtype])
    return ir.emit(node.primitive, inputs, node.shape, _HALVES[node.dtype])


def _is_index_arithmetic(sizes: Node) -> bool:
    """Whether every step on the way to these sizes fits in 32 bits too."""
    return all(size_range(part).fits(INT32) for part in walk(map(as_expr, ir.Sizes.of(sizes).value.flat)))
