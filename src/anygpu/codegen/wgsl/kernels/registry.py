"""Each family of kernels registers itself here for its primitives."""

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch
from anygpu.graph import Node, Primitive


@dataclass(frozen=True)
class Candidate:
    """One way to compute a node. A family lists its candidates with the likely fastest first."""

    name: str
    build: Callable[[Task], list[Launch]]
    cost: float = 0


Family = Callable[[Node, Target], list[Candidate]]
FAMILIES: dict[type[Primitive], Family] = {}
# The composites whose family can come up with no candidate.
MAY_DECLINE: set[type[Primitive]] = set()


def kernel(*primitives: type[Primitive], may_decline: bool = False) -> Callable[[Family], Family]:
    def register(family: Family) -> Family:
        FAMILIES.update(dict.fromkeys(primitives, family))
        MAY_DECLINE.update(primitives if may_decline else ())
        return family

    return register
