"""Turns subgraphs into programs, dropping what is not needed and noting what is not supported."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from anygpu import limits
from anygpu.errors import ModelError, quoted
from anygpu.frontends.program import Step
from anygpu.frontends.reading import first_few
from anygpu.frontends.registry import permits
from anygpu.frontends.tflite.operators import OPERATORS
from anygpu.frontends.tflite.operators.control import variable_name
from anygpu.frontends.tflite.program import OperatorCall, Subgraph
from anygpu.frontends.tflite.quantisation import zeros
from anygpu.frontends.tflite.registry import TfliteOperator
from anygpu.frontends.tflite.structure import Call, Declaration, File, Graph
from anygpu.frontends.tflite.weights import HELD_AS, read_array
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import Array

# These tune LiteRT's integer arithmetic, or repeat what the tensors' declarations say.
_WITHOUT_EFFECT = frozenset(
    {
        *("asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type"),
        *("in_data_type", "out_data_type", "out_type", "output_type", "idx_out_type", "values_count"),
    }
)


class Parser:
    def __init__(self, file: File) -> None:
        self.operators: Counter[str] = Counter()
        # What CALL_ONCE runs before the first call.
        self.initialisers: list[Subgraph] = []
        self.variable_tensors: dict[str, Array] = {}
        self._file = file
        self._lacks: dict[str, dict[str, None]] = {}
        self._subgraphs: dict[int, Subgraph] = {}
        self._open: list[int] = []

    def refuse(self, lack: str, where: str) -> None:
        self._lacks.setdefault(lack, {})[where] = None

    def unsupported(self) -> list[str]:
        return [f"{lack} (at {first_few(places)})" for lack, places in self._lacks.items()]

    def program(self, position: int, outputs: Sequence[int], every_input: bool = True) -> Subgraph:
        if position in self._open:
            raise ModelError(f"subgraph {position} calls itself.")
        limits.require_nesting(len(self._open))
        self._open.append(position)
        graph = self._file.graphs[position]
        calls, needed = self._needed(graph, outputs)
        bound = [found for call in calls if (found := self._bound(call, graph)) is not None]
        self._open.pop()

        weights: dict[Declaration, Node] = {}
        variable_tensors: dict[Declaration, str] = {}
        for index in sorted(needed - set(graph.inputs)):
            tensor = graph.tensors[index]
            if min(tensor.shape, default=0) < 0 and (0 in tensor.shape or tensor.sparsity is not None):
                raise ModelError(f"tensor {quoted(tensor.name)} has a negative size in its shape {tensor.shape}.")
            limits.require_axes(tensor.shape, f"tensor {quoted(tensor.name)}")
            if tensor.is_variable or tensor.sparsity is not None:
                limits.require_foldable(tensor.shape, self._file.size, f"tensor {quoted(tensor.name)}")
            if tensor.type not in HELD_AS:
                self.refuse(f"dtype {tensor.type}", tensor.name)
            elif tensor.is_variable:
                name = variable_tensors[tensor] = f"variable {position}/{tensor.name}"
                self.variable_tensors[name] = zeros(tensor)
            elif tensor.data is not None:
                weights[tensor] = ir.constant(read_array(tensor, tensor.data))
            elif 0 in tensor.shape or tensor.sparsity is not None:
                weights[tensor] = ir.constant(zeros(tensor))
            else:
                raise ModelError(f"tensor {quoted(tensor.name)} has no data, and nothing computes it before its use.")
        inputs = graph.inputs if every_input else [index for index in dict.fromkeys(graph.inputs) if index in needed]
        parameters = [graph.tensors[index] for index in inputs]
        return Subgraph(
            reads=[*parameters, *variable_tensors],
            parameters=parameters,
            weights=weights,
            variable_tensors=variable_tensors,
            steps=[Step(call.name, call.op_type, call.inputs, call.outputs, call) for call in bound],
            outputs=[graph.tensors[index] for index in outputs],
            assigned=frozenset(variable_tensors.values()) | self._assigned(bound),
        )

    def _needed(self, graph: Graph, outputs: Sequence[int]) -> tuple[list[Call], set[int]]:
        """The calls that the outputs and the variables need, and the tensors that those read but do not compute."""
        calls, needed = [], set(outputs)
        for call in reversed(graph.calls):
            has_effect = call.operator in ("ASSIGN_VARIABLE", "CALL_ONCE") or (
                call.operator in ("IF", "WHILE") and bool(self._variable_names())
            )
            if has_effect or not needed.isdisjoint(call.outputs):
                calls.append(call)
                needed.difference_update(call.outputs)
                needed.update(index for index in call.inputs if index >= 0)
        return calls[::-1], needed

    def _variable_names(self) -> set[str]:
        calls = (call for graph in self._file.graphs for call in graph.calls)
        return {_named(call.options) for call in calls if call.operator == "VAR_HANDLE"}

    def _assigned(self, calls: Sequence[OperatorCall]) -> set[str]:
        handles = {call.outputs[0]: call for call in calls if call.op_type == "VAR_HANDLE" and call.outputs}
        names: set[str] = set()
        for call in calls:
            if call.op_type == "ASSIGN_VARIABLE" and (handle := call.inputs[0]) is not None:
                # A handle that arrives as an argument could be any variable's.
                names |= {_named(handles[handle].options)} if handle in handles else self._variable_names()
            elif call.op_type != "CALL_ONCE":
                names.update(*(value.assigned for value in call.options.values() if isinstance(value, Subgraph)))
        return names

    def _subgraph(self, position: int) -> Subgraph:
        if not 0 <= position < len(self._file.graphs):
            raise ModelError(f"it refers to subgraph {position}, but the model has {len(self._file.graphs)}.")
        if position not in self._subgraphs:
            self._subgraphs[position] = self.program(position, self._file.graphs[position].outputs)
        return self._subgraphs[position]

    def _bound(self, call: Call, graph: Graph) -> OperatorCall | None:
        inputs = [graph.tensors[index] if index >= 0 else None for index in call.inputs]
        outputs = [graph.tensors[index] for index in call.outputs]
        name = outputs[0].name if outputs else f"{call.operator.lower()}_{graph.calls.index(call)}"
        self.operators[call.operator] += 1
        operator = OPERATORS.find(call.operator)
        if operator is None or call.is_custom != (operator.custom is not None):
            self.refuse(
                f"custom operator {quoted(call.operator)}" if call.is_custom else f"operator {call.operator}", name
            )
            return None
        for tensor in filter(None, (*inputs, *outputs)):
            if tensor.type not in HELD_AS:
                self.refuse(f"dtype {tensor.type}", tensor.name)
            elif tensor.type == "complex64" and not (operator.on_complex or operator.raw):
                self.refuse(f"{call.operator} on complex numbers", name)
        try:
            if (options := self._options(call, operator, name, outputs)) is None:
                return None
            inputs = _fitted(inputs, operator)
            updated = [inputs[index] if index < len(inputs) else None for index in operator.updates]
            if not all(tensor is not None and tensor.is_variable for tensor in updated):
                raise ModelError("its state is not a variable tensor.")
            if "operands" in operator.attributes:
                options["operands"] = inputs
        except ModelError as error:
            raise ModelError(f"node {quoted(name)} ({call.operator}): {error}") from error
        if call.operator == "CALL_ONCE":
            self.initialisers.append(options["init_subgraph_index"])
        return OperatorCall(name, call.operator, operator, inputs, options, [*outputs, *filter(None, updated)])

    def _options(
        self, call: Call, operator: TfliteOperator, name: str, outputs: Sequence[Declaration]
    ) -> dict[str, Any] | None:
        """The function's keywords, or None if a value is unsupported."""
        given = call.options if operator.custom is None else operator.custom(call.custom_options)
        options: dict[str, Any] = {}
        for option, value in given.items():
            annotation = operator.attributes.get(option)
            if option not in operator.attributes:
                # TensorFlow's own attributes begin with an underscore.
                if value and value != "NONE" and option not in _WITHOUT_EFFECT and not option.startswith("_"):
                    self.refuse(f"{call.operator} with the option {quoted(option)}", name)
            elif not permits(annotation, value):
                self.refuse(f"{call.operator} with {option} {value}", name)
                return None
            elif operator.custom is not None and annotation in (int, float, bool):
                if not isinstance(value, int | float) or not math.isfinite(value):
                    raise ModelError(f"its option {quoted(option)} is not a number.")
                options[option] = annotation(value)
            else:
                options[option] = self._subgraph(value) if annotation is Subgraph else value
        if "results" in operator.attributes:
            if not outputs:
                raise ModelError("it has no output.")
            options["results"] = outputs
        if missing := operator.missing(*given, "operands", "results", "variables"):
            raise ModelError(f"it lacks the option {quoted(missing)}.")
        return options


def _named(options: Mapping[str, Any]) -> str:
    return variable_name(options.get("container", ""), options.get("shared_name", ""))


def _fitted(inputs: list[Declaration | None], operator: TfliteOperator) -> list[Declaration | None]:
    """One entry for each of the function's parameters."""
    spec, count = operator.spec, len(operator.spec.args)
    if spec.varargs is None and len(inputs) > count:
        raise ModelError(f"it has {len(inputs)} inputs, but takes at most {count}.")
    if spec.varargs is not None and spec.annotations[spec.varargs] is Node and None in inputs[count:]:
        raise ModelError("one of its inputs is left out.")
    inputs = inputs + [None] * (count - len(inputs))
    for name, tensor in zip(operator.inputs, inputs):
        if tensor is None and spec.annotations[name] is Node:
            raise ModelError(f"it lacks its input {quoted(name)}.")
    return inputs
