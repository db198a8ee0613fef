"""Checks a node's inputs, outputs and attribute types against ONNX's specification."""

import functools
from typing import cast

from onnx import AttributeProto, NodeProto, defs

from anygpu.errors import ModelError, quoted
from anygpu.formats.onnx.structure import node_name

# Exporters leave out Resize's roi and scales even in the opset that requires them.
_LAX = {("Resize", 1), ("Resize", 2)}


class Schema:
    """What ONNX's specification asks of a node, copied out because each look into it is slow."""

    def __init__(self, schema: defs.OpSchema) -> None:
        self.attributes = {name: int(cast(int, attribute.type)) for name, attribute in schema.attributes.items()}
        self._required = [name for name, attribute in schema.attributes.items() if attribute.required]
        self._optional = [formal.option == defs.OpSchema.FormalParameterOption.Optional for formal in schema.inputs]
        self._counts = {
            "input": (schema.min_input, schema.max_input),
            "output": (schema.min_output, schema.max_output),
        }

    def check(self, node: NodeProto) -> None:
        if fault := self._fault(node):
            raise ModelError(f"node {quoted(node_name(node))} ({node.op_type}) {fault}.")

    def _fault(self, node: NodeProto) -> str | None:
        for side, (least, most) in self._counts.items():
            count = len(getattr(node, side))
            if not least <= count <= most:
                bound = least if least == most else f"at least {least}" if count < least else f"at most {most}"
                return f"has {count} {side}(s), but takes {bound}"
        for position, name in enumerate(node.input):
            if not name and not any(self._optional[position : position + 1]) and (node.op_type, position) not in _LAX:
                return f"leaves out its input {position}, which is required"
        types = {attribute.name: 0 if attribute.ref_attr_name else attribute.type for attribute in node.attribute}
        for name, found in types.items():
            if found != (expected := self.attributes.get(name, found)):
                describe = AttributeProto.AttributeType.Name
                return f"has attribute {quoted(name)} of type {describe(found)}, where {describe(expected)} is expected"
        return next((f"lacks its attribute {quoted(name)}" for name in self._required if name not in types), None)


@functools.cache
def find_schema(op_type: str, opset: int) -> Schema | None:
    """ONNX Runtime's optimiser writes operators, such as LayerNormalization, into opsets older than their first."""
    for version in range(opset, max(opset, defs.onnx_opset_version()) + 1):
        if defs.has(op_type, version):
            return Schema(defs.get_schema(op_type, version))
    return None
