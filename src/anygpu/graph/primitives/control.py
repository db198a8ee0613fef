"""Branches, loops, and the buffers that a plan's steps work on. ir/control.py traces the bodies."""

from collections.abc import Sequence

import numpy as np

from anygpu.graph.dtypes import Array
from anygpu.graph.expr import Dim
from anygpu.graph.graph import ancestors
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import element_by_element
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.joins import concat
from anygpu.graph.reference import Control, Evaluation, evaluate, source_name
from anygpu.limits import Trips

__all__ = ["Append", "Appended", "Check", "Copy", "If", "Loop", "Result", "Scratch", "append", "stored"]


class If(Control):
    """The operands are the predicate, and what the two bodies take."""

    def run(self, node: Node, operands: Sequence[Array], trips: Trips) -> list[Array]:
        body = self.bodies[0 if operands[0] else 1]
        known = dict(zip(body.parameters, operands[1:]))
        return Evaluation(body.results, known).run(known, trips)


class Loop(Control):
    """The operands are the first state, and what else the body takes. The body gives the next state.

    If its `trips` are known, the state starts with the trip's number, and the body also gives a row for each of so many
    `stacks`. Otherwise the state starts with how many trips to make at least, which is 0 or false at the end.
    """

    is_counted: bool
    trips: Dim | None = None
    stacks: int = 0

    @property
    def carried(self) -> int:
        """How many tensors the state has."""
        return len(self.bodies[0].results) - self.stacks

    def run(self, node: Node, operands: Sequence[Array], trips: Trips) -> list[Array]:
        (body,) = self.bodies
        constants = [x for x in ancestors(body.results, stop=lambda x: x.is_constant) if x.is_constant]
        known = dict(zip([*body.parameters, *constants], [*operands, *evaluate(constants, {})]))
        schedule, state = Evaluation(body.results, known), list(operands[: self.carried])
        count = None if self.trips is None else int(self.trips)
        rows = []
        while state[0] if count is None else state[0] < count:
            trips.add(source_name(node), self.is_counted)
            results = schedule.run(known, trips)
            state = results[: self.carried]
            rows.append(results[self.carried :])
            known.update(zip(body.parameters, state))
        return [*state, *map(np.stack, zip(*rows))]


class Result(Primitive):
    place: int

    needs_kernel, numpy_cost = False, 0

    def evaluate(self, node: Node, shape: tuple[int, ...], results: Sequence[Array]) -> Array:
        return results[self.place]


class Copy(Primitive):
    needs_kernel = is_foldable = False
    works_in_any_width = keeps_values = True
    numpy_cost = 0

    def evaluate(self, node: Node, shape: tuple[int, ...], x: Array) -> Array:
        return x

    def shard(self, node: Node, box: Box) -> Slicing:
        return element_by_element(node, box)


def stored(x: Node) -> Node:
    """x in a buffer of its own, where a plan's steps can find it."""
    return emit(Copy(), [x], x.shape, x.dtype)


class Append(Primitive):
    """Extends its first operand in that one's own buffer."""

    def decompose(self, node: Node, first: Node, more: Node) -> Node:
        return concat([first, more], 1)


class Appended(Append):
    """Its one operand, as another node's kernel has extended it."""


def append(first: Node, more: Node) -> Node:
    """Both joined along axis 1. On a GPU, `first` must be a device array, and the result an output that stays."""
    return emit(Append(), [first, more], (1, first.shape[1] + more.shape[1], *first.shape[2:]), first.dtype)


class Scratch(Primitive):
    """Memory that a kernel or a step has for itself. No graph holds one."""


class Check(Primitive):
    """For WebGL. Any operand but the lowest int32 is an index outside `size`, or with none too large a float64."""

    size: Dim | None
