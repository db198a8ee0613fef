"""TFLite's subgraphs as programs, whose keys are the tensors' declarations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.errors import ModelError
from anygpu.frontends.program import Program, Scope
from anygpu.frontends.tflite.quantisation import dequantise, requantise
from anygpu.frontends.tflite.registry import TfliteOperator, Variables
from anygpu.frontends.tflite.structure import Declaration
from anygpu.graph import Node, ir


class Tensors(Scope[Declaration]):
    """Beside a subgraph's own tensors, the variables that all subgraphs share."""

    def __init__(self, variables: Variables) -> None:
        super().__init__()
        self.variables = variables


@dataclass(frozen=True)
class Subgraph(Program[Declaration]):
    parameters: Sequence[Declaration]
    # Each variable tensor, and its name among the variables.
    variable_tensors: Mapping[Declaration, str]
    # The variables that it may change.
    assigned: frozenset[str]

    def call(self, arguments: Sequence[Node], variables: Variables) -> list[Node]:
        """Leaves the variables' new values in `variables`."""
        tensors = self.tensors(arguments, variables)
        return [tensors[tensor] for tensor in self.outputs]

    def tensors(self, arguments: Sequence[Node], variables: Variables) -> Tensors:
        """`call`, giving every tensor."""
        if len(arguments) != len(self.parameters):
            raise ModelError(f"its subgraph takes {len(self.parameters)} inputs, but is given {len(arguments)}.")
        given = {tensor: variables[name] for tensor, name in self.variable_tensors.items()}
        self.trace(given | dict(zip(self.parameters, arguments)), tensors := Tensors(variables))
        variables.update((name, tensors[tensor]) for tensor, name in self.variable_tensors.items())
        return tensors


@dataclass(frozen=True)
class OperatorCall:
    """Brings the inputs to what the operator's function takes, and its results to what the file declares."""

    # TFLite's operators have no names, so one goes by its first output.
    name: str
    op_type: str
    operator: TfliteOperator
    inputs: Sequence[Declaration | None]
    options: Mapping[str, Any]
    # The outputs, and then the variable tensors that it updates.
    outputs: Sequence[Declaration]

    def __call__(self, inputs: list[Node | None], scope: Tensors) -> list[Node]:
        operator, declared = self.operator, self.inputs
        if not operator.raw:
            inputs = [
                x if x is None or tensor is None else dequantise(x, tensor) for x, tensor in zip(inputs, declared)
            ]
        is_complex = [tensor is not None and tensor.type == "complex64" for tensor in declared]
        if any(is_complex) and not operator.on_complex:
            parts = [
                self._results(
                    [x[part] if x is not None and split else x for x, split in zip(inputs, is_complex)], scope
                )
                for part in range(2)
            ]
            return [
                ir.stack(pair) if tensor.type == "complex64" else pair[0] for tensor, *pair in zip(self.outputs, *parts)
            ]
        results = self._results(inputs, scope)
        return results if operator.raw else [requantise(x, tensor) for x, tensor in zip(results, self.outputs)]

    def _results(self, inputs: list[Node | None], scope: Tensors) -> list[Node]:
        extra = {"variables": scope.variables} if "variables" in self.operator.attributes else {}
        returned = self.operator.function(*inputs, **self.options, **extra)
        results = [returned] if isinstance(returned, Node) else list(returned)
        if len(results) != len(self.outputs):
            raise ModelError(f"it has {len(self.outputs)} outputs, but gives {len(results)}.")
        return results
