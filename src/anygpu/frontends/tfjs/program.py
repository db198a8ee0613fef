"""TensorFlow's nodes as steps. A node does not list its outputs: its readers name them by their ports."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anygpu.errors import ModelError, quoted
from anygpu.frontends.program import Program, Scope, Step
from anygpu.frontends.tfjs.graph import Edge, NodeDef
from anygpu.frontends.tfjs.values import Value


def step_of(
    node: NodeDef,
    inputs: Sequence[Edge],
    function: Callable[[list[Value]], Sequence[Value]],
    outputs: Sequence[Edge] = (),
) -> Step[Edge]:
    """The results go to the node's own ports, unless there are `outputs`."""
    return Step(node.name, node.op, inputs, outputs, lambda values, _: function(values))


def traced(program: Program[Edge], given: Mapping[Edge, Value]) -> list[Value]:
    return program.trace(given, _Ports())


class _Ports(Scope[Edge]):
    def store(self, step: Step[Edge], results: Sequence[Any]) -> None:
        edges = step.outputs or [Edge(step.name, port) for port in range(len(results))]
        # A feed, which is there first, wins over a placeholder's default.
        self.update((edge, x) for edge, x in zip(edges, results) if edge is not None and edge not in self)

    def __missing__(self, edge: Edge) -> Value:
        raise ModelError(f"node {quoted(edge.node)} has no output {edge.port}.")
