"""Turns a graph into a Program, checking each node against ONNX's schema and its operator's signature."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, helper

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.folder import Folder
from anygpu.frontends.onnx.calls import Body, OperatorCall
from anygpu.frontends.onnx.declarations import declared_info
from anygpu.frontends.onnx.definitions import Definition, find_definition
from anygpu.frontends.onnx.functions import opset_of
from anygpu.frontends.onnx.registry import DEFAULT_DOMAINS, OPERATORS
from anygpu.frontends.onnx.schemas import Schema, find_schema, schema_of
from anygpu.frontends.onnx.structure import (
    defined_names,
    names_read,
    node_name,
    running_order,
    stored_tensors,
    subgraphs,
    text,
)
from anygpu.frontends.onnx.values import Value
from anygpu.frontends.onnx.weights import dtype_of, read_tensor
from anygpu.frontends.program import Program, Step
from anygpu.frontends.registry import Operator, permits
from anygpu.graph import Node
from anygpu.graph.dtypes import FLOAT32, INT64, DType
from anygpu.graph.ir import constant
from anygpu.graph.ir.noise import NOISE

_SMALL_ATTRIBUTES = {getattr(AttributeProto, kind) for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")}


class Parser:
    """What anygpu lacks is collected, so that all of it can be reported at once. A damaged model raises."""

    def __init__(self, opsets: Mapping[str, int], folder: Folder, cut: Mapping[str, memoryview | None]) -> None:
        """`opsets` has each domain's version, with the standard one under the empty name.

        `cut` has the raw data that was cut out of the outermost graph's initializers.
        """
        self._opsets, self._folder, self._cut = opsets, folder, cut
        self.operators: Counter[str] = Counter()
        self._random_nodes = itertools.count()
        self._nodes = self._depth = 0
        # Layers repeat their nodes, and each form is checked once.
        self._checked: dict[Hashable, Step[str]] = {}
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

    def program(self, graph: GraphProto, wanted: Sequence[str], outer: Set[str] = frozenset()) -> Program[str]:
        self._nodes += len(graph.node)
        limits.require_nodes(self._nodes)
        limits.require_nesting(self._depth)
        visible = outer | defined_names(graph)
        needed = set(wanted)
        steps: list[Step[str]] = []
        nodes = running_order(graph, wanted, outer)
        for node in reversed(nodes):
            outputs = [name if name in needed else "" for name in node.output[:]]
            if not any(outputs):
                continue
            needed.update(filter(None, inputs := node.input[:]))
            needed.difference_update(outputs)
            if (like := self._checked.get(form := _form(node, inputs, outputs))) is not None:
                self.operators[like.op_type] += 1
                steps.append(_repeated(like, node, inputs, outputs))
                continue
            domain = "" if node.domain in DEFAULT_DOMAINS else text(node.domain)
            opset = self._opsets.get(domain, 1) if domain else opset_of(node, self._opsets[""])
            full_name = f"{domain}.{text(node.op_type)}" if domain else text(node.op_type)
            kind, operator = quoted(full_name)[1:-1], OPERATORS.find(full_name, opset)
            self.operators[kind] += 1
            if operator is None and (definition := find_definition(node, domain, opset)):
                needed.update(names_read(node))
                steps.append(self._expansion(definition, list(filter(None, outputs))))
                continue
            branches = {name: self._body(body, node, outputs, visible) for name, body in subgraphs(node).items()}
            for body in branches.values():
                needed.update(set(body.program.reads) - set(body.inputs))
            if operator is None:
                self.refuse(f"operator {kind}", "node", node_name(node))
                continue
            # ONNX Runtime puts operators of its own, such as SimplifiedLayerNormalization, in the standard domain too.
            is_specified = domain in ("", "ai.onnx.ml")
            schema = (find_schema(text(node.op_type), opset, domain) if is_specified else None) or schema_of(operator)
            if step := self._step(node, kind, operator, schema, outputs, branches):
                steps.append(step)
                if "noise" in operator.attributes:
                    needed.add(NOISE)
                elif form is not None:
                    self._checked[form] = step
        stored = stored_tensors(graph)
        weights, cut = {}, {} if self._depth else self._cut
        for name in sorted(needed & stored.keys()):
            try:
                weights[name] = read_tensor(stored[name], name, self._folder, cut.get(name))
            except UnsupportedError as lack:
                self.refuse(str(lack), "weight", name)
        reads = needed - (stored.keys() - {value.name for value in graph.input})
        return Program(sorted(reads), weights, steps[::-1], wanted)

    def _body(self, graph: GraphProto, node: NodeProto, outputs: list[str], visible: Set[str]) -> Body:
        stored, wanted = stored_tensors(graph), _wanted_of(graph, node, outputs)
        inputs = [value.name for value in graph.input if value.name not in stored]
        self._depth += 1
        program = self.program(graph, [value.name for value in wanted], visible & set(names_read(node)))
        self._depth -= 1
        # A stored tensor that is also listed as an input is not one that the graph around it supplies.
        program = replace(program, reads=[name for name in program.reads if name not in stored])
        return Body(inputs, [declared_info(value) for value in wanted], program)

    def _expansion(self, definition: Definition, wanted: list[str]) -> Step[str]:
        """A node that runs as its operator's definition.

        What that lacks shows at once, unless it depends on the inputs' types: only a trace knows those.
        """
        node, opsets, folder = definition.node, self._opsets, self._folder

        @functools.cache
        def parsed(input_types: tuple[bytes, ...]) -> Program[str]:
            parser = Parser(opsets, folder, {})
            program = parser.program(definition.graph(input_types), wanted, set(names_read(node)))
            if lacks := [what for what, _ in parser._lacking] + ["random numbers"] * (NOISE in program.reads):
                raise UnsupportedError(f"{node.op_type}, whose definition needs {' and '.join(lacks)}")
            return program

        def expanded(inputs: Sequence[Value], scope: Mapping[str, Value]) -> list[Value]:
            try:
                program = parsed(definition.input_types(inputs))
            except UnsupportedError as lack:
                raise UnsupportedError(f"node {quoted(node_name(node))} is {lack}.") from lack
            return program.trace(scope)

        if not definition.depends_on_types:
            try:
                parsed(())
            except UnsupportedError as lack:
                self.refuse(f"operator {lack}", "node", node_name(node))
        inputs = [name or None for name in node.input]
        return Step(node_name(node), text(node.op_type), inputs, wanted, expanded, is_inline=True)

    def _step(
        self,
        node: NodeProto,
        kind: str,
        operator: Operator,
        schema: Schema,
        outputs: list[str],
        branches: dict[str, Body],
    ) -> Step[str] | None:
        name = node_name(node)
        schema.check(node)
        inputs: list[str | Node | None] = [source or None for source in node.input]
        inputs += [None] * (len(operator.inputs) - len(inputs))
        attributes = self._attributes(node, operator, schema)
        if attributes is None:
            return None
        for position, parameter in enumerate(operator.inputs):
            inputs[position] = attributes.pop(parameter, inputs[position])
        if missing := operator.missing(*attributes, "noise"):
            raise ModelError(f"node {quoted(name)} ({kind}) lacks its attribute {quoted(missing)}.")
        attributes = {key: value for key, value in attributes.items() if key not in branches}
        salt = next(self._random_nodes) if "noise" in operator.attributes else None
        if branches and (kept := _kept_outputs(node)) is not None:
            outputs = [*outputs[:kept], *filter(None, outputs[kept:])]
        call = OperatorCall(kind, operator, attributes, branches, [source is not None for source in inputs], salt)
        return Step(name, kind, inputs, [output or None for output in outputs], call)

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
                converted[key] = self._converted(key, value, operator.attributes.get(key, Node), node)
            except UnsupportedError as lack:
                self.refuse(f"{node.op_type} with {lack}", "node", node_name(node))
        return converted if len(converted) == len(values) else None

    def _converted(self, key: str, value: Any, annotation: Any, node: NodeProto) -> Any:
        if annotation is Node:
            if isinstance(value, TensorProto | SparseTensorProto):
                return read_tensor(value, node.output[0], self._folder)
            return constant(value, FLOAT32 if np.asarray(value).dtype.kind == "f" and np.size(value) else INT64)
        if annotation is DType:
            return dtype_of(value)
        if not permits(annotation, value):
            raise UnsupportedError(f"{key}={quoted(value) if isinstance(value, str) else value}")
        return bool(value) if annotation is bool else value


def _form(node: NodeProto, inputs: list[str], outputs: list[str]) -> Hashable:
    """All of a node but its names. None if it holds a tensor or a graph."""
    attributes = []
    for attribute in node.attribute[:]:
        if attribute.type not in _SMALL_ATTRIBUTES:
            return None
        attributes.append(attribute.SerializeToString())
    named = tuple(map(bool, inputs)), tuple(map(bool, node.output[:])), tuple(map(bool, outputs))
    return node.op_type, node.domain, opset_of(node, -1), named, *attributes


def _repeated(step: Step[str], node: NodeProto, inputs: list[str], outputs: list[str]) -> Step[str]:
    """The step for another node of the same form."""
    sources = [inputs[place] if isinstance(source, str) else source for place, source in enumerate(step.inputs)]
    return Step(node_name(node), step.op_type, sources, [name or None for name in outputs], step.function)


def _kept_outputs(node: NodeProto) -> int | None:
    """How many of a node's outputs its graph computes even if nothing reads them. None means all."""
    return {"If": 0, "Loop": max(len(node.input) - 2, 0)}.get(node.op_type)


def _wanted_of(body: GraphProto, node: NodeProto, outputs: list[str]) -> list[ValueInfoProto]:
    """A subgraph's outputs that are needed. A Loop's first one is its condition."""
    if (kept := _kept_outputs(node)) is None:
        return list(body.output)
    subject = f"node {quoted(node_name(node))} ({node.op_type})"
    if node.op_type == "If" and (len(body.output) != len(outputs) or body.input):
        raise ModelError(
            f"{subject} needs branches with no inputs and {len(outputs)} outputs, "
            f"but one has {len(body.input)} and {len(body.output)}."
        )
    extra = int(node.op_type == "Loop")
    if len(body.output) < (least := extra + max(kept, len(outputs))):
        raise ModelError(f"{subject} needs a body with {least} outputs, but it has {len(body.output)}.")
    optional = zip(body.output[extra + kept :], outputs[kept:])
    return [*body.output[: extra + kept], *(value for value, name in optional if name)]


def _plain_value(attribute: AttributeProto) -> Any:
    value = None if attribute.ref_attr_name else helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return text(value)
    return tuple(value) if isinstance(value, list) else value
