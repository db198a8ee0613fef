"""Replaces each call of a model's local functions with the function's body."""

from collections.abc import Iterable, Mapping, MutableSequence

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from anygpu import limits
from anygpu.errors import ModelError, quoted
from anygpu.frontends.onnx.registry import DEFAULT_DOMAINS
from anygpu.frontends.onnx.structure import node_name, subgraphs, text

_Key = tuple[str, str, str]
_Around = tuple[_Key | None, ...]
# Each node of a body notes its function's opset, which need not be the model's.
_OPSET = "anygpu.opset"


def standard_opset(owner: ModelProto | FunctionProto) -> int | None:
    return next((int(entry.version) for entry in owner.opset_import if entry.domain in DEFAULT_DOMAINS), None)


def opset_of(node: NodeProto, default: int) -> int:
    notes = [text(entry.value) for entry in node.metadata_props[:] if entry.key == _OPSET]
    return int(notes[-1]) if notes and notes[-1].isdecimal() and len(notes[-1]) < 20 else default


def inline_functions(model: ModelProto) -> None:
    if model.functions:
        inliner = _Inliner(
            {(function.domain, function.name, function.overload): function for function in model.functions}
        )
        # Functions that each call the next twice make a billion nodes of a small file, so count before copying.
        limits.require_nodes(inliner.count(model.graph.node, ()))
        inliner.inline_in(model.graph, ())


class _Inliner:
    """`around` has the functions that a node is inside, and None for each subgraph."""

    def __init__(self, functions: Mapping[_Key, FunctionProto]) -> None:
        self._functions = functions
        self._counts: dict[_Key, int] = {}
        self._made = 0

    def count(self, nodes: Iterable[NodeProto], around: _Around) -> int:
        total = 0
        for node in nodes:
            if (key := self._called(node, around)) is None:
                total += 1 + sum(self.count(graph.node, (*around, None)) for graph in subgraphs(node).values())
                continue
            if key not in self._counts:
                self._counts[key] = self.count(self._functions[key].node, (*around, key))
            total += len(node.output) + self._counts[key]
        return total

    def inline_in(self, graph: GraphProto, around: _Around) -> None:
        nodes = self._inlined(graph.node, around)
        graph.ClearField("node")
        graph.node.extend(nodes)

    def _inlined(self, nodes: Iterable[NodeProto], around: _Around) -> list[NodeProto]:
        result = []
        for node in nodes:
            # A graph that is passed as an attribute escapes the first count.
            self._made += 1
            limits.require_nodes(self._made)
            if (key := self._called(node, around)) is not None:
                result += self._inlined(Call(node, self._functions[key]).body(), (*around, key))
                continue
            for graph in subgraphs(node).values():
                self.inline_in(graph, (*around, None))
            result.append(node)
        return result

    def _called(self, node: NodeProto, around: _Around) -> _Key | None:
        key = (node.domain, node.op_type, node.overload)
        if key in around:
            raise ModelError(f"function {quoted(node.op_type)} calls itself.")
        limits.require_nesting(len(around))
        return key if key in self._functions else None


class Call:
    """Copies a function's body, with the caller's tensors and attributes in place of the formal ones.

    The `captured` names belong to the caller's graph, and stay as they are.
    """

    def __init__(self, node: NodeProto, function: FunctionProto, captured: Iterable[str] = ()) -> None:
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise ModelError(
                f"node {quoted(node_name(node))} has more inputs or outputs than function {quoted(function.name)}."
            )
        self._node, self._function, self._opset = node, function, standard_opset(function)
        self._attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)}
        self._names = {name: name for name in captured} | dict.fromkeys(["", *function.input], "")
        self._names |= dict(zip(function.input, node.input))
        # Node names may repeat, but an output's name is unique.
        self._prefix = next(filter(None, node.output), node.name)

    def body(self) -> list[NodeProto]:
        copy = FunctionProto()
        copy.CopyFrom(self._function)
        for node in copy.node:
            self._adapt(node)
        results = [
            NodeProto(op_type="Identity", input=[self._renamed(formal)], output=[actual])
            for formal, actual in zip(copy.output, self._node.output)
        ]
        return [*copy.node, *results]

    def _renamed(self, name: str) -> str:
        return self._names.get(name, f"{self._prefix}::{name}")

    def _rename_all(self, names: MutableSequence[str]) -> None:
        names[:] = [self._renamed(name) for name in names]

    def _adapt(self, node: NodeProto) -> None:
        node.name = node.name and f"{node_name(self._node)}/{node.name}"
        if self._opset is not None:
            node.metadata_props.add(key=_OPSET, value=str(self._opset))
        self._rename_all(node.input)
        self._rename_all(node.output)
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in self._attributes:
                name = attribute.name
                attribute.CopyFrom(self._attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            elif attribute.type == AttributeProto.GRAPH:
                self._adapt_graph(attribute.g)

    def _adapt_graph(self, graph: GraphProto) -> None:
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
            value.name = self._renamed(value.name)
        for node in graph.node:
            self._adapt(node)
