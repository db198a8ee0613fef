"""Calls an operator's function for a step. Nothing here holds any of the protobuf."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.errors import ModelError
from anygpu.frontends.onnx import widening
from anygpu.frontends.onnx.values import TensorSequence, Value, require_tensor
from anygpu.frontends.program import Program
from anygpu.frontends.registry import Operator
from anygpu.frontends.source import TensorInfo
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import UINT32
from anygpu.graph.ir.noise import NOISE, noise_key


@dataclass(frozen=True)
class Body:
    """A graph that is a node's attribute."""

    inputs: Sequence[str]
    outputs: Sequence[TensorInfo]
    program: Program[str]


@dataclass(frozen=True)
class Subgraph:
    """A body, and the values around it. Calling it traces it."""

    body: Body
    outer: Mapping[str, Value]

    @property
    def declared_outputs(self) -> Sequence[TensorInfo]:
        return self.body.outputs

    def __call__(self, *inputs: Value, trip: Node | None = None) -> list[Value]:
        """A loop passes the `trip`, so that each draws other random numbers."""
        if len(inputs) != len(self.body.inputs):
            raise ModelError(f"its graph takes {len(self.body.inputs)} input(s), but is given {len(inputs)}.")
        given = {name: self.outer[name] for name in self.body.program.reads if name in self.outer}
        if trip is not None and NOISE in given:
            given[NOISE] = noise_key(require_tensor(given[NOISE]), ir.cast(trip, UINT32))
        return self.body.program.trace(given | dict(zip(self.body.inputs, inputs)))


@dataclass(frozen=True)
class OperatorCall:
    op_type: str
    operator: Operator
    attributes: Mapping[str, Any]
    branches: Mapping[str, Body]
    # Whether the node has each input. None for one that it has is an empty optional.
    has_input: Sequence[bool]
    # Tells the nodes that draw random numbers apart.
    salt: int | None

    def __call__(self, inputs: list[Value], scope: Mapping[str, Value]) -> Sequence[Value]:
        keywords = {**self.attributes, **{name: Subgraph(body, scope) for name, body in self.branches.items()}}
        if self.salt is not None:
            keywords["noise"] = noise_key(require_tensor(scope[NOISE]), self.salt)
        if _takes_any_value(self.operator):
            returned = self.operator.function(*inputs, **keywords)
        else:
            tensors = [require_tensor(x) if given else None for given, x in zip(self.has_input, inputs)]
            returned = widening.call(self.op_type, self.operator.function, tensors, keywords)
        return [returned] if isinstance(returned, Node | TensorSequence | None) else list(returned)


@functools.cache
def _takes_any_value(operator: Operator) -> bool:
    return any(annotation == Value for name, annotation in operator.spec.annotations.items() if name != "return")
