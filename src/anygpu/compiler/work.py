"""Describes what each dispatch does, for profiles and for estimates of its time."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from anygpu import plan
from anygpu.codegen.wgsl import Launch, Storage
from anygpu.codegen.wgsl.kernels import Group
from anygpu.codegen.wgsl.kernels.registry import HALF_FAMILIES
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import is_wide
from anygpu.graph.expr import Dim, minimum, typical
from anygpu.plan import to_size


def describe(group: Group, launches: Sequence[Launch]) -> list[plan.Work]:
    """The arithmetic counts for the first launch, or the one on matrix units. Others only round or join.

    Launches that repeat in a product are the steps of a recurrent layer, and share its work.
    """
    main = next((part for part, launch in enumerate(launches) if plan.Feature.MATRICES in launch.features), 0)
    members = {*group.computed, group.root}
    flops = sum(node.primitive.flops(node) for node in group.computed)
    repeats = len({launch.code for launch in launches}) < len(launches)
    shares = len(launches) if repeats and group.root.primitive.is_product else 1

    def traffic(storage: Storage) -> Dim:
        node = cast(Node, storage.key)
        size, readers = node.size, [member for member in members if node in member.inputs]
        if parts := [x.result.size for x in group.stores if x.destination is node and x.offsets is not None]:
            size = sum(parts)
        elif readers and all(reader.primitive.is_sparse and reader.inputs[0] is node for reader in readers):
            size = minimum(size, sum(reader.size for reader in readers))
        elif shares > 1 and (node is group.destination or node is group.root.inputs[0]):
            size //= shares
        return size * storage.stored.itemsize

    return [
        plan.Work(
            _operator(group),
            _principal(group),
            inputs=tuple(tuple(map(to_size, x.shape)) for x in launch.reads),
            outputs=tuple(tuple(map(to_size, x.shape)) for x in group.destinations),
            flops=to_size(flops // shares if shares > 1 else flops if part == main else 0),
            bytes=to_size(sum(map(traffic, launch.reads + launch.writes))),
            part=(part + 1, len(launches)),
            unfused=group.unfused,
            slowness=_slowness(group),
        )
        for part, launch in enumerate(launches)
    ]


def for_group(work: plan.Work, group: Group) -> plan.Work:
    """The work of a launch that was described for a group like this one."""
    sizes = work.inputs, work.outputs, work.flops, work.bytes
    return plan.Work(work.operator, _principal(group), *sizes, work.part, group.unfused, work.slowness)


def _slowness(group: Group) -> int:
    """Products come near the best rate. A 64-bit operation takes tens of instructions, and a sorted element more."""
    root = group.root
    if group.is_heavy and root.is_a(ir.Ranking):
        return 256
    if any(is_wide(node.dtype) for node in group.computed):
        return 128
    return 3 if group.is_heavy and (type(root.primitive) in HALF_FAMILIES or root.is_a(ir.ByteProduct)) else 8


def _principal(group: Group) -> str:
    """The source of the heavy node, or else the one whose nodes cost the most."""
    if group.is_heavy and group.root.principal:
        return group.root.principal
    costs: Counter[str] = Counter()
    # Of equals, the last one wins.
    for node in sorted({*group.inlined, group.destination}, key=lambda node: -node.serial):
        if node.principal:
            costs[node.principal] += node.primitive.light_cost * typical(node.size)
    return max(costs, key=costs.__getitem__, default="")


def _operator(group: Group) -> str:
    if group.is_heavy:
        primitive = group.root.primitive
        return (primitive.linear if isinstance(primitive, ir.ByteProduct) else primitive).title
    titles = {node.primitive.prominence: node.primitive.title for node in group.inlined} | {0: ir.Copy.title}
    return titles[max(titles)]
