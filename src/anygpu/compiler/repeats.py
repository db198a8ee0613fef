"""Writes a kernel once for all groups that differ only in which tensors they read, as a model's layers do."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from anygpu.codegen.inline import is_literal
from anygpu.codegen.task import Task, Watch, stored_dtype
from anygpu.codegen.wgsl import Launch, Storage
from anygpu.codegen.wgsl.kernels import Candidate, Group
from anygpu.graph import Node, ancestors, ir
from anygpu.graph.expr import Expr


class Form(NamedTuple):
    """Groups with equal keys get the same shaders. Their `nodes` correspond one to one."""

    key: Hashable
    nodes: list[Node]


def form_of(group: Group) -> Form:
    """The key has all that a kernel can see of a group, and nothing of the values of the tensors that it loads."""
    computed, numbers, parts = group.computed, dict[Node, int](), list[Hashable]()
    nodes = list(dict.fromkeys([group.root, *group.epilogue, group.destination]))
    numbers.update(zip(nodes, range(len(nodes))))
    for node in nodes:
        part = [type(node.primitive), _plain(node.shape), node.dtype, stored_dtype(node), node.is_constant]
        part += [node in group.halved, node in group.inlined]
        if node in computed or is_literal(node) or node.is_a(ir.Unpack):
            for operand in node.inputs:
                if numbers.setdefault(operand, len(nodes)) == len(nodes):
                    nodes.append(operand)
            part += [_plain(tuple(vars(node.primitive).values())), tuple(map(numbers.__getitem__, node.inputs))]
        elif not node.is_constant:
            part[0] = None
        parts.append(tuple(part))
    slices = [watch.part for watch in group.halved.get(group.destination, ())]
    watched = tuple(x and _plain((x.shape, x.inputs[0].shape, *vars(x.primitive).values())) for x in slices)
    settings = group.is_heavy, group.may_round, len(group.epilogue), numbers[group.destination], _plain(group.offsets)
    return Form((tuple(parts), watched, settings), nodes)


def _plain(value: Any) -> Hashable:
    """Comparing symbolic sizes would record guards, and floats would take 0 for -0."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, np.ndarray):
        return _plain(tuple(value.flat)) if value.dtype == object else value.tobytes()
    if isinstance(value, Expr):
        return "expr", value.serial
    return repr(value) if value is None or isinstance(value, int | float | str) else id(value)


class Written(NamedTuple):
    """A kernel as it was written for one group."""

    form: Form
    candidate: Candidate
    launches: list[Launch]
    task: Task

    @property
    def is_repeatable(self) -> bool:
        """A weight that was folded from the group's own shows no longer how it was made."""
        own = set(self.form.nodes)
        derived = ancestors((node for node in _bound(self.launches) if node.is_constant), stop=own.__contains__)
        return not self.task.is_particular and all(node.inputs or node in own for node in derived)

    def repeated(self, form: Form, task: Task) -> list[Launch]:
        """The same launches on another group's tensors, with its own scratch memory and range checks."""
        nodes = dict(zip(self.form.nodes, form.nodes))
        for node in ancestors(_bound(self.launches), stop=set(nodes).__contains__):
            if node not in nodes:
                nodes[node] = Node(
                    node.primitive, map(nodes.__getitem__, node.inputs), node.shape, node.dtype, node.is_constant
                )
                nodes[node].sources = None if node.is_constant else task.node.sources
        watches = dict[Watch, Watch](zip(self.task.watches, task.watches))
        checks: dict[str | int, int] = {
            number: task.range_check(None, watches[watch]) if place is None else task.check_operand(place)
            for (place, watch), number in self.task.range_checks.items()
        }

        def moved(storages: Sequence[Storage]) -> tuple[Storage, ...]:
            return tuple(Storage(nodes[cast(Node, x.key)], x.shape, x.dtype, x.stored) for x in storages)

        return [
            dataclasses.replace(
                launch,
                reads=moved(launch.reads),
                writes=moved(launch.writes),
                symbols=tuple(checks.get(symbol, symbol) for symbol in launch.symbols),
            )
            for launch in self.launches
        ]


def _bound(launches: Sequence[Launch]) -> list[Node]:
    return [cast(Node, storage.key) for launch in launches for storage in launch.reads + launch.writes]
