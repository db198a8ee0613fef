"""Recurrent layers as one node, whatever their length.

Each hidden unit has up to three state variables, of which the first is the output. A time step has one stage or two.
In a stage, one variable of all units is multiplied by some gates' weights, and then each unit updates its own state.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32, Array
from anygpu.graph.expr import SCALARS, Dim
from anygpu.graph.graph import ancestors
from anygpu.graph.node import Node, Parameter, Primitive
from anygpu.graph.primitives.constants import Constant
from anygpu.graph.primitives.control import stored
from anygpu.graph.primitives.elementwise import Elementwise, iota
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.joins import pad
from anygpu.graph.primitives.views import full, transpose

__all__ = ["Recurrent", "Stage", "Unit", "recurrent"]

T = TypeVar("T")

# On WebGL, a texel holds them and the number of the step.
_MOST_VARIABLES = 3


class Formula(NamedTuple):
    """Scalar arithmetic as plain data.

    Values are numbered: the arguments, then the numbers, then each step, which applies a row of the scalar table.
    """

    numbers: tuple[float, ...]
    steps: tuple[tuple[str, tuple[int, ...]], ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, arguments: Sequence[Node], results: Sequence[Node]) -> "Formula":
        """From a graph of elementwise nodes on floating-point scalars."""
        nodes = [node for node in ancestors(results) if node not in arguments]
        numbers, steps = [node for node in nodes if not node.inputs], [node for node in nodes if node.inputs]
        place = [*arguments, *numbers, *steps].index
        return cls(
            tuple(Constant.of(node).value.item() for node in numbers),
            tuple((Elementwise.of(node).function, tuple(map(place, node.inputs))) for node in steps),
            tuple(map(place, results)),
        )

    def run(self, arguments: Sequence[T], number: Callable[[float], T], apply: Callable[..., T]) -> list[T]:
        values = [*arguments, *map(number, self.numbers)]
        for function, operands in self.steps:
            values.append(apply(function, *(values[operand] for operand in operands)))
        return [values[result] for result in self.results]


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


class Recurrent(Primitive):
    """`products` has each stage's source and gates, and `updates` each direction's formula for each stage.

    A step that is masked leaves the state alone. Its output is 0, or the last one again if the layer `holds_outputs`.
    """

    products: tuple[tuple[int, tuple[int, ...]], ...]
    updates: tuple[tuple[Formula, ...], ...]
    backwards: tuple[bool, ...]
    holds_outputs: bool = False

    is_arithmetic = is_product = computes_in_float32 = True

    def evaluate(self, node: Node, shape: tuple[int, ...], *operands: Array) -> Array:
        given, weights, own, initial, mask = operands
        result, times = np.zeros(shape, given.dtype), given.shape[1]
        for direction, (updates, backwards) in enumerate(zip(self.updates, self.backwards)):
            state = list(initial[:, direction])
            matrices = np.ascontiguousarray(np.moveaxis(weights[direction], -1, 0))
            for time in range(times)[:: -1 if backwards else 1]:
                running = mask[time, :, None]
                for (source, gates), update in zip(self.products, updates):
                    sums = [state[source] @ matrices[gate] for gate in gates]
                    arguments = [*given[direction, time].swapaxes(0, 1), *own[direction], *state, *sums]
                    updated = update.run(
                        arguments, given.dtype.type, lambda name, *values: SCALARS[name].numpy(*values)
                    )
                    state = [np.where(running, new, old) for new, old in zip(updated, state)]
                result[time, direction] = np.where(running | self.holds_outputs, state[0], 0)
            result[times:, direction] = state
        return result

    def flops(self, node: Node) -> Dim:
        return 2 * node.inputs[0].size * node.shape[-1]


def recurrent(
    given: Node,
    weights: Node,
    own: Node,
    initial: Node,
    lengths: Node | None,
    stages: Sequence[Sequence[Stage]],
    backwards: Sequence[bool],
    holds_outputs: bool = False,
) -> tuple[Node, Node]:
    """Returns the outputs (time, direction, batch, unit), and the last state.

    given: (direction, time, batch, gate, unit), what each gate gets from the layer's input.
    weights: (direction, gate, unit, source unit).
    own: (direction, up to 4, unit), numbers that belong to a unit, such as peepholes.
    initial: (variable, direction, batch, unit).
    lengths: (batch,), or a mask (time, batch) of the steps to make, or None for all.
    `stages` and `backwards` have an entry a direction. Directions may differ in their stages' `update` alone.
    """
    if others := [x.dtype for x in (given, weights, own, initial) if x.dtype.kind != "f"]:
        raise InputError(f"a recurrent layer needs floating-point values, not {others[0]}.")
    directions, times, batch, gates, units = given.shape
    if given.size == 0:
        return full((times, directions, batch, units), 0, given.dtype), initial

    assert initial.shape[0] <= _MOST_VARIABLES
    if lengths is None:
        mask = full((times, batch), True, BOOL)
    else:
        mask = lengths if lengths.ndim == 2 else iota(times, INT32)[:, None] < lengths

    def traced(stage: Stage) -> Formula:
        counts = (gates, own.shape[1], initial.shape[0], len(stage.gates))
        unit = Unit(*([Node(Parameter(), (), (), FLOAT32) for _ in range(count)] for count in counts))
        return Formula.of([scalar for group in unit for scalar in group], stage.update(unit))

    # A unit's gates lie side by side, so that one load gets them all.
    weights = pad(transpose(weights, (0, 3, 2, 1)), [(0, 0)] * 3 + [(0, 0 if gates == 1 else 4 - gates)])
    primitive = Recurrent(
        products=tuple((stage.source, stage.gates) for stage in stages[0]),
        updates=tuple(tuple(map(traced, direction)) for direction in stages),
        backwards=tuple(backwards),
        holds_outputs=holds_outputs,
    )
    operands = (given, weights if weights.is_constant else stored(weights), own, initial, mask)
    result = emit(primitive, operands, (times + initial.shape[0], directions, batch, int(units)), given.dtype)
    return result[:times], result[times:]
