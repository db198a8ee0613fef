"""Numbers that a shader takes in its uniform and not as literals, so that alike groups can share it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from anygpu.graph import Node
from anygpu.graph.expr import Dim, Expr, Shape


class Argument(str):
    """The name of an integer that each dispatch gives its own value."""

    __slots__ = ()


@dataclass(frozen=True)
class Arguments:
    """What stands in for a group's own numbers.

    `operands` has elementwise nodes' scalars by their place, `starts` has slices' by their axis, and `offsets` has the
    place in a concatenation by its axis. The numbers of index checks are arguments too if it `has_checks`.
    """

    operands: Mapping[Node, Mapping[int, Expr]] = field(default_factory=dict)
    starts: Mapping[Node, Mapping[int, Dim]] = field(default_factory=dict)
    offsets: Mapping[int, Dim] = field(default_factory=dict)
    has_checks: bool = False


NO_ARGUMENTS = Arguments()


def substituted(position: Shape, arguments: Mapping[int, Dim]) -> Shape:
    return tuple(arguments.get(axis, own) for axis, own in enumerate(position))
