"""Recurrent layers. Their state is in variable tensors, so it lasts from run to run.

A layer is one recurrent node, unless its units need more of each other than one product. Then it is a loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from anygpu.errors import InputError, ModelError
from anygpu.frontends.tflite.operators.operands import CellActivation, activated, biased
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_operations
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import same
from anygpu.graph.ir.control import counted_step

MaybeTensor: TypeAlias = Node | None

_NORM_EPSILON = 1e-8


def _present(tensors: Sequence[MaybeTensor]) -> list[Node]:
    return [x for x in tensors if x is not None]


def _required(tensors: Sequence[MaybeTensor]) -> list[Node]:
    if None in tensors:
        raise ModelError("it lacks one of its weights or states.")
    return _present(tensors)


def _weighted(x: Node, weights: Sequence[MaybeTensor]) -> Node:
    """The products with several matrices of (outputs, inputs), side by side."""
    return ir.matmul(x, ir.transpose(ir.concat(_present(weights))))


def _over_time(
    cell: "_PlainCell | _LstmCell", inputs: Node, state: list[Node], time_major: bool, backwards: bool = False
) -> list[Node]:
    """The outputs at every time, and then the last state."""
    if inputs.ndim != 3:
        raise InputError(f"a sequence needs three axes, not {inputs.ndim}.")
    axis, order = int(not time_major), -1 if backwards else 1
    inputs, shapes = ir.moveaxis(inputs, axis, 0), [x.shape for x in state]
    state = [ir.reshape(x, (inputs.shape[1], -1)) for x in state]
    if not same(inputs.shape[0], 1) and (parts := cell.as_stage(inputs)) is not None:
        given, weights, own, stage = parts
        by_gate = (len(stage.gates), state[0].shape[-1])
        every, last = ir.recurrent(
            ir.reshape(given, (1, *inputs.shape[:2], *by_gate)),
            ir.reshape(weights, (1, *by_gate, by_gate[1])),
            ir.reshape(own, (1, own.shape[0], by_gate[1])),
            ir.stack(state)[:, None],
            None,
            [[stage]],
            [backwards],
        )
        return [ir.moveaxis(every[:, 0], 0, axis), *map(ir.reshape, ir.unstack(last), shapes)]

    def step(turn: Node, before: list[Node]) -> list[Node]:
        after = cell(ir.take(inputs, inputs.shape[0] - 1 - turn if backwards else turn, trusted=True), before)
        return [*after, after[0]]

    if not isinstance(inputs.shape[0], int) and (results := counted_step(step, state, inputs.shape[0])) is not None:
        return [ir.moveaxis(results[-1][::order], 0, axis), *map(ir.reshape, results, shapes)]
    require_operations(4 * inputs.shape[0])
    outputs = []
    for time in range(int(inputs.shape[0]))[::order]:
        state = cell(inputs[time], state)
        outputs.append(state[0])
    return [ir.stack(outputs[::order], axis), *map(ir.reshape, state, shapes)]


def _directed_inputs(
    x: Node,
    weights: Sequence[Sequence[MaybeTensor]],
    extra: MaybeTensor,
    extra_weights: Sequence[Sequence[MaybeTensor]],
) -> list[Node]:
    """Each direction's weighted input. An extra input without weights of its own is the backward direction's."""
    if extra is None or extra.ndim == 0:
        return [_weighted(x, own) for own in weights]
    if not _present(extra_weights[0]):
        return [_weighted(x, weights[0]), _weighted(extra, weights[1])]
    return [_weighted(x, own) + _weighted(extra, more) for own, more in zip(weights, extra_weights)]


def _joined(forward: list[Node], backward: list[Node], merge: bool) -> list[Node]:
    outputs = [forward[0], backward[0]]
    return [*([ir.concat(outputs, -1)] if merge else outputs), *forward[1:], *backward[1:]]


class _Parts(NamedTuple):
    """A layer in the terms of `ir.recurrent`."""

    given: Node
    weights: Node
    own: Node
    stage: ir.Stage


@dataclass(frozen=True)
class _PlainCell:
    recurrent: Node
    bias: Node
    activation: CellActivation

    def __call__(self, weighted: Node, state: list[Node]) -> list[Node]:
        """From one time's weighted input and the state to the next state, whose first entry is the output."""
        return [activated(biased(weighted + _weighted(state[0], [self.recurrent]), self.bias), self.activation)]

    def as_stage(self, weighted: Node) -> _Parts:
        stage = ir.Stage(0, (0,), lambda unit: [activated(unit.given[0] + unit.sums[0], self.activation)])
        return _Parts(biased(weighted, self.bias), self.recurrent, ir.full((1, weighted.shape[-1]), 0, FLOAT32), stage)


