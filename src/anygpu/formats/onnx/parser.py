"""Turns a graph into a Program, checking each node against ONNX's schema and its operator's signature."""

import itertools
import typing
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any, Literal

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, helper

from anygpu.dtypes import FLOAT32, INT64, DType
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.formats.folder import Folder
from anygpu.formats.onnx.program import RUN_COUNT, Program, Step
from anygpu.formats.onnx.registry import DEFAULT_DOMAINS, Operator, find_operator
from anygpu.formats.onnx.schemas import Schema, find_schema, schema_of
from anygpu.formats.onnx.structure import defined_names, node_name, running_order, stored_tensors, subgraphs, text
from anygpu.formats.onnx.weights import dtype_of, read_array
from anygpu.operations import Tensor, constant


class Parser:
    """What anygpu lacks is collected, so that all of it can be reported at once. A damaged model raises."""

    def __init__(self, opset: int, folder: Folder) -> None:
        self._opset, self._folder = opset, folder
        self.operators: Counter[str] = Counter()
        self._random_nodes = itertools.count()
        self._lacking: dict[tuple[str, str], list[str]] = {}

    def refuse(self, what: str, noun: str, name: str) -> None:
        """Note that the node or tensor `name` needs `what`."""
        self._lacking.setdefault((what, noun), []).append(name)

    def unsupported(self) -> list[str]:
        return [
            f"{what} ({len(names)} {noun}s, such as {quoted(names[-1])})"
            if len(names) > 1
            else f"{what} (1 {noun}: {quoted(names[0])})"
            for (what, noun), names in sorted(self._lacking.items())
        ]

    def program(self, graph: GraphProto, wanted: Sequence[str], outer: Set[str] = frozenset()) -> Program:
        visible = outer | defined_names(graph)
        needed = set(wanted)
        steps = []
        for node in reversed(running_order(graph, wanted, outer)):
            outputs = [name if name in needed else "" for name in node.output]
            if not any(outputs):
                continue
            branches = {}
            for name, body in subgraphs(node).items():
                branches[name] = self.program(body, _wanted_of(body, node, outputs), visible)
                needed.update(set(branches[name].reads) - {value.name for value in body.input})
            needed.update(filter(None, node.input))
            needed.difference_update(outputs)
            if step := self._step(node, list(filter(None, outputs)) if branches else outputs, branches):
                steps.append(step)
                needed.update([] if step.salt is None else [RUN_COUNT])
        stored = stored_tensors(graph)
        weights = {}
        for name in sorted(needed & stored.keys()):
            try:
                weights[name] = self._constant(stored[name], name)
            except UnsupportedError as lack:
                self.refuse(str(lack), "weight", name)
        reads = needed - (stored.keys() - {value.name for value in graph.input})
        return Program(sorted(reads), weights, steps[::-1], wanted)

    def _step(self, node: NodeProto, outputs: list[str], branches: dict[str, Program]) -> Step | None:
        standard = node.domain in DEFAULT_DOMAINS
        kind = quoted(node.op_type if standard else f"{node.domain}.{node.op_type}")[1:-1]
        self.operators[kind] += 1
        name = node_name(node)
        operator = find_operator(node.op_type if standard else f"{node.domain}.{node.op_type}", self._opset)
        if operator is None:
            self.refuse(f"operator {kind}", "node", name)
            return None
        # ONNX Runtime puts some operators of its own, such as SimplifiedLayerNormalization, in the standard domain.
        schema = (find_schema(node.op_type, self._opset) if standard else None) or schema_of(operator)
        schema.check(node)
        inputs: list[str | Tensor | None] = [source or None for source in node.input]
        inputs += [None] * (len(operator.inputs) - len(inputs))
        attributes = self._attributes(node, operator, schema)
        if attributes is None:
            return None
        for position, parameter in enumerate(operator.inputs):
            inputs[position] = attributes.pop(parameter, inputs[position])
        for parameter in operator.required:
            if parameter not in attributes:
                raise ModelError(f"node {quoted(name)} ({kind}) lacks its attribute {quoted(parameter)}.")
        attributes = {key: value for key, value in attributes.items() if key not in branches}
        salt = next(self._random_nodes) if "noise" in operator.attributes else None
        return Step(name, kind, operator.function, inputs, attributes, branches, outputs, salt)

    def _attributes(self, node: NodeProto, operator: Operator, schema: Schema) -> dict[str, Any] | None:
        """The node's attributes as its function takes them, or None if any is refused."""
        values = {attribute.name: _plain_value(attribute) for attribute in node.attribute}
        known = set(schema.attributes)
        if "output_count" in operator.attributes:
            values["output_count"] = max(position for position, name in enumerate(node.output, 1) if name)
            known.add("output_count")
        converted = {}
        for key, value in values.items():
            try:
                if key not in known or (key not in operator.attributes and key not in operator.inputs):
                    raise UnsupportedError(f"attribute {quoted(key)}")
                converted[key] = self._converted(key, value, operator.attributes.get(key, Tensor), node)
            except UnsupportedError as lack:
                self.refuse(f"{node.op_type} with {lack}", "node", node_name(node))
        return converted if len(converted) == len(values) else None

    def _converted(self, key: str, value: Any, annotation: Any, node: NodeProto) -> Any:
        if annotation is Tensor:
            if isinstance(value, TensorProto | SparseTensorProto):
                return self._constant(value, node.output[0])
            return constant(value, FLOAT32 if np.asarray(value).dtype.kind == "f" and np.size(value) else INT64)
        if annotation is DType:
            return dtype_of(value)
        if typing.get_origin(annotation) is Literal and value not in typing.get_args(annotation):
            raise UnsupportedError(f"{key}={quoted(value) if isinstance(value, str) else value}")
        return bool(value) if annotation is bool else value

    def _constant(self, proto: TensorProto | SparseTensorProto, name: str) -> Tensor:
        return constant(read_array(proto, name, self._folder))


def _wanted_of(body: GraphProto, node: NodeProto, outputs: list[str]) -> list[str]:
    """A subgraph's outputs that are needed. Only those of `If` are known to match the node's one for one."""
    if node.op_type != "If":
        return [value.name for value in body.output]
    if len(body.output) != len(outputs) or body.input:
        raise ModelError(
            f"node {quoted(node_name(node))} (If) needs branches with no inputs and {len(outputs)} outputs, "
            f"but one has {len(body.input)} and {len(body.output)}."
        )
    return [value.name for value, name in zip(body.output, outputs) if name]


def _plain_value(attribute: AttributeProto) -> Any:
    value = None if attribute.ref_attr_name else helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return text(value)
    return tuple(value) if isinstance(value, list) else value
