"""Recurrent cells, and how they run over a sequence.

A cell's update is written once. For most layers it is traced on scalars, into one recurrent node. A cell that
convolves, or whose activation needs all units, has it traced on whole tensors, in a loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.errors import InputError, UnsupportedError
from anygpu.frontends.tfjs.layers.kinds.activations import ACROSS_UNITS
from anygpu.frontends.tfjs.layers.kinds.core import biased
from anygpu.frontends.tfjs.layers.kinds.windows import Padding, convolved, window_of
from anygpu.frontends.tfjs.layers.registry import (
    CELLS,
    Activation,
    Layout,
    Sizes,
    Weight,
    in_each_rank,
    require_rank,
    require_shape,
)
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_trips
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import example
from anygpu.graph.ir import Stage, Unit
from anygpu.graph.ir.control import counted_step


@dataclass(frozen=True)
class Cell:
    """`given` takes (time, batch, ..., features) to what the gates get from the input, side by side."""

    given: Callable[[Node], Node]
    recurrent_kernel: Node
    stages: Sequence[Stage]
    # The variables that users see. Stages may pass more to each other.
    variables: int
    is_elementwise: bool
    own: Node | None = None
    is_channels_first: bool = False

    @property
    def units(self) -> int:
        return int(self.recurrent_kernel.shape[-2])

    @property
    def gates(self) -> int:
        return int(self.recurrent_kernel.shape[-1]) // self.units

    def widened(self, state: Sequence[Node]) -> list[Node]:
        return list(state) * (3 if len(self.stages) > 1 else 1)


class Pass(NamedTuple):
    """A cell's way through a sequence."""

    cell: Cell
    given: Node
    state: list[Node]
    is_backwards: bool


class Run(NamedTuple):
    """The outputs are (time, batch, ...), each at the time of its input."""

    outputs: Node
    state: list[Node]


def _dense(kernel: Node, recurrent: Node, bias: Node | None, units: int, gates: int) -> Callable[[Node], Node]:
    require_shape("recurrent kernel", recurrent, max(units, 1), gates * units)

    def given(x: Node) -> Node:
        require_rank(x, 3)
        require_shape("kernel", kernel, x.shape[-1], gates * units)
        return biased(ir.matmul(x, kernel), bias)

    return given


def _is_elementwise(*activations: Activation) -> bool:
    return all(activation not in ACROSS_UNITS for activation in activations)


@CELLS.register("SimpleRNNCell")
def simple_cell(
    *, kernel: Weight, recurrent_kernel: Weight, bias: Weight | None = None, units: int, activation: Activation
) -> Cell:
    stage = Stage(0, (0,), lambda unit: [activation(unit.given[0] + unit.sums[0])])
    given = _dense(kernel, recurrent_kernel, bias, units, 1)
    return Cell(given, recurrent_kernel, [stage], 1, _is_elementwise(activation))


@CELLS.register("GRUCell")
def gru_cell(
    *,
    kernel: Weight,
    recurrent_kernel: Weight,
    bias: Weight | None = None,
    units: int,
    activation: Activation,
    recurrent_activation: Activation,
    reset_after: bool = False,
) -> Cell:
    """The gates are update, reset and candidate. A unit's own number is the candidate's recurrent bias."""

    def gate(unit: Unit, number: int) -> Node:
        return recurrent_activation(unit.given[number] + unit.sums[number])

    def blended(unit: Unit, update: Node, recurring: Node) -> Node:
        return update * unit.state[0] + (1 - update) * activation(unit.given[2] + recurring)

    own = None
    if reset_after:
        stages = [Stage(0, (0, 1, 2), lambda u: [blended(u, gate(u, 0), gate(u, 1) * (u.sums[2] + u.own[0]))])]
        if bias is not None:
            require_shape("bias", bias, 2, 3 * units)
            bias, own = bias[0] + ir.pad(bias[1, : 2 * units], [(0, units)]), bias[1, 2 * units :]
    else:
        # The second product needs every unit's reset output, which waits in the state along with the update gate.
        stages = [
            Stage(0, (0, 1), lambda u: [u.state[0], gate(u, 1) * u.state[0], gate(u, 0)]),
            Stage(1, (2,), lambda u: [blended(u, u.state[2], u.sums[0]), *u.state[1:]]),
        ]
    given = _dense(kernel, recurrent_kernel, bias, units, 3)
    return Cell(given, recurrent_kernel, stages, 1, _is_elementwise(activation, recurrent_activation), own)


def _lstm_stage(activation: Activation, gate: Activation) -> Stage:
    def update(unit: Unit) -> list[Node]:
        admit, keep, candidate, show = (given + total for given, total in zip(unit.given, unit.sums))
        memory = gate(keep) * unit.state[1] + gate(admit) * activation(candidate)
        return [gate(show) * activation(memory), memory]

    return Stage(0, (0, 1, 2, 3), update)


@CELLS.register("LSTMCell")
def lstm_cell(
    *,
    kernel: Weight,
    recurrent_kernel: Weight,
    bias: Weight | None = None,
    units: int,
    activation: Activation,
    recurrent_activation: Activation,
) -> Cell:
    given, stage = _dense(kernel, recurrent_kernel, bias, units, 4), _lstm_stage(activation, recurrent_activation)
    return Cell(given, recurrent_kernel, [stage], 2, _is_elementwise(activation, recurrent_activation))


