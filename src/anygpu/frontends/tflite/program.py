"""A parsed subgraph: a list of calls in running order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.errors import ModelError, quoted
from anygpu.frontends.steps import tracing_node
from anygpu.frontends.tflite.quantisation import dequantise, requantise
from anygpu.frontends.tflite.registry import Operator, Variables
from anygpu.frontends.tflite.structure import Declaration
from anygpu.graph import Node, attribute, ir


@dataclass(frozen=True)
class Step:
    # TFLite's operators have no names, so one goes by its first output.
    name: str
    op_type: str
    operator: Operator
    inputs: Sequence[Declaration | None]
    options: Mapping[str, Any]
    # The outputs, and then the variable tensors that it updates.
    outputs: Sequence[Declaration]

    def trace(self, values: dict[Declaration, Node], variables: Variables) -> None:
        inputs = [None if tensor is None else values[tensor] for tensor in self.inputs]
        with tracing_node(self.name, self, inputs):
            results = self._results(inputs, variables)
        attribute(results, [self.name])
        values.update(zip(self.outputs, results))

    def _results(self, inputs: list[Node | None], variables: Variables) -> list[Node]:
        operator, declared = self.operator, self.inputs
        if not operator.raw:
            inputs = [
                x if x is None or tensor is None else dequantise(x, tensor) for x, tensor in zip(inputs, declared)
            ]
        is_complex = [tensor is not None and tensor.type == "complex64" for tensor in declared]
        if any(is_complex) and not operator.on_complex:
            parts = [
                self._call(
                    [x[part] if x is not None and split else x for x, split in zip(inputs, is_complex)], variables
                )
                for part in range(2)
            ]
            return [
                ir.stack(pair) if tensor.type == "complex64" else pair[0] for tensor, *pair in zip(self.outputs, *parts)
            ]
        results = self._call(inputs, variables)
        return results if operator.raw else [requantise(x, tensor) for x, tensor in zip(results, self.outputs)]

    def _call(self, inputs: list[Node | None], variables: Variables) -> list[Node]:
        extra = {"variables": variables} if "variables" in self.operator.spec.kwonlyargs else {}
        returned = self.operator.function(*inputs, **self.options, **extra)
        results = [returned] if isinstance(returned, Node) else list(returned)
        if len(results) != len(self.outputs):
            raise ModelError(f"it has {len(self.outputs)} outputs, but gives {len(results)}.")
        return results

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({self.op_type})"


@dataclass(frozen=True)
class Program:
    parameters: Sequence[Declaration]
    weights: Mapping[Declaration, Node]
    # Each variable tensor, and its name among the variables.
    variable_tensors: Mapping[Declaration, str]
    steps: Sequence[Step]
    outputs: Sequence[Declaration]
    assigned: frozenset[str]

    def trace(self, arguments: Sequence[Node], variables: Variables) -> list[Node]:
        """Leaves the variables' new values in `variables`."""
        values = self.values(arguments, variables)
        return [values[tensor] for tensor in self.outputs]

    def values(self, arguments: Sequence[Node], variables: Variables) -> dict[Declaration, Node]:
        """`trace`, giving every tensor."""
        if len(arguments) != len(self.parameters):
            raise ModelError(f"its subgraph takes {len(self.parameters)} inputs, but is given {len(arguments)}.")
        values = {tensor: variables[name] for tensor, name in self.variable_tensors.items()}
        values |= {**self.weights, **dict(zip(self.parameters, arguments))}
        for step in self.steps:
            step.trace(values, variables)
        variables.update((name, values[tensor]) for tensor, name in self.variable_tensors.items())
        return values
