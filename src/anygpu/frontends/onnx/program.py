"""A parsed graph: a list of calls in running order, which holds nothing of the protobuf."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.errors import ModelError, quoted
from anygpu.frontends.onnx import widening
from anygpu.frontends.onnx.registry import Operator
from anygpu.frontends.onnx.values import TensorSequence, Value, require_tensor, tensors_in
from anygpu.frontends.source import TensorInfo
from anygpu.frontends.steps import tracing_node
from anygpu.graph import Node, attribute
from anygpu.graph.dtypes import UINT32
from anygpu.graph.ir import cast
from anygpu.graph.ir.noise import NOISE, noise_key


@dataclass(frozen=True)
class Step:
    name: str
    op_type: str
    operator: Operator
    # A name, a constant that an attribute gave, or None for an input left out.
    inputs: Sequence[str | Node | None]
    attributes: Mapping[str, Any]
    branches: Mapping[str, Body]
    # In the order of the function's results, with "" for one that is not wanted.
    outputs: Sequence[str]
    # Tells the nodes that draw random numbers apart.
    salt: int | None = None

    def trace(self, values: dict[str, Value]) -> None:
        inputs = [values[source] if isinstance(source, str) else source for source in self.inputs]
        branches = {name: _Closure(body, values) for name, body in self.branches.items()}
        with tracing_node(self.name, self, inputs):
            noise = {} if self.salt is None else {"noise": noise_key(require_tensor(values[NOISE]), self.salt)}
            returned = self._call(inputs, {**self.attributes, **branches, **noise})
        results = [returned] if isinstance(returned, Node | TensorSequence | None) else returned
        if any(self.outputs[len(results) :]):
            raise ModelError(f"{self} names {len(self.outputs)} outputs, but gives {len(results)}.")
        attribute(tensors_in(results), [self.name])
        values.update((name, result) for name, result in zip(self.outputs, results) if name)

    def _call(self, inputs: list[Value], keywords: dict[str, Any]) -> Any:
        if self.operator.takes_any_value:
            return self.operator.function(*inputs, **keywords)
        tensors = [None if source is None else require_tensor(x) for source, x in zip(self.inputs, inputs)]
        return widening.call(self.op_type, self.operator.function, tensors, keywords)

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({self.op_type})"


@dataclass(frozen=True)
class Expansion:
    """A node that runs as its operator's definition, which may depend on the types of its inputs."""

    # A name, or "" for an input left out.
    inputs: Sequence[str]
    program_for: Callable[[Sequence[Value]], Program]

    def trace(self, values: dict[str, Value]) -> None:
        program = self.program_for([values[name] if name else None for name in self.inputs])
        values.update(zip(program.outputs, program.trace(values)))


@dataclass(frozen=True)
class Program:
    # What it reads but does not compute: inputs and, for a subgraph, tensors of the graphs around it.
    reads: Sequence[str]
    weights: Mapping[str, Node]
    steps: Sequence[Step | Expansion]
    outputs: Sequence[str]

    def trace(self, given: Mapping[str, Value]) -> list[Value]:
        values: dict[str, Value] = {**self.weights, **{name: given[name] for name in self.reads if name in given}}
        for step in self.steps:
            step.trace(values)
        return [values[name] for name in self.outputs]


@dataclass(frozen=True)
class Body:
    """A graph that is a node's attribute."""

    inputs: Sequence[str]
    outputs: Sequence[TensorInfo]
    program: Program


@dataclass(frozen=True)
class _Closure:
    body: Body
    outer: Mapping[str, Value]

    @property
    def declared_outputs(self) -> Sequence[TensorInfo]:
        return self.body.outputs

    def __call__(self, *inputs: Value, trip: Node | None = None) -> list[Value]:
        if len(inputs) != len(self.body.inputs):
            raise ModelError(f"its graph takes {len(self.body.inputs)} input(s), but is given {len(inputs)}.")
        given = {name: self.outer[name] for name in self.body.program.reads if name in self.outer}
        if trip is not None and NOISE in given:
            given[NOISE] = noise_key(require_tensor(given[NOISE]), cast(trip, UINT32))
        return self.body.program.trace(given | dict(zip(self.body.inputs, inputs)))