@in_each_rank("ConvLSTM{}DCell", table=CELLS)
def convolutional_lstm_cell(
    *,
    kernel: Weight,
    recurrent_kernel: Weight,
    bias: Weight | None = None,
    rank: int,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Padding = "valid",
    data_format: Layout = "channels_last",
    dilation_rate: Sizes = 1,
    activation: Activation,
    recurrent_activation: Activation,
) -> Cell:
    window, is_first = window_of(rank, kernel_size, strides, dilation_rate), data_format == "channels_first"
    require_shape("recurrent kernel", recurrent_kernel, *window.taps, max(filters, 1), 4 * filters)

    def given(x: Node) -> Node:
        require_rank(x, rank + 3)
        y = convolved(ir.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), kernel, window, padding, 4 * filters)
        return ir.reshape(biased(y, bias), (*x.shape[:2], *y.shape[1:]))

    return Cell(given, recurrent_kernel, [_lstm_stage(activation, recurrent_activation)], 2, False, None, is_first)


def run(passes: Sequence[Pass], mask: Node | None, holds_outputs: bool) -> list[Run]:
    """Passes that are alike share one node, and so run side by side. The mask is (time, batch)."""

    def form(cell: Cell) -> object:
        return cell.is_elementwise and (cell.units, [stage[:2] for stage in cell.stages])

    for cell, given, state, _ in passes:
        if len(state) != cell.variables or any(x.shape != (*given.shape[1:-1], cell.units) for x in state):
            needed = f"{cell.variables} of shape {(*given.shape[1:-1], cell.units)}"
            raise InputError(f"its state has shapes {[x.shape for x in state]}, but it needs {needed}.")
    if all(form(own.cell) and form(own.cell) == form(passes[0].cell) for own in passes):
        return _as_node(passes, mask, holds_outputs)
    alone = (
        _as_node([own], mask, holds_outputs)[0] if form(own.cell) else _as_loop(own, mask, holds_outputs)
        for own in passes
    )
    return list(alone)


def _own(cell: Cell) -> Node:
    return ir.full((cell.units,), 0, FLOAT32) if cell.own is None else cell.own


def _as_node(passes: Sequence[Pass], mask: Node | None, holds_outputs: bool) -> list[Run]:
    cells = [own.cell for own in passes]
    by_gate, batch = (cells[0].gates, cells[0].units), passes[0].given.shape[1]
    states = [own.cell.widened([ir.reshape(x, (batch, by_gate[1])) for x in own.state]) for own in passes]
    outputs, last = ir.recurrent(
        ir.stack([ir.reshape(own.given, (*own.given.shape[:2], *by_gate)) for own in passes]),
        ir.stack([ir.reshape(ir.transpose(cell.recurrent_kernel), (*by_gate, cell.units)) for cell in cells]),
        ir.stack([_own(cell)[None] for cell in cells]),
        ir.stack([ir.stack(state) for state in states], 1),
        mask,
        [cell.stages for cell in cells],
        [own.is_backwards for own in passes],
        holds_outputs,
    )
    return [Run(outputs[:, side], [last[i, side] for i in range(cell.variables)]) for side, cell in enumerate(cells)]


def _as_loop(own: Pass, mask: Node | None, holds_outputs: bool) -> Run:
    cell, given, first, is_backwards = own
    times, kernel = given.shape[0], cell.recurrent_kernel
    if times == 0:
        return Run(ir.full((0, *first[0].shape), 0, FLOAT32), first)

    def multiplied(x: Node, gates: Sequence[int]) -> list[Node]:
        part = kernel[..., gates[0] * cell.units : (gates[-1] + 1) * cell.units]
        if kernel.ndim == 2:
            return ir.split_evenly(ir.matmul(x, part), len(gates), -1)
        window = window_of(kernel.ndim - 2, [int(size) for size in kernel.shape[:-2]])
        return ir.split_evenly(convolved(x, part, window, "same", int(part.shape[-1])), len(gates), -1)

    def step(turn: Node, before: list[Node]) -> list[Node]:
        time, state = times - 1 - turn if is_backwards else turn, before
        gates = ir.split_evenly(ir.take(given, time, trusted=True), cell.gates, -1)
        for source, used, update in cell.stages:
            state = list(update(Unit(gates, [_own(cell)], state, multiplied(state[source], used))))
        if mask is None:
            return [*state, state[0]]
        is_due = ir.expand_dims(ir.take(mask, time, trusted=True), range(1, state[0].ndim))
        state = [ir.where(is_due, new, old) for new, old in zip(state, before)]
        return [*state, state[0] if holds_outputs else ir.where(is_due, state[0], 0)]

    require_trips(example(times))
    if (results := counted_step(step, cell.widened(first), times)) is None:
        raise UnsupportedError("its cell does not give a state of the shape that it takes.")
    return Run(ir.flip(results[-1], 0) if is_backwards else results[-1], results[: cell.variables])
