"""Checks a node's inputs, outputs and attribute types against ONNX's specification."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast, get_args

from onnx import AttributeProto, NodeProto, defs

from anygpu.errors import ModelError, quoted
from anygpu.frontends.onnx.structure import node_name
from anygpu.frontends.registry import Operator
from anygpu.graph.dtypes import INT32_MAX, DType

# Exporters leave out Resize's roi and scales even in the opset that requires them.
_LAX = {("Resize", 1), ("Resize", 2)}
_ATTRIBUTE_TYPES: dict[object, int] = {
    **dict.fromkeys((int, bool, DType), AttributeProto.INT),
    **dict.fromkeys((Sequence[int], tuple[int, ...]), AttributeProto.INTS),
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
}


@dataclass(frozen=True)
class Schema:
    """What ONNX's specification asks of a node, copied out because each look into it is slow."""

    # Each attribute's type, or None where that is not checked.
    attributes: dict[str, int | None]
    _required: list[str]
    _optional: list[bool]
    _counts: dict[str, tuple[int, int]]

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
            if found != (expected := self.attributes.get(name) or found):
                describe = AttributeProto.AttributeType.Name
                return f"has attribute {quoted(name)} of type {describe(found)}, where {describe(expected)} is expected"
        return next((f"lacks its attribute {quoted(name)}" for name in self._required if name not in types), None)


@functools.cache
def find_schema(op_type: str, opset: int, domain: str = "") -> Schema | None:
    found = specification(op_type, opset, domain)
    return None if found is None else _copied(found)


def specification(op_type: str, opset: int, domain: str = "") -> defs.OpSchema | None:
    """ONNX Runtime's optimiser writes operators, such as LayerNormalization, into opsets older than their first."""
    newest = defs.onnx_opset_version()
    for version in range(min(max(opset, 1), newest), newest + 1):
        if defs.has(op_type, version, domain):
            return defs.get_schema(op_type, version, domain)
    return None


def _copied(schema: defs.OpSchema) -> Schema:
    return Schema(
        {name: int(cast(int, attribute.type)) for name, attribute in schema.attributes.items()},
        [name for name, attribute in schema.attributes.items() if attribute.required],
        [formal.option == defs.OpSchema.FormalParameterOption.Optional for formal in schema.inputs],
        {"input": (schema.min_input, schema.max_input), "output": (schema.min_output, schema.max_output)},
    )


@functools.cache
def schema_of(operator: Operator) -> Schema:
    """For a domain of which ONNX has no specification: what the operator's function takes."""
    spec = operator.spec
    most = INT32_MAX if spec.varargs else len(spec.args)
    optional = [type(None) in get_args(spec.annotations.get(name)) for name in spec.args]
    counts = {"input": (operator.fewest_inputs, most), "output": (1, INT32_MAX)}
    types = {name: _ATTRIBUTE_TYPES.get(annotation) for name, annotation in operator.attributes.items()}
    return Schema(types, [], optional, counts)
