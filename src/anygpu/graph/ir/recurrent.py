"""Recurrent layers as one node, whatever their length.

Each hidden unit has up to four state variables, of which the first is the output. A time step has one stage or two.
In a stage, one variable of all units is multiplied by some gates' weights, and then each unit updates its own state.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.formula import Formula
from anygpu.graph.ir.control import stored
from anygpu.graph.ir.core import emit
from anygpu.graph.ir.views import full, pad, transpose
from anygpu.graph.node import Node


class Unit(NamedTuple):
    """What one unit knows in a stage, as scalars. `given` and `sums` have an entry a gate, `sums` only the stage's."""

    given: Sequence[Node]
    own: Sequence[Node]
    state: Sequence[Node]
    sums: Sequence[Node]


class Stage(NamedTuple):
    """Multiplies state variable `source` by the weights of `gates`. `update` uses elementwise operations only."""

    source: int
    gates: tuple[int, ...]
    update: Callable[[Unit], Sequence[Node]]


def recurrent(
    given: Node,
    weights: Node,
    own: Node,
    initial: Node,
    lengths: Node,
    stages: Sequence[Sequence[Stage]],
    backwards: Sequence[bool],
) -> tuple[Node, Node]:
    """Returns the outputs (time, direction, batch, unit), which are 0 past a row's length, and the last state.

    given: (direction, time, batch, gate, unit), what each gate gets from the layer's input.
    weights: (direction, gate, unit, source unit).
    own: (direction, up to 4, unit), numbers that belong to a unit, such as peepholes.
    initial: (variable, direction, batch, unit).
    lengths: (batch,).
    `stages` and `backwards` have an entry a direction. Directions may differ in their stages' `update` alone.
    """
    if others := [x.dtype for x in (given, weights, own, initial) if x.dtype.kind != "f"]:
        raise InputError(f"a recurrent layer needs floating-point values, not {others[0]}.")
    directions, times, batch, gates, units = given.shape
    if given.size == 0:
        return full((times, directions, batch, units), 0, given.dtype), initial

    def traced(stage: Stage) -> Formula:
        counts = (gates, own.shape[1], initial.shape[0], len(stage.gates))
        unit = Unit(*([Node("parameter", (), (), FLOAT32, {}, False) for _ in range(count)] for count in counts))
        return Formula.of([scalar for group in unit for scalar in group], stage.update(unit))

    # A unit's gates lie side by side, so that one load gets them all.
    weights = pad(transpose(weights, (0, 3, 2, 1)), [(0, 0)] * 3 + [(0, 0 if gates == 1 else 4 - gates)])
    result = emit(
        "recurrent",
        (given, weights if weights.is_constant else stored(weights), own, initial, lengths),
        (times + initial.shape[0], directions, batch, int(units)),
        given.dtype,
        products=tuple((stage.source, stage.gates) for stage in stages[0]),
        updates=tuple(tuple(map(traced, direction)) for direction in stages),
        backwards=tuple(backwards),
    )
    return result[:times], result[times:]
