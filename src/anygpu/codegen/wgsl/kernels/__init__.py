"""The kernels, one family a file. Given a node, a family offers candidates."""

import dataclasses
import heapq
import operator

from anygpu.codegen.peaks import WORKGROUP_BYTES
from anygpu.codegen.target import Target
from anygpu.codegen.task import Checks, Group, Task, stored_dtype
from anygpu.codegen.terms import TERMS
from anygpu.codegen.wgsl.kernels import pointwise, separable, serial
from anygpu.codegen.wgsl.kernels.registry import FAMILIES, HALF_FAMILIES, MAY_DECLINE, Candidate
from anygpu.graph import Node
from anygpu.graph.dtypes import FLOAT16, is_wide
from anygpu.support.families import import_families

import_families(__name__)

# Microseconds that a dispatch less is worth, since the host has to record each.
_DISPATCH_MARGIN = 1.0


def candidates(group: Group, target: Target) -> list[Candidate]:
    """The ways to compute a group, likely fastest first."""
    root, kind = group.root, type(group.root.primitive)
    if not group.is_heavy:
        return pointwise.pointwise(root, target)
    if group.gathering:
        target = dataclasses.replace(target, workgroup_bytes=target.workgroup_bytes - WORKGROUP_BYTES)
    if group.depthwise is not None:
        return separable.separable(group, target)
    plain = (serial.serial if is_wide(root.dtype) and kind in TERMS else FAMILIES[kind])(root, target)
    if not (group.may_round and target.matrix_shape()):
        return plain
    return list(heapq.merge(plain, HALF_FAMILIES[kind](group, target), key=operator.attrgetter("cost")))


def is_faster_joined(first: Group, second: Group, target: Target) -> bool:
    """Whether a depthwise convolution is best computed inside the product that reads it."""
    # Barriers are slow in software, and FXC takes long over workgroup memory.
    if target.is_software or target.compiles_with_fxc or not separable.can_join(first.root, second.root):
        return False
    halved = dataclasses.replace(second, may_round=second.root.inputs[1].dtype == FLOAT16)
    joined = dataclasses.replace(second, inlined=first.computed, depthwise=first.root)
    *apart, together = (candidates(group, target)[0].cost for group in (first, halved, joined))
    return together < sum(apart) + _DISPATCH_MARGIN


def has_kernel(node: Node, target: Target) -> bool:
    """A composite that has none for this shape and target runs as its decomposition."""
    if (kind := type(node.primitive)) in MAY_DECLINE and not is_wide(node.dtype):
        return bool(FAMILIES[kind](node, target))
    return node.primitive.is_light or kind in FAMILIES


__all__ = [
    "TERMS",
    "Candidate",
    "Checks",
    "Group",
    "Task",
    "candidates",
    "has_kernel",
    "is_faster_joined",
    "stored_dtype",
]
