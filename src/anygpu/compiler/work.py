"""Describes what each dispatch does, for profiles."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from anygpu import plan
from anygpu.codegen.wgsl import Launch, Storage
from anygpu.codegen.wgsl.kernels import Group
from anygpu.graph import Node
from anygpu.graph.expr import Dim, minimum, product, typical
from anygpu.plan import to_size

_OPERATORS = {
    "matmul": "MatMul",
    "conv": "Conv",
    "conv_transpose": "ConvTranspose",
    "normalize": "Norm",
    "arg_reduce": "ArgReduce",
    "argsort": "TopK",
    "suppress": "NonMaxSuppression",
}
# A light kernel is named after the first of these that it has.
_LIGHT_OPERATORS = ("sample", "rotation", "gather", "elementwise", "transpose", "concat", "pad", "slice", "cast")
# These read only as many elements of their first input as they give.
_SPARSE = ("gather", "slice")
# Roughly what an element of a light node costs. Reshapes and the like cost nothing.
_LIGHT_COSTS = {"sample": 32, "rotation": 16, "gather": 16, "elementwise": 2, "transpose": 1, "concat": 1, "pad": 1}


def describe(group: Group, launches: Sequence[Launch]) -> list[plan.Work]:
    """The arithmetic counts for the first launch. Later ones only join its results."""
    members = {*group.inlined, *group.epilogue, group.root}
    flops = sum(map(_flops, members if group.is_heavy else group.inlined))

    def traffic(storage: Storage) -> Dim:
        node = cast(Node, storage.key)
        size, readers = node.size, [member for member in members if node in member.inputs]
        if node is group.destination and group.offsets is not None:
            size = group.root.size
        elif readers and all(reader.op in _SPARSE and reader.inputs[0] is node for reader in readers):
            size = minimum(size, sum(reader.size for reader in readers))
        return size * storage.stored.itemsize

    return [
        plan.Work(
            _operator(group),
            _principal(group),
            inputs=tuple(tuple(map(to_size, x.shape)) for x in launch.reads),
            outputs=(tuple(map(to_size, group.destination.shape)),),
            flops=to_size(0 if part else flops),
            bytes=to_size(sum(map(traffic, launch.reads + launch.writes))),
            part=(part + 1, len(launches)),
            unfused=group.unfused,
        )
        for part, launch in enumerate(launches)
    ]


def _principal(group: Group) -> str:
    """The source of the heavy node, or else the one whose nodes cost the most."""
    if group.is_heavy and group.root.principal:
        return group.root.principal
    costs: Counter[str] = Counter()
    # Of equals, the last one wins.
    for node in sorted({*group.inlined, group.destination}, key=lambda node: -node.serial):
        if node.principal:
            costs[node.principal] += _LIGHT_COSTS.get(node.op, 0) * typical(node.size)
    return max(costs, key=costs.__getitem__, default="")


def _operator(group: Group) -> str:
    present = {node.op for node in group.inlined}
    op = group.root.op if group.is_heavy else next((op for op in _LIGHT_OPERATORS if op in present), "copy")
    return _OPERATORS.get(op, op.capitalize())


def _flops(node: Node) -> Dim:
    """What the definition takes, with a multiply-add as two and any scalar function as one."""
    match node.op:
        case "matmul":
            return 2 * node.size * node.inputs[0].shape[-1]
        case "conv":
            return 2 * node.size * product(node.inputs[1].shape[:-1])
        case "conv_transpose":
            return 2 * product(node.inputs[0].shape[:-1]) * node.inputs[1].size
        case "attention":
            key, value = node.inputs[1:3]
            return 2 * product(node.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        case "recurrent":
            return 2 * node.inputs[0].size * node.shape[-1]
        case "pool":
            return node.size * product(node.attrs["taps"])
        case "softmax" | "normalize":
            return 5 * node.size
        case "reduce" | "arg_reduce" | "scan":
            return node.inputs[0].size
        case "elementwise":
            return node.size
    return 0
