"""An expression as a source, which the engines run as they would a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anygpu.api.tensors.expression import Call, Leaf, Operation, Value
from anygpu.frontends import Source
from anygpu.graph import Node
from anygpu.graph.ir.noise import first_noise
from anygpu.runtime.engine.stateful import Noise


@dataclass(frozen=True)
class Draw:
    """The state that one call of a model with random operators reads. It is number `turn` of that model's `calls`."""

    name: str
    noise: Noise
    turn: int
    calls: int


@dataclass(unsafe_hash=True)
class Program(Source):
    """Holds no sizes and no inputs' data, so it equals every other program of its structure.

    Each step has an operation, and the numbers of its operands among the leaves and the results so far.
    """

    leaves: tuple[Leaf, ...] = ()
    steps: tuple[tuple[Operation, tuple[int, ...]], ...] = ()
    results: tuple[int, ...] = ()
    draws: tuple[Draw, ...] = ()

    @classmethod
    def of(
        cls, leaves: Mapping[Value, Leaf], calls: Sequence[Call], roots: Sequence[Value], draws: tuple[Draw, ...] = ()
    ) -> Program:
        numbers: dict[Value | Call, int] = {value: number for number, value in enumerate(leaves)}
        count = len(leaves)

        def number_of(value: Value) -> int:
            return numbers[value] if value.call is None else numbers[value.call] + value.position

        steps = []
        for call in calls:
            steps.append((call.operation, tuple(map(number_of, call.operands))))
            numbers[call] = count
            count += len(call.results)
        state = {draw.name: first_noise(draw.turn, number) for number, draw in enumerate(draws)}
        return cls(tuple(leaves.values()), tuple(steps), tuple(map(number_of, roots)), draws, state=state)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(f"result {number}" for number in range(len(self.results)))

    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        nodes = [leaf.build(inputs) for leaf in self.leaves]
        for operation, operands in self.steps:
            nodes += operation.build([nodes[number] for number in operands])
        state = {draw.name: inputs[draw.name] + draw.calls for draw in self.draws}
        return {name: nodes[number] for name, number in zip(self.output_names, self.results)} | state
