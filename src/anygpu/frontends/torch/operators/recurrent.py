"""RNN, GRU and LSTM. Each layer is one product for the inputs of all steps, and one recurrent node."""

from collections.abc import Callable, Sequence

from anygpu.errors import UnsupportedError
from anygpu.frontends.torch.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.ir import Stage, Unit


def _gate(unit: Unit, number: int, function: str = "sigmoid") -> Node:
    return ir.elementwise(function, unit.given[number] + unit.sums[number])


def _lstm(unit: Unit) -> list[Node]:
    """The gates are input, forget, cell and output."""
    cell = _gate(unit, 1) * unit.state[1] + _gate(unit, 0) * _gate(unit, 2, "tanh")
    return [_gate(unit, 3) * ir.elementwise("tanh", cell), cell]


def _gru(unit: Unit) -> list[Node]:
    """The gates are reset, update and new. A unit's own number is the recurrent bias of the last."""
    new = ir.elementwise("tanh", unit.given[2] + _gate(unit, 0) * (unit.sums[2] + unit.own[0]))
    return [new + _gate(unit, 1) * (unit.state[0] - new)]


def _stack(update: Callable[[Unit], list[Node]], gates: int) -> Callable[..., list[Node]]:
    def apply(
        x: Node,
        initial: Node | Sequence[Node],
        parameters: Sequence[Node],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Node]:
        if train and dropout and layers > 1:
            raise UnsupportedError("it has dropout, which is for training. Call the module's eval() first.")
        backwards = (False, True) if bidirectional else (False,)
        sides, each = len(backwards), len(parameters) // (layers * len(backwards))
        states = [initial] if isinstance(initial, Node) else list(initial)
        x, finals = ir.moveaxis(x, int(batch_first), 0), []
        for layer in range(layers):
            own = parameters[layer * sides * each : (layer + 1) * sides * each]
            w, r, *rest = (ir.stack(own[kind::each]) for kind in range(each))
            biases = rest[:2] if has_biases else [ir.full(w.shape[:2], 0, w.dtype)] * 2
            first = [state[layer * sides : (layer + 1) * sides] for state in states]
            if each % 2:
                x, last = _projected(x, w, r, biases, rest[-1], first, backwards)
            else:
                x, last = _layer(x, w, r, biases, first, Stage(0, tuple(range(gates)), update), backwards)
            finals.append(last)
        return [ir.moveaxis(x, 0, int(batch_first)), *map(ir.concat, zip(*finals))]

    return apply


def _layer(
    x: Node, w: Node, r: Node, biases: Sequence[Node], first: Sequence[Node], stage: Stage, backwards: Sequence[bool]
) -> tuple[Node, list[Node]]:
    """The outputs as (time, batch, features), and the last state."""
    (times, batch, features), sides, units = x.shape, len(backwards), r.shape[2]
    by_gate = (len(stage.gates), units)
    outer, inner = (ir.reshape(bias, (sides, *by_gate)) for bias in biases)
    added = ir.pad(inner[:, :2], [(0, 0), (0, 1), (0, 0)]) if stage.update is _gru else inner
    given = ir.matmul(ir.reshape(x, (times * batch, features)), ir.moveaxis(w, 1, 2))
    given = ir.reshape(given + ir.reshape(outer + added, (sides, 1, -1)), (sides, times, batch, *by_gate))
    lengths = ir.broadcast_to(ir.sizes(times, INT32), (batch,))
    weights = ir.reshape(r, (sides, *by_gate, units))
    outputs, last = ir.recurrent(given, weights, inner[:, -1:], ir.stack(first), lengths, [[stage]] * sides, backwards)
    return ir.reshape(ir.moveaxis(outputs, 1, 2), (times, batch, sides * units)), ir.unstack(last)


def _projected(
    x: Node,
    w: Node,
    r: Node,
    biases: Sequence[Node],
    projection: Node,
    first: Sequence[Node],
    backwards: Sequence[bool],
) -> tuple[Node, list[Node]]:
    """An LSTM whose output is projected. Its units have no state of the same size, so the steps are unrolled."""
    outputs, finals = [], []
    for side, is_backwards in enumerate(backwards):
        given = ir.unstack(ir.matmul(x, ir.transpose(w[side])) + (biases[0][side] + biases[1][side]))
        state, rows = [part[side] for part in first], []
        for row in given[::-1] if is_backwards else given:
            sums = ir.matmul(state[0], ir.transpose(r[side]))
            output, cell = _lstm(Unit(ir.split_evenly(row, 4, -1), (), state, ir.split_evenly(sums, 4, -1)))
            state = [ir.matmul(output, ir.transpose(projection[side])), cell]
            rows.append(state[0])
        outputs.append(ir.stack(rows[::-1] if is_backwards else rows))
        finals.append(state)
    return ir.concat(outputs, -1), list(map(ir.stack, zip(*finals)))


operator("lstm.input")(_stack(_lstm, 4))
operator("gru.input")(_stack(_gru, 3))
operator("rnn_tanh.input")(_stack(lambda unit: [_gate(unit, 0, "tanh")], 1))
operator("rnn_relu.input")(_stack(lambda unit: [_gate(unit, 0, "relu")], 1))
