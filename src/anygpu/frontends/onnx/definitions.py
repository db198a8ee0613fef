"""ONNX defines many operators as a graph of simpler ones. That runs where anygpu has no function of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, defs, helper

from anygpu.errors import UnsupportedError
from anygpu.frontends.onnx.functions import Call
from anygpu.frontends.onnx.schemas import find_schema, specification
from anygpu.frontends.onnx.structure import names_read, node_name, text
from anygpu.frontends.onnx.values import TensorSequence, Value


@dataclass(frozen=True)
class Definition:
    """`node` has all of its attributes, the defaults too. `version` picks among the operator's definitions."""

    node: NodeProto
    # An OpSchema, whose type stubs lack the methods for definitions.
    schema: Any
    version: int
    depends_on_types: bool

    def input_types(self, inputs: Sequence[Value]) -> tuple[bytes, ...]:
        """All that the graph may depend on, as serialised types."""
        return tuple(_type_of(value).SerializeToString() for value in inputs) if self.depends_on_types else ()

    def graph(self, input_types: Sequence[bytes]) -> GraphProto:
        """Nodes that read the node's inputs and define its outputs. They all go by its name."""
        captured = set(names_read(self.node)) - set(self.node.input)
        graph = GraphProto(node=Call(self.node, self._function(input_types), captured).body())
        for inner in graph.node:
            inner.name = node_name(self.node)
        return graph

    def _function(self, input_types: Sequence[bytes]) -> FunctionProto:
        try:
            if self.depends_on_types:
                node = self.node.SerializeToString()
                data = self.schema.get_context_dependent_function_with_opset_version(self.version, node, input_types)
            else:
                data = self.schema.get_function_with_opset_version(self.version)
        except (RuntimeError, ValueError):
            data = b""
        if not data:
            raise UnsupportedError(f"{self.node.op_type}, which ONNX does not define for these inputs and attributes")
        function: FunctionProto = FunctionProto.FromString(data)
        return function


def find_definition(node: NodeProto, domain: str, opset: int) -> Definition | None:
    """None also for a node with an attribute that the definition would ignore. Raises for a damaged node."""
    schema, checker = specification(text(node.op_type), opset, domain), find_schema(text(node.op_type), opset, domain)
    if schema is None or checker is None:
        return None
    (versions, depends_on_types), given = _versions(schema), {attribute.name for attribute in node.attribute}
    if not versions or not given <= checker.attributes.keys():
        return None
    checker.check(node)
    complete = NodeProto()
    complete.CopyFrom(node)
    for name, attribute in schema.attributes.items():
        if name not in given and attribute.default_value.name:
            complete.attribute.append(attribute.default_value)
    version = max((version for version in versions if version <= opset), default=min(versions))
    return Definition(complete, schema, version, depends_on_types)


def defined_operators() -> set[str]:
    """Every operator that the installed onnx has a definition for."""
    return {f"{schema.domain}.{schema.name}".lstrip(".") for schema in defs.get_all_schemas() if _versions(schema)[0]}


def _versions(schema: Any) -> tuple[list[int], bool]:
    """The opsets that have a definition, and whether those depend on types."""
    typed = list(schema.context_dependent_function_opset_versions)
    return typed or list(schema.function_opset_versions), bool(typed)


def _type_of(value: Value) -> TypeProto:
    if value is None:
        return TypeProto()
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    if isinstance(value, TensorSequence):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element_type, None))
    return helper.make_tensor_type_proto(
        element_type, [size if isinstance(size, int) else None for size in value.shape]
    )
