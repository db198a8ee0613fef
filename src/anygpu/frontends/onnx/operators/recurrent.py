"""RNN, GRU and LSTM: one product for the inputs of all steps, and one recurrent node."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.frontends.onnx.operators.operands import checked_lengths, widened
from anygpu.frontends.onnx.operators.quantisation import dynamic_quantize_linear
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import Dim
from anygpu.graph.ir import Stage, Unit
from anygpu.graph.primitives.quantised import dequantise, quantised

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Node], Node]

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    **{name: (functools.partial(ir.elementwise, name), ()) for name in ("relu", "tanh", "sigmoid", "softplus")},
    "softsign": (lambda x: x / (1 + ir.elementwise("abs", x)), ()),
    "leakyrelu": (ir.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ir.where(x > alpha, x, 0), (1.0,)),
    "elu": (ir.elu, (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * ir.elementwise("tanh", beta * x), (1.0, 1.0)),
    "hardsigmoid": (ir.hard_sigmoid, (0.2, 0.5)),
}


def _activations(
    names: Sequence[str], defaults: Sequence[str], alphas: Sequence[float], betas: Sequence[float], directions: int
) -> list[list[Activation]]:
    """Each direction's functions. Alphas and betas go, in order, to the functions that take one."""
    names, count = names or [*defaults] * directions, len(defaults)
    if len(names) not in (count * directions, count * 2):
        raise InputError(f"needs {count} activations for each of {directions} direction(s), but has {len(names)}.")
    supplies = iter(alphas), iter(betas)

    def bound(given: str | bytes) -> Activation:
        name = given.decode(errors="replace") if isinstance(given, bytes) else given
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"activation {quoted(name)} is not one that ONNX defines.")
        function, usual = _ACTIVATIONS[name.lower()]
        settings = [next(supply, default) for supply, default in zip(supplies, usual)]
        return lambda x: function(x, *settings)

    return [[bound(name) for name in names[i * count : (i + 1) * count]] for i in range(directions)]


def _clipped(x: Node, limit: float | None) -> Node:
    return x if limit is None else ir.clip(x, -limit, limit)


@dataclass(frozen=True)
class _Layer:
    """The operands and attributes that the three operators share. `x` is time-major."""

    x: Node
    w: Node
    r: Node
    lengths: Node | None
    gates: int
    backwards: tuple[bool, ...]
    batch_first: bool

    @classmethod
    def checked(
        cls,
        operands: tuple[Node, Node, Node, Node | None],
        gates: int,
        direction: Direction,
        hidden_size: int | None,
        layout: int,
    ) -> "_Layer":
        x, w, r, lengths = operands
        if (x.ndim, w.ndim, r.ndim) != (3, 3, 3):
            raise InputError(f"X, W and R need three axes each, but have shapes {x.shape}, {w.shape} and {r.shape}.")
        layer = cls(ir.moveaxis(x, layout, 0), w, r, lengths, gates, _BACKWARDS[direction], layout == 1)
        units = layer.units if hidden_size is None else hidden_size
        layer.operand("W", w, (layer.directions, gates * units, x.shape[2]))
        layer.operand("R", r, (layer.directions, gates * units, units))
        return layer

    @property
    def directions(self) -> int:
        return len(self.backwards)

    @property
    def units(self) -> int:
        return int(self.r.shape[2])

    def operand(self, name: str, x: Node | None, shape: tuple[Dim, ...]) -> Node:
        """Zeros, if it is left out."""
        if x is not None and x.shape != shape:
            raise InputError(f"{name} has shape {x.shape}, but the layer needs {shape}.")
        return widened(ir.full(shape, 0, self.x.dtype) if x is None else ir.reshape(x, shape))

    def by_unit(self, name: str, x: Node | None, count: int) -> Node:
        whole = self.operand(name, x, (self.directions, count * self.units))
        return ir.reshape(whole, (self.directions, count, self.units))

    def biases(self, b: Node | None) -> list[Node]:
        """Those of the input, and the recurrent ones."""
        return ir.split(self.by_unit("B", b, 2 * self.gates), [self.gates] * 2, 1)

    def state(self, name: str, x: Node | None) -> Node:
        sizes = (self.x.shape[1], self.directions) if self.batch_first else (self.directions, self.x.shape[1])
        return ir.moveaxis(self.operand(name, x, (*sizes, self.units)), int(self.batch_first), 0)

    def run(self, bias: Node, own: Node | None, state: list[Node], stages: list[list[Stage]]) -> list[Node]:
        """The outputs at every time, and then each variable of the last state."""
        times, batch, features = self.x.shape
        by_gate = (self.gates, self.units)
        rows = ir.reshape(widened(self.x), (times * batch, features))
        given = ir.matmul(rows, ir.moveaxis(widened(self.w), 1, 2))
        given = given + ir.reshape(bias, (self.directions, 1, self.gates * self.units))
        lengths = self._lengths()
        outputs, last = ir.recurrent(
            ir.reshape(given, (self.directions, times, batch, *by_gate)),
            ir.reshape(widened(self.r), (self.directions, *by_gate, self.units)),
            self.by_unit("", None, 1) if own is None else own,
            ir.stack(state),
            lengths,
            stages,
            self.backwards,
        )
        if self.lengths is not None:
            # As in ONNX Runtime, an empty sequence does not hand its initial state on.
            last = ir.where(lengths[:, None] > 0, last, 0)
        results = [ir.moveaxis(outputs, 2, 0) if self.batch_first else outputs]
        results += [ir.moveaxis(last[variable], int(self.batch_first), 0) for variable in range(len(state))]
        return [ir.cast(result, self.x.dtype) for result in results]

    def _lengths(self) -> Node:
        times, batch, _ = self.x.shape
        if self.lengths is None:
            return ir.broadcast_to(ir.sizes(times, INT32), (batch,))
        return checked_lengths(self.operand("sequence_lens", self.lengths, (batch,)), times)


