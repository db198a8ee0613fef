"""Writes a kernel once for all groups that differ only in which tensors they read, as a model's layers do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from anygpu import plan
from anygpu.codegen.task import Checks, Group, Task, Watch
from anygpu.codegen.wgsl import Launch, Storage
from anygpu.codegen.wgsl.kernels import Candidate
from anygpu.compiler.forms import Form
from anygpu.compiler.work import describe, for_group
from anygpu.graph import Node, ancestors


class Use(NamedTuple):
    """A launch, with the tensors and the uniform's values of one group."""

    launch: Launch
    reads: list[Node]
    writes: list[Node]
    symbols: tuple[str | int, ...]
    work: plan.Work


class Written:
    """A kernel as it was written for one group."""

    def __init__(self, group: Group, form: Form, candidate: Candidate, launches: list[Launch], task: Task) -> None:
        self.candidate, self._form, self._task = candidate, form, task
        self._uses = [
            Use(launch, nodes_of(launch.reads), nodes_of(launch.writes), launch.symbols, work)
            for launch, work in zip(launches, describe(group, launches))
        ]
        own = set(form.nodes)
        bound = ancestors((x for use in self._uses for x in use.reads + use.writes), stop=own.__contains__)
        # The kernel's scratch memory, and the weights that it has rearranged.
        self._added = [node for node in bound if node not in own]

    @property
    def is_repeatable(self) -> bool:
        """A weight that was folded from the group's own shows no longer how it was made."""
        if self._task.is_particular or any(node.is_constant and not node.inputs for node in self._added):
            return False
        return {node for node, _ in self._task.index_checks}.issubset(self._form.nodes)

    def first(self, arguments: Mapping[str | int, int], checks: Checks) -> list[Use]:
        values = dict(arguments)
        values.update((name, checks[key]) for key, name in self._task.index_checks.items())
        return [use._replace(symbols=tuple(values.get(x, x) for x in use.symbols)) for use in self._uses]

    def repeated(self, group: Group, form: Form, arguments: Mapping[str | int, int], checks: Checks) -> list[Use]:
        """The same launches on another group's tensors, with its own scratch memory and checks."""
        nodes, values = dict(zip(self._form.nodes, form.nodes)), dict(arguments)
        for node in self._added:
            inputs = map(nodes.__getitem__, node.inputs)
            nodes[node] = Node(node.primitive, inputs, node.shape, node.dtype, node.is_constant)
            nodes[node].sources = None if node.is_constant else group.root.sources
        for (node, size), name in self._task.index_checks.items():
            values[name] = checks.setdefault((nodes[node], size), len(checks))
        if self._task.range_checks:
            task = Task(group, checks)
            watches = dict[Watch, Watch](zip(self._task.watches, task.watches))
            for (place, watch), number in self._task.range_checks.items():
                values[number] = task.range_check(None, watches[watch]) if place is None else task.check_operand(place)
        return [
            Use(
                launch,
                [nodes[x] for x in reads],
                [nodes[x] for x in writes],
                tuple(map(values.get, symbols, symbols)),
                for_group(work, group),
            )
            for launch, reads, writes, symbols, work in self._uses
        ]


def nodes_of(storages: Sequence[Storage]) -> list[Node]:
    return [cast(Node, storage.key) for storage in storages]
