"""Each family of kernels registers itself here for its primitives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from anygpu.codegen.target import Target
from anygpu.codegen.task import Group, Task
from anygpu.codegen.wgsl import Launch
from anygpu.graph import Node, Primitive
from anygpu.graph.expr import typical


@dataclass(frozen=True)
class Candidate:
    """One way to compute a node. A family lists its candidates with the likely fastest first.

    `cost` is an estimate in microseconds, as `Target.width` explains. The lists of several families are merged by it.
    """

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


# These run on matrix units. They see the whole group, as their time depends on how the operands are stored.
HalfFamily = Callable[[Group, Target], list[Candidate]]
HALF_FAMILIES: dict[type[Primitive], HalfFamily] = {}


def half_kernel(primitive: type[Primitive]) -> Callable[[HalfFamily], HalfFamily]:
    return lambda family: HALF_FAMILIES.setdefault(primitive, family)


def plain_cost(node: Node, target: Target, teraflops: float) -> float:
    """For a kernel that computes at this rate on the fitted card, and moves each tensor once."""
    moved = 4 * sum(typical(x.size) for x in (node, *node.inputs))
    computing = typical(node.primitive.flops(node)) / (teraflops * 1e6 * target.width)
    return 3 + math.hypot(computing, moved / (3e6 * target.bandwidth))
