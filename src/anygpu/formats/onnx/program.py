"""A parsed graph: a list of calls in running order, which holds nothing of the protobuf."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu import ir
from anygpu.errors import Error, InputError, ModelError, quoted
from anygpu.formats.onnx import widening
from anygpu.formats.onnx.registry import Function
from anygpu.operations import Tensor
from anygpu.operations.noise import noise_key

# The state that counts runs, so that each draws other random numbers.
RUN_COUNT = "\0run count"


@dataclass(frozen=True)
class Step:
    name: str
    op_type: str
    function: Function
    # A name, a constant that an attribute gave, or None for an input left out.
    inputs: Sequence[str | Tensor | None]
    attributes: Mapping[str, Any]
    branches: Mapping[str, Program]
    # In the order of the function's results, with "" for one that is not wanted.
    outputs: Sequence[str]
    # Tells the nodes that draw random numbers apart.
    salt: int | None = None

    def trace(self, values: dict[str, Tensor]) -> None:
        inputs = [values[source] if isinstance(source, str) else source for source in self.inputs]
        branches = {name: functools.partial(branch.trace, values) for name, branch in self.branches.items()}
        try:
            with ir.tracing(self.name):
                noise = {} if self.salt is None else {"noise": noise_key(values[RUN_COUNT], self.salt)}
                returned = widening.call(self.op_type, self.function, inputs, {**self.attributes, **branches, **noise})
        except Error as error:
            raise type(error)(f"{self._subject}: {error}") from error
        except (ArithmeticError, IndexError, ValueError) as error:
            # Operators check what users get wrong. A damaged file can break them in more ways than those.
            shapes = ", ".join(f"{x.dtype} {x.shape}" for x in inputs if x is not None)
            raise InputError(f"{self._subject}: its attributes and inputs ({shapes}) do not fit: {error}.") from error
        results = [returned] if isinstance(returned, Tensor) else returned
        if any(self.outputs[len(results) :]):
            raise ModelError(f"{self._subject} names {len(self.outputs)} outputs, but gives {len(results)}.")
        ir.attribute(results, [self.name])
        values.update((name, result) for name, result in zip(self.outputs, results) if name)

    @property
    def _subject(self) -> str:
        return f"node {quoted(self.name)} ({self.op_type})"


@dataclass(frozen=True)
class Program:
    # What it reads but does not compute: inputs and, for a subgraph, tensors of the graphs around it.
    reads: Sequence[str]
    weights: Mapping[str, Tensor]
    steps: Sequence[Step]
    outputs: Sequence[str]

    def trace(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        values = {**self.weights, **{name: given[name] for name in self.reads if name in given}}
        for step in self.steps:
            step.trace(values)
        return [values[name] for name in self.outputs]
