"""A parsed graph: steps in running order, with branches and loops as programs of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from anygpu.errors import ModelError, quoted
from anygpu.frontends.steps import tracing_node
from anygpu.frontends.tfjs.graph import Edge, NodeDef
from anygpu.frontends.tfjs.values import Complex, TensorList, Value
from anygpu.graph import Node, attribute


@dataclass(frozen=True)
class Step:
    node: NodeDef
    inputs: Sequence[Edge]
    function: Callable[[list[Value]], Sequence[Value]]
    # Where the results go, if not to the node's own outputs.
    outputs: Sequence[Edge] | None = None

    def trace(self, values: dict[Edge, Value]) -> None:
        inputs = [_look_up(values, edge) for edge in self.inputs]
        with tracing_node(self.node.name, self.node, inputs):
            results = self.function(inputs)
        attribute(_tensors_in(results), [self.node.name])
        outputs = self.outputs or [Edge(self.node.name, port) for port in range(len(results))]
        # A feed, which is there first, wins over a placeholder's default.
        for edge, result in zip(outputs, results):
            values.setdefault(edge, result)


@dataclass(frozen=True)
class Program:
    # What it reads but does not compute: inputs, arguments, and tensors of the programs around it.
    reads: Sequence[Edge]
    weights: Mapping[Edge, Value]
    steps: Sequence[Step]
    outputs: Sequence[Edge]

    def trace(self, given: Mapping[Edge, Value]) -> list[Value]:
        values = {**self.weights, **given}
        for step in self.steps:
            step.trace(values)
        return [_look_up(values, edge) for edge in self.outputs]


def _look_up(values: Mapping[Edge, Value], edge: Edge) -> Value:
    if edge not in values:
        raise ModelError(f"node {quoted(edge.node)} has no output {edge.port}.")
    return values[edge]


def _tensors_in(values: Iterable[Value]) -> Iterable[Node]:
    for value in values:
        if isinstance(value, Complex):
            yield from (value.real, value.imag)
        elif not isinstance(value, TensorList):
            yield value
        elif isinstance(value.items, Node):
            yield value.items
        else:
            yield from (item for item in value.items if item is not None)