@operator("RNN", updates=(4,))
def rnn(x: Node, weights: Node, recurrent: Node, bias: Node, state: Node, *, activation: CellActivation) -> list[Node]:
    return _PlainCell(recurrent, bias, activation)(_weighted(x, [weights]), [state]) * 2


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", updates=(4,))
def sequence_rnn(
    x: Node,
    weights: Node,
    recurrent: Node,
    bias: Node,
    state: Node,
    *,
    activation: CellActivation,
    time_major: bool,
) -> list[Node]:
    return _over_time(_PlainCell(recurrent, bias, activation), _weighted(x, [weights]), [state], time_major)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", updates=(4, 8))
def bidirectional_rnn(
    x: Node, *tensors: MaybeTensor, activation: CellActivation, time_major: bool, merge_outputs: bool
) -> list[Node]:
    """Each direction's weights, recurrent weights, bias and state; then an extra input, and its two weights."""
    if len(tensors) != 11:
        raise ModelError(f"it has {len(tensors) + 1} inputs, but takes 12.")
    sides, (extra, *extra_weights) = [_required(tensors[:4]), _required(tensors[4:8])], tensors[8:]
    inputs = _directed_inputs(x, [side[:1] for side in sides], extra, [[weights] for weights in extra_weights])
    forward, backward = (
        _over_time(_PlainCell(recurrent, bias, activation), weighted, [state], time_major, backwards)
        for (_, recurrent, bias, state), weighted, backwards in zip(sides, inputs, (False, True))
    )
    return _joined(forward, backward, merge_outputs)


@dataclass(frozen=True)
class _LstmCell:
    """Gates come in the order input, forget, cell, output. Without an input gate, it is 1 - forget."""

    # 4 input and 4 recurrent weights, 3 peepholes, 4 biases, and the projection's weights and bias.
    tensors: Sequence[MaybeTensor]
    norm_scales: Sequence[MaybeTensor]
    activation: CellActivation
    cell_clip: float
    proj_clip: float

    def __post_init__(self) -> None:
        if len(self.tensors) != 17 or len(self.norm_scales) not in (0, 4):
            raise ModelError("a cell has 17 tensors, and 4 scales for layer norm or none.")
        _required(self.tensors[5:8])

    def __call__(self, weighted: Node, state: list[Node]) -> list[Node]:
        output, memory = state
        recurrent, (projection, projection_bias) = _present(self.tensors[4:8]), self.tensors[15:17]
        if recurrent[0].ndim == 1:
            total = weighted + ir.concat([output * diagonal for diagonal in recurrent], -1)
        else:
            total = weighted + _weighted(output, recurrent)
        sums = ir.split(total, [memory.shape[-1]] * len(recurrent), -1)
        output, memory = self._updated(sums, memory, self.tensors[8:11], self.tensors[11:15])
        if projection is not None:
            output = _clipped(biased(_weighted(output, [projection]), projection_bias), self.proj_clip)
        return [output, memory]

    def as_stage(self, weighted: Node) -> _Parts | None:
        recurrent, peepholes = _present(self.tensors[4:8]), self.tensors[8:11]
        if recurrent[0].ndim == 1 or _present([self.tensors[15], *self.norm_scales]):
            return None

        def update(unit: ir.Unit) -> list[Node]:
            own = [None if peephole is None else number for peephole, number in zip(peepholes, unit.own)]
            return self._updated([a + b for a, b in zip(unit.given, unit.sums)], unit.state[1], own, [None] * 4)

        zeros = ir.full(recurrent[0].shape[:1], 0, FLOAT32)
        biases = ir.concat([biased(zeros, bias) for bias in self.tensors[15 - len(recurrent) : 15]])
        own = ir.stack([zeros if peephole is None else peephole for peephole in peepholes])
        return _Parts(weighted + biases, ir.concat(recurrent), own, ir.Stage(0, (*range(len(recurrent)),), update))

    def _updated(
        self, sums: Sequence[Node], memory: Node, peepholes: Sequence[MaybeTensor], biases: Sequence[MaybeTensor]
    ) -> list[Node]:
        def gate(number: int, memory: Node) -> Node:
            total = sums[number - 4]
            if (peephole := (*peepholes[:2], None, peepholes[2])[number]) is not None:
                total = total + peephole * memory
            if self.norm_scales and (scale := self.norm_scales[number]) is not None:
                total = ir.normalize(total, -1, _NORM_EPSILON) * scale
            total = biased(total, biases[number])
            return activated(total, self.activation) if number == 2 else ir.elementwise("sigmoid", total)

        forget = gate(1, memory)
        admit = gate(0, memory) if len(sums) == 4 else 1 - forget
        memory = _clipped(forget * memory + admit * gate(2, memory), self.cell_clip)
        return [gate(3, memory) * activated(memory, self.activation), memory]


