"""Recurrent layers as a loop of draws, whose shaders are the same for every length.

A texel is one unit of one sequence: its state variables, and then the number of the next step. A draw cannot read the
texture that it writes, so the state goes round a ring of four textures, one step each.

    start -> 0 -> 1 -> 2 -> 3 -> 0 -> ...       history[trip] = the outputs in 1, 2, 3 and 0

After each round, one more draw puts the four outputs into a texel of the history, and spares its other rows.
"""

import itertools
from collections.abc import Sequence
from typing import cast

from anygpu.codegen.inline import choose
from anygpu.codegen.webgl.kernels import LOOPS, DrawLoop, DrawTask, result_shader
from anygpu.codegen.webgl.printer import Sum, fragment_shader
from anygpu.codegen.webgl.texture import Texture
from anygpu.codegen.wgsl import Launch
from anygpu.graph import Node, ir
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    apply,
    as_dim,
    as_expr,
    ceil_div,
    clamp_index,
    const,
    convert,
    intern,
    less,
    variable,
)

_RING = 4
# The lane that counts the steps. float32 holds more of them than the limits allow.
_TURN = 3
_UNROLLED = 4
_ZERO = const(0, "f32")


def recurrent(task: DrawTask) -> DrawLoop:
    writer = _Writer(task)
    ring, between = [writer.state() for _ in range(_RING)], writer.state()
    body = []
    for before, after in zip(ring, [*ring[1:], ring[0]]):
        stops = [before, *[between] * (len(writer.layer.products) - 1), after]
        body += [writer.step(stage, *ends) for stage, ends in enumerate(itertools.pairwise(stops))]
    trips = ceil_div(writer.times, _RING)
    history = writer.state(trips)
    body.append(writer.record([*ring[1:], ring[0]], history))
    return DrawLoop("recurrent", writer.start(ring[0]), trips, body, writer.result(history, ring[0]))


LOOPS[ir.Recurrent] = recurrent


class _Writer:
    def __init__(self, task: DrawTask) -> None:
        self.task, self.layer = task, ir.Recurrent.of(task.node)
        self.given, self.weights, self.own, self.initial, self.running = task.node.inputs
        directions, self.times, batch, self.gates, self.units = self.given.shape
        self.variables = int(self.initial.shape[0])
        self.place = {"direction": directions, "member": batch, "unit": self.units}
        self.at = tuple(variable(name, limit) for name, limit in self.place.items())

    def state(self, *outer: Dim) -> Texture:
        return self.task.texture(cast(Node, self.task.scratch((*outer, *self.place.values(), 4)).key))

    def start(self, target: Texture) -> Launch:
        first = [self.task.load(self.initial, (number, *self.at)) for number in range(self.variables)]
        return fragment_shader(target, self.place, {}, [], _texel(first, _ZERO))

    def step(self, stage: int, source: Texture, target: Texture) -> Launch:
        """One stage of one step. The steps that fill up the last round change nothing."""
        load, (direction, member, unit) = self.task.load, self.at
        multiplied, gates = self.layer.products[stage]
        trips = ceil_div(self.units, _UNROLLED)
        others = [variable("k", trips) * _UNROLLED + offset for offset in range(_UNROLLED)]

        def term(other: Dim, gate: int) -> list[Expr]:
            factors = (
                source.load((direction, member, other, multiplied)),
                load(self.weights, (direction, other, unit, gate)),
            )
            return [apply("where", less(other, self.units), factor, _ZERO) for factor in factors]

        sums = [
            Sum(intern("value", "f32", payload=f"sum{gate}"), _ZERO, "add", [term(other, gate) for other in others])
            for gate in gates
        ]
        state = [source.load((*self.at, number)) for number in range(self.variables)]
        count = source.load((*self.at, _TURN))
        turn = as_dim(convert(count, "i32"))
        time = self._mirrored(direction, turn)
        arguments = [
            *(load(self.given, (direction, time, member, gate, unit)) for gate in range(self.gates)),
            *(load(self.own, (direction, entry, unit)) for entry in range(self.own.shape[1])),
            *state,
            *(total.value for total in sums),
        ]
        each = [updates[stage].run(arguments, lambda x: const(x, "f32"), apply) for updates in self.layer.updates]
        is_due = apply("and", less(turn, self.times), load(self.running, (time, member)))
        state = [apply("where", is_due, choose(direction, new), old) for new, old in zip(zip(*each), state)]
        if stage == len(self.layer.products) - 1:
            count = apply("add", count, const(1, "f32"))
        return fragment_shader(target, self.place, {"k": trips}, sums, _texel(state, count))

    def record(self, ring: Sequence[Texture], history: Texture) -> Launch:
        trip, done = variable("trip", history.shape[0]), convert(ring[-1].load((0, 0, 0, _TURN)), "i32")
        is_other = apply("not", apply("equal", as_expr((trip + 1) * _RING), done))
        outputs = [state.load((*self.at, 0)) for state in ring]
        return fragment_shader(history, {"trip": history.shape[0], **self.place}, {}, [], outputs, spared=is_other)

    def result(self, history: Texture, last: Texture) -> Launch:
        def element(index: Shape) -> Expr:
            row, direction, member, unit = index
            turn = self._mirrored(direction, row)
            output = history.load((turn // _RING, direction, member, unit, turn % _RING))
            if not self.layer.holds_outputs:
                runs = self.task.load(self.running, (clamp_index(row, self.times), member))
                output = apply("where", runs, output, _ZERO)
            state = last.load((direction, member, unit, clamp_index(row - self.times, self.variables)))
            return self.task.store(index, apply("where", less(row, self.times), output, state)).value

        return result_shader(self.task, element)

    def _mirrored(self, direction: Dim, position: Dim) -> Dim:
        """The time that a step works on, or the step that works on a time."""
        each = [self.times - 1 - position if back else position for back in self.layer.backwards]
        return clamp_index(as_dim(choose(direction, each)), self.times)


def _texel(state: Sequence[Expr], count: Expr) -> list[Expr]:
    return [*state, *[_ZERO] * (_TURN - len(state)), count]
