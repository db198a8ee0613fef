"""Computes a 64-bit integer in 32 bits where its range proves that enough, as for most indices and sizes."""

from collections.abc import Collection

from anygpu.compiler.passes.ranges import Range, range_of, size_range
from anygpu.graph import Graph, Node, ancestors, inherit, ir
from anygpu.graph.dtypes import INT32, INT64, UINT32, UINT64
from anygpu.graph.expr import walk
from anygpu.graph.expr.index import as_expr

_HALVES = {INT64: INT32, UINT64: UINT32}
# These do the same in either width, given operands and a result that fit.
_IN_ANY_WIDTH = {"elementwise", "cast", "reshape", "transpose", "broadcast", "slice", "pad", "concat", "copy"}
_IN_ANY_WIDTH |= {"gather", "scatter", "sample", "iota", "sizes", "reduce", "scan", "matmul", "arg_reduce", "argsort"}


def narrow_integers(graph: Graph, free: Collection[str]) -> Graph:
    """The `free` outputs may come out in 32 bits."""
    nodes = ancestors(graph.outputs.values(), stop=lambda node: node.is_constant)
    longs = [node for node in nodes if node.dtype in _HALVES]
    if not longs:
        return graph
    ranges: dict[Node, Range | None] = {}
    for node in ancestors(longs, stop=lambda node: node.is_constant or node.dtype.kind in "fb"):
        ranges[node] = range_of(node, [ranges.get(x) for x in node.inputs])
    # Each node in its own dtype, and those that fit in 32 bits too. A form that nothing reads is dropped.
    whole: dict[Node, Node] = {}
    short: dict[Node, Node] = {}
    for node in nodes:
        half = _HALVES.get(node.dtype)
        fits = half is not None and (found := ranges[node]) is not None and found.fits(half)
        result = _in_32_bits(node, fits, whole, short) or _rebuilt(node, whole, short)
        whole[node] = _rebuilt(node, whole, short) if node.op == "copy" else ir.cast(result, node.dtype)
        if half is not None and fits:
            short[node] = ir.cast(result, half)
        inherit([whole[node], short.get(node, result)], node)
    shortened = {name for name in free if graph.outputs[name] in short and graph.outputs[name].op != "input"}
    return Graph({name: (short if name in shortened else whole)[node] for name, node in graph.outputs.items()})


def _indices(node: Node) -> range:
    """The places of the operands that may have any integer dtype."""
    return range({"gather": 1, "scatter": 2, "cast": 0}.get(node.op, len(node.inputs)), len(node.inputs))


def _rebuilt(node: Node, whole: dict[Node, Node], short: dict[Node, Node]) -> Node:
    if node.is_constant:
        return node
    inputs = [short[x] if place in _indices(node) and x in short else whole[x] for place, x in enumerate(node.inputs)]
    return node if all(new is old for new, old in zip(inputs, node.inputs)) else ir.rebuild(node, inputs)


def _in_32_bits(node: Node, fits: bool, whole: dict[Node, Node], short: dict[Node, Node]) -> Node | None:
    if node.is_constant or node.op not in _IN_ANY_WIDTH:
        return None
    values = [x for place, x in enumerate(node.inputs) if x.dtype in _HALVES and place not in _indices(node)]
    inputs = [short.get(x, whole[x]) for x in node.inputs]
    if not all(x in short for x in values):
        return None
    # Comparisons keep their dtype. So do sorts, which count in 32 bits anyway: tuning results go by that dtype.
    if node.dtype not in _HALVES or node.op in ("arg_reduce", "argsort"):
        return ir.rebuild(node, inputs) if values else None
    if not fits or (node.op == "sizes" and not _is_index_arithmetic(node)):
        return None
    if node.op == "sizes":
        return ir.sizes(node.attrs["value"], _HALVES[node.dtype])
    if node.op == "cast":
        return ir.cast(inputs[0], _HALVES[node.dtype])
    return ir.emit(node.op, inputs, node.shape, _HALVES[node.dtype], **node.attrs)


def _is_index_arithmetic(sizes: Node) -> bool:
    """Whether every step on the way to these sizes fits in 32 bits too."""
    return all(size_range(part).fits(INT32) for part in walk(map(as_expr, sizes.attrs["value"].flat)))