@operator("RNN", since=7)
def rnn(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    sequence_lens: Node | None = None,
    initial_h: Node | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Node]:
    def stages(f: Activation) -> list[Stage]:
        return [Stage(0, (0,), lambda unit: [f(_clipped(unit.given[0] + unit.sums[0], clip))])]

    layer = _Layer.checked((x, w, r, sequence_lens), 1, direction, hidden_size, layout)
    functions = _activations(activations, ["tanh"], activation_alpha, activation_beta, layer.directions)
    outer, inner = layer.biases(b)
    return layer.run(outer + inner, None, [layer.state("initial_h", initial_h)], [stages(*own) for own in functions])


@operator("GRU", since=7)
def gru(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    sequence_lens: Node | None = None,
    initial_h: Node | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: bool = False,
) -> list[Node]:
    """The gates are update, reset and hidden. A unit's own number is the hidden gate's recurrent bias."""

    def stages(f: Activation, g: Activation) -> list[Stage]:
        def gate(unit: Unit, number: int) -> Node:
            return f(_clipped(unit.given[number] + unit.sums[number], clip))

        def blended(unit: Unit, update: Node, recurring: Node) -> Node:
            return (1 - update) * g(_clipped(unit.given[2] + recurring, clip)) + update * unit.state[0]

        if linear_before_reset:
            return [Stage(0, (0, 1, 2), lambda u: [blended(u, gate(u, 0), gate(u, 1) * (u.sums[2] + u.own[0]))])]
        # The second product needs every unit's reset output, which waits in the state along with the update gate.
        return [
            Stage(0, (0, 1), lambda u: [u.state[0], gate(u, 1) * u.state[0], gate(u, 0)]),
            Stage(1, (2,), lambda u: [blended(u, u.state[2], u.sums[0] + u.own[0]), *u.state[1:]]),
        ]

    layer = _Layer.checked((x, w, r, sequence_lens), 3, direction, hidden_size, layout)
    functions = _activations(activations, ["sigmoid", "tanh"], activation_alpha, activation_beta, layer.directions)
    outer, inner = layer.biases(b)
    bias = outer + ir.pad(inner[:, :2], [(0, 0), (0, 1), (0, 0)])
    state = [layer.state("initial_h", initial_h)] * (1 if linear_before_reset else 3)
    return layer.run(bias, inner[:, 2:], state, [stages(*own) for own in functions])[:2]


@operator("LSTM", since=7)
def lstm(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    sequence_lens: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    p: Node | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: Literal[0, 1] = 0,
) -> list[Node]:
    """The gates are input, output, forget and cell. A unit's own numbers are the peepholes of the first three."""

    def stages(f: Activation, g: Activation, h: Activation) -> list[Stage]:
        def update(unit: Unit) -> list[Node]:
            def gate(number: int, cell: Node) -> Node:
                total = unit.given[number] + unit.sums[number]
                return f(_clipped(total if p is None else total + unit.own[number] * cell, clip))

            before = unit.state[1]
            admit = gate(0, before)
            keep = 1 - admit if input_forget else gate(2, before)
            cell = keep * before + admit * g(_clipped(unit.given[3] + unit.sums[3], clip))
            return [gate(1, cell) * h(cell), cell]

        return [Stage(0, (0, 1, 2, 3), update)]

    layer = _Layer.checked((x, w, r, sequence_lens), 4, direction, hidden_size, layout)
    usual = ["sigmoid", "tanh", "tanh"]
    functions = _activations(activations, usual, activation_alpha, activation_beta, layer.directions)
    outer, inner = layer.biases(b)
    state = [layer.state("initial_h", initial_h), layer.state("initial_c", initial_c)]
    peepholes = None if p is None else layer.by_unit("P", p, 3)
    return layer.run(outer + inner, peepholes, state, [stages(*own) for own in functions])


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None,
    sequence_lens: Node | None,
    initial_h: Node | None,
    initial_c: Node | None,
    p: Node | None,
    w_scale: Node,
    w_zero: Node,
    r_scale: Node,
    r_zero: Node,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
) -> list[Node]:
    """An LSTM with transposed 8-bit weights, whose inputs are rounded to 8 bits over their own range.

    The outputs that are fed back stay in float32: their range would make every step wait for all rows of the batch.
    """
    if initial_h is not None and initial_h.ndim == 3:
        initial_h = ir.stack([_in_8_bits(side) for side in ir.unstack(initial_h, 0)])
    return lstm(
        _in_8_bits(x),
        _dequantised("W", w, w_scale, w_zero),
        _dequantised("R", r, r_scale, r_zero),
        b,
        sequence_lens,
        initial_h,
        initial_c,
        p,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )


def _in_8_bits(x: Node) -> Node:
    return x if x.size == 0 else dequantise(quantised(*dynamic_quantize_linear(x)), FLOAT32)


def _dequantised(name: str, codes: Node, scale: Node, zero: Node) -> Node:
    """In LSTM's layout. There is a scale and a zero point for each direction, or for each of its columns."""
    if codes.ndim != 3 or any(x.shape not in (codes.shape[:1], codes.shape[::2]) for x in (scale, zero)):
        raise InputError(
            f"{name} has shape {codes.shape}, and its scale and zero point {scale.shape} and {zero.shape}. They need "
            "(directions, inputs, 4 * hidden_size), and (directions,) or (directions, 4 * hidden_size)."
        )
    scale, zero = (ir.reshape(x, (codes.shape[0], 1, -1)) for x in (scale, zero))
    return ir.moveaxis(dequantise(quantised(codes, scale, zero)), 1, 2)