def _clipped(x: Node, limit: float) -> Node:
    return ir.clip(x, -limit, limit) if limit > 0 else x


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", updates=(18, 19))
def sequence_lstm(
    x: Node,
    *tensors: MaybeTensor,
    activation: CellActivation,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool = False,
) -> list[Node]:
    """A cell's 17 tensors, the two states, and maybe 4 scales for layer norm. Shapes show what is diagonal."""
    cell = _LstmCell(tensors[:17], tensors[19:], activation, cell_clip, proj_clip)
    return _over_time(cell, _weighted(x, tensors[:4]), _required(tensors[17:19]), time_major)


@operator("LSTM", updates=(18, 19))
def lstm(
    x: Node,
    *tensors: MaybeTensor,
    activation: CellActivation,
    cell_clip: float,
    proj_clip: float,
    kernel_type: Literal["FULL"],
) -> list[Node]:
    outputs, *state = sequence_lstm(
        x[None], *tensors, activation=activation, cell_clip=cell_clip, proj_clip=proj_clip, time_major=True
    )
    return [outputs[0], *state]


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", updates=(35, 36, 37, 38))
def bidirectional_lstm(
    x: Node,
    *tensors: MaybeTensor,
    activation: CellActivation,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    merge_outputs: bool,
) -> list[Node]:
    """Each direction's 17 tensors, and its two states; then an extra input, and each direction's 4 weights for it."""
    if len(tensors) != 47:
        raise ModelError(f"it has {len(tensors) + 1} inputs, but takes 48.")
    sides, states = (tensors[:17], tensors[17:34]), (tensors[34:36], tensors[36:38])
    inputs = _directed_inputs(x, [side[:4] for side in sides], tensors[38], (tensors[39:43], tensors[43:47]))
    forward, backward = (
        _over_time(_LstmCell(side, (), activation, cell_clip, proj_clip), weighted, _required(state), time_major, back)
        for side, weighted, state, back in zip(sides, inputs, states, (False, True))
    )
    return _joined(forward, backward, merge_outputs)


@operator("SVDF", updates=(4,))
def svdf(
    x: Node,
    features: Node,
    times: Node,
    bias: MaybeTensor,
    state: Node,
    *,
    rank: int,
    activation: CellActivation,
) -> list[Node]:
    """Each filter weighs its own recent values, and each output sums `rank` filters."""
    if x.ndim != 2 or times.ndim != 2:
        raise InputError(f"the input and the weights over time must be matrices, not {x.shape} and {times.shape}.")
    batch = x.shape[0]
    recent = ir.concat([ir.reshape(state, (batch, *times.shape))[..., 1:], _weighted(x, [features])[..., None]], -1)
    sums = ir.reduce("sum", ir.reshape(recent * times, (batch, -1, rank * times.shape[1])), -1)
    return [activated(biased(sums, bias), activation), ir.reshape(recent, state.shape)]
