"""The file's nodes as plain data, for the model's graph and for each function of its library."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from anygpu.errors import ModelError, quoted
from anygpu.frontends.tfjs.attributes import decode

# Inside a function, an output goes by its name in the operator's definition. These are the ones that are not first.
_LATER_OUTPUTS = {
    "ListDiff": ("idx",),
    "MaxPoolWithArgmax": ("argmax",),
    "Merge": ("value_index",),
    "NonMaxSuppressionV4": ("valid_outputs",),
    "NonMaxSuppressionV5": ("selected_scores", "valid_outputs"),
    "Switch": ("output_true",),
    "TensorArrayV3": ("flow",),
    "TensorListPopBack": ("tensor",),
    "TopKV2": ("indices",),
    **dict.fromkeys(("Unique", "UniqueV2"), ("idx",)),
    **dict.fromkeys(("TensorArrayConcatV3", "TensorListConcat", "TensorListConcatV2"), ("lengths",)),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), ("batch_mean", "batch_variance")),
}
ARGUMENT = "_Arg"

K = TypeVar("K", bound=Hashable)


class Edge(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node


@dataclass(frozen=True)
class NodeDef:
    name: str
    op: str
    inputs: tuple[Edge, ...]
    # The nodes that must run first. They carry no data, but they place a node in a branch or a loop.
    after: tuple[str, ...]
    attributes: Mapping[str, Any]

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({self.op if self.op.isidentifier() else quoted(self.op)})"


NodeDefs = Mapping[str, NodeDef]


@dataclass(frozen=True)
class Function:
    nodes: NodeDefs
    arguments: Sequence[Edge]
    results: Sequence[Edge]


def edge_of(name: str, operators: Mapping[str, str] | None = None) -> Edge:
    """Reads `node`, `node:1` and, given each node's operator, a function's `node:output:0`."""
    node, *rest = name.split(":")
    if not rest or not rest[-1].isdecimal():
        return Edge(name)
    later = _LATER_OUTPUTS.get((operators or {}).get(node, ""), ())
    return Edge(node, int(rest[-1]) + (later.index(rest[0]) + 1 if rest[0] in later else 0))


def parse_nodes(entries: Sequence[Mapping[str, Any]], arguments: Sequence[str] = ()) -> dict[str, NodeDef]:
    operators = {entry["name"]: entry["op"] for entry in entries}
    nodes = {name: NodeDef(name, ARGUMENT, (), (), {}) for name in arguments}
    for entry in entries:
        name, inputs = str(entry["name"]), entry.get("input") or ()
        if name in nodes:
            raise ModelError(f"two nodes are named {quoted(name)}.")
        attributes = {key: decode(value) for key, value in (entry.get("attr") or {}).items() if key[:1] != "_"}
        nodes[name] = NodeDef(
            name,
            str(entry["op"]),
            tuple(edge_of(source, operators) for source in inputs if not source.startswith("^")),
            tuple(source[1:] for source in inputs if source.startswith("^") and source[1:] in operators),
            {key: value for key, value in attributes.items() if value is not None},
        )
    for node in nodes.values():
        for edge in node.inputs:
            if edge.node not in nodes:
                raise ModelError(f"{node} reads {quoted(edge)}, which no node gives.")
    return nodes


def parse_function(entry: Mapping[str, Any]) -> Function:
    signature, entries = entry["signature"], entry.get("nodeDef") or ()
    arguments = [argument["name"] for argument in signature.get("inputArg", ())]
    nodes = parse_nodes(entries, arguments)
    operators = {name: node.op for name, node in nodes.items()}
    results = [edge_of(entry["ret"][result["name"]], operators) for result in signature.get("outputArg", ())]
    for edge in results:
        if edge.node not in nodes:
            raise ModelError(f"function {quoted(signature['name'])} returns {quoted(edge)}, which no node gives.")
    return Function(nodes, [Edge(name) for name in arguments], results)


def in_order(roots: Iterable[K], needs: Callable[[K], Iterable[K]]) -> list[K]:
    """The roots and all that they need, each after its needs. Graphs are too deep for recursion."""
    done: dict[K, None] = {}
    entered: set[K] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        key, finished = stack.pop()
        if finished:
            done[key] = None
        elif key not in done:
            if key in entered:
                raise ModelError(f"{quoted(key)} depends on itself, and not through a loop.")
            entered.add(key)
            stack.append((key, True))
            stack.extend((need, False) for need in reversed(list(needs(key))))
    return list(done)
