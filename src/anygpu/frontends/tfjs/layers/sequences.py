"""Recurrent layers around their cells: directions, masks, first states, and state that lasts from run to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from anygpu.errors import InputError
from anygpu.frontends.tfjs.layers.kinds.recurrent import Cell, Pass, run
from anygpu.frontends.tfjs.layers.registry import Masked, Writer
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32

MergeMode: TypeAlias = Literal["concat", "sum", "mul", "ave"]
# The state of the stateful layers by name. A trace replaces its entries, and makes those that are missing.
States: TypeAlias = dict[str, Node]

_MERGES: dict[str, Callable[[Node, Node], Node]] = {
    "concat": lambda a, b: ir.concat([a, b], -1),
    "sum": Node.__add__,
    "mul": Node.__mul__,
    "ave": lambda a, b: (a + b) / 2,
}


@dataclass(frozen=True)
class Direction:
    """An RNN layer, or one side of a Bidirectional. Each of its cells reads the outputs of the one before."""

    name: str
    cells: Sequence[Callable[[], Cell]]
    return_sequences: bool = False
    return_state: bool = False
    go_backwards: bool = False
    stateful: bool = False
    zero_output_for_mask: bool = False


def recurrent_layer(
    sides: Sequence[Direction],
    merge_mode: MergeMode | None,
    writer: Writer,
    sequences: Masked,
    skips_masked: bool,
    initial: Sequence[Node],
    states: States,
) -> list[Masked]:
    """The outputs, and then the last states if those are asked for."""
    x, mask = sequences
    if x.ndim < 3 or (mask is not None and mask.shape != x.shape[:2]):
        raise InputError(f"shape {x.shape} is no batch of sequences{'' if mask is None else ' that suits its mask'}.")
    if len(initial) % len(sides):
        raise InputError(f"{len(initial)} initial states cannot be shared between two directions.")
    share = len(initial) // len(sides)
    steps = ir.transpose(ir.cast(mask, BOOL)) if mask is not None and skips_masked else None
    walks = [_Walk(side, x, initial[i * share : (i + 1) * share], states, writer) for i, side in enumerate(sides)]
    holds = writer.is_tfjs or not sides[0].zero_output_for_mask
    for depth in range(max(len(side.cells) for side in sides)):
        going = [walk for walk in walks if depth < len(walk.cells)]
        for walk, (outputs, last) in zip(going, run([walk.next_pass() for walk in going], steps, holds)):
            walk.advance(outputs, last)
    results = [walk.result(steps, is_mirrored=place == 1) for place, walk in enumerate(walks)]
    results = [_MERGES[merge_mode](*results)] if merge_mode else results
    kept = mask if sides[0].return_sequences and not writer.ends_masks_at_sequences else None
    last_states = [Masked(x) for walk in walks for x in walk.last_state()] if sides[0].return_state else []
    return [*(Masked(result, kept) for result in results), *last_states]


class _Walk:
    """One direction's way through its cells, with time first and channels last."""

    def __init__(self, side: Direction, x: Node, initial: Sequence[Node], states: States, writer: Writer) -> None:
        self.side, self.states, self.writer = side, states, writer
        self.cells = [make() for make in side.cells]
        self.is_channels_first = self.cells[0].is_channels_first
        self.x = ir.moveaxis(ir.moveaxis(x, 2, -1) if self.is_channels_first else x, 0, 1)
        self.lasts: list[list[Node]] = []
        if len(initial) not in (0, count := sum(cell.variables for cell in self.cells)):
            raise InputError(f"it takes {count} initial state(s), not {len(initial)}.")
        rest = iter(ir.moveaxis(x, 1, -1) if self.is_channels_first else x for x in initial)
        order = self._in_order(range(len(self.cells))) if initial else []
        self.firsts = {depth: [next(rest) for _ in range(self.cells[depth].variables)] for depth in order}

    def next_pass(self) -> Pass:
        cell = self.cells[depth := len(self.lasts)]
        given = cell.given(self.x)
        zeros = ir.full((*given.shape[1:-1], cell.units), 0, FLOAT32)
        first = self.firsts.get(depth) or [self.states.get(name, zeros) for name in self._names(depth)]
        return Pass(cell, given, first, self.side.go_backwards)

    def advance(self, outputs: Node, last: list[Node]) -> None:
        if self.side.stateful:
            self.states.update(zip(self._names(len(self.lasts)), last))
        self.x = outputs
        self.lasts.append(last)

    def result(self, steps: Node | None, is_mirrored: bool) -> Node:
        """Outputs come in the order in which they were made, or else in its mirror."""
        y, side = self.x, self.side
        if steps is not None and not self.writer.is_tfjs and (self.firsts or side.stateful):
            # Until its first step, Keras repeats zeros, and not the initial state.
            times = ir.iota(y.shape[0], INT32)[:, None]
            turns = y.shape[0] - 1 - times if side.go_backwards else times
            has_begun = turns >= ir.reduce("min", ir.where(steps, turns, y.shape[0]), 0)
            y = ir.where(ir.expand_dims(has_begun, range(2, y.ndim)), y, 0)
        if not side.return_sequences:
            return self._in_layout(y[0 if side.go_backwards else -1], 1)
        return self._in_layout(ir.moveaxis(ir.flip(y, 0) if side.go_backwards != is_mirrored else y, 0, 1), 2)

    def last_state(self) -> list[Node]:
        return [self._in_layout(x, 1) for depth in self._in_order(range(len(self.cells))) for x in self.lasts[depth]]

    def _names(self, depth: int) -> list[str]:
        return [f"{self.side.name} state {depth}.{number}" for number in range(self.cells[depth].variables)]

    def _in_order(self, depths: range) -> range:
        """TensorFlow.js lists the last cell's state first."""
        return depths[::-1] if self.writer.is_tfjs else depths

    def _in_layout(self, x: Node, axis: int) -> Node:
        return ir.moveaxis(x, -1, axis) if self.is_channels_first else x
