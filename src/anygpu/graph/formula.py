"""Scalar arithmetic as plain data, so that a node can carry it in its attributes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from anygpu.graph.node import Node, ancestors

T = TypeVar("T")


class Formula(NamedTuple):
    """Values are numbered: the arguments, then the numbers, then each step, which applies a row of the scalar table."""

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
            tuple(node.attrs["value"].item() for node in numbers),
            tuple((node.attrs["function"], tuple(map(place, node.inputs))) for node in steps),
            tuple(map(place, results)),
        )

    def run(self, arguments: Sequence[T], number: Callable[[float], T], apply: Callable[..., T]) -> list[T]:
        values = [*arguments, *map(number, self.numbers)]
        for function, operands in self.steps:
            values.append(apply(function, *(values[operand] for operand in operands)))
        return [values[result] for result in self.results]
