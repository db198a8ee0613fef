"""The kernels, one family a file. Given a node, a family offers candidates."""

import dataclasses
import heapq
import operator

from anygpu.codegen.peaks import WORKGROUP_BYTES
from anygpu.codegen.target import Target
from anygpu.codegen.task import Checks, Group, Task, stored_dtype
from anygpu.codegen.terms import TERMS
from anygpu.codegen.wgsl.kernels import pointwise, serial
from anygpu.codegen.wgsl.kernels.registry import FAMILIES, HALF_FAMILIES, MAY_DECLINE, Candidate
from anygpu.graph import Node
from anygpu.graph.dtypes import is_wide
from anygpu.support.families import import_families

import_families(__name__)


def candidates(group: Group, target: Target) -> list[Candidate]:
    """The ways to compute a group, likely fastest first."""
    root, kind = group.root, type(group.root.primitive)
    if not group.is_heavy:
        return pointwise.pointwise(root, target)
    if group.gathering:
        target = dataclasses.replace(target, workgroup_bytes=target.workgroup_bytes - WORKGROUP_BYTES)
    plain = (serial.serial if is_wide(root.dtype) and kind in TERMS else FAMILIES[kind])(root, target)
    if not (group.may_round and target.matrix_shape()):
        return plain
    return list(heapq.merge(plain, HALF_FAMILIES[kind](group, target), key=operator.attrgetter("cost")))


def has_kernel(node: Node, target: Target) -> bool:
    """A composite that has none for this shape and target runs as its decomposition."""
    if (kind := type(node.primitive)) in MAY_DECLINE and not is_wide(node.dtype):
        return bool(FAMILIES[kind](node, target))
    return node.primitive.is_light or kind in FAMILIES


__all__ = ["TERMS", "Candidate", "Checks", "Group", "Task", "candidates", "has_kernel", "stored_dtype"]
