"""Graph + Target + choices -> Plan. No device is involved."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from anygpu import kernels, passes, plan
from anygpu.compiler.fusion import schedule
from anygpu.compiler.memory import assign_slots, byte_size
from anygpu.compiler.weights import weight_data, weight_key
from anygpu.dtypes import Array, DType, packed
from anygpu.errors import UnsupportedError, quoted
from anygpu.expr import Dim, Guards, Shape
from anygpu.ir import Graph, Node
from anygpu.kernels import Candidate, Group
from anygpu.operations import Tensor
from anygpu.plan import to_size
from anygpu.shader import Launch
from anygpu.target import Target

Chooser = Callable[[Node, Sequence[Candidate]], Candidate]

_NAMED_IN_HEADER = 12


@dataclass(frozen=True)
class Signature:
    """The inputs that a graph was traced for, and what the trace assumed about their symbols."""

    inputs: dict[str, tuple[Shape, DType]]
    guards: Guards


@dataclass(frozen=True)
class Compiled:
    """`weights` gives each key's data on request, since a later plan finds most of them uploaded already."""

    plan: plan.Plan
    weights: dict[str, Callable[[], Array]]


def first_candidate(node: Node, candidates: Sequence[Candidate]) -> Candidate:
    return candidates[0]


def compile_graph(
    graph: Graph[Tensor], signature: Signature, target: Target, choose: Chooser = first_candidate, half: bool = False
) -> Compiled:
    graph = passes.lower(passes.optimise(graph), lambda node: kernels.has_kernel(node, target))
    if half:
        graph = passes.halve_weights(graph)
    order = schedule(graph.outputs.values(), target)
    checks: list[tuple[Node, Dim]] = []
    launches: list[tuple[Launch, str, tuple[str, ...]]] = []
    for group in order.groups:
        candidate, sources = choose(group.root, kernels.candidates(group, target)), _sources(group)
        for launch in candidate.build(kernels.Task(group, checks)):
            if len(launch.reads + launch.writes) + launch.checks_indices > target.storage_buffers:
                raise UnsupportedError(
                    f"{_label(group.root)} needs more than {target.storage_buffers} buffers at once."
                )
            launches.append((launch, candidate.name, sources))

    def holder(key: Hashable) -> Node:
        node = cast(Node, key)
        return order.aliases.get(node, node)

    touched = [[holder(storage.key) for storage in launch.reads + launch.writes] for launch, _, _ in launches]
    results = {name: holder(node) for name, node in graph.outputs.items()}
    buffers = _Buffers(touched, list(results.values()), len(checks))
    shaders, numbers = _shaders(launches)
    steps = [
        plan.Dispatch(
            numbers[launch.code],
            tuple(map(buffers.number, nodes[: len(launch.reads)])),
            (*map(buffers.number, nodes[len(launch.reads) :]), *[buffers.status] * launch.checks_indices),
            launch.symbols,
            to_size(launch.workgroups),
            name,
            sources,
        )
        for (launch, name, sources), nodes in zip(launches, touched)
    ]
    outputs = [buffers.output(name, node, results[name]) for name, node in graph.outputs.items()]
    inputs = [
        _port(name, shape, dtype, packed(dtype), buffers.numbers.get(("input", name)))
        for name, (shape, dtype) in signature.inputs.items()
    ]
    result = plan.Plan(
        tuple(inputs),
        tuple(outputs),
        # Read last, since choosing and building kernels may specialise too.
        tuple(plan.Guard(to_size(size), relation) for size, relation in signature.guards.assumed),
        tuple(buffers.buffers),
        shaders,
        tuple(steps),
        tuple(plan.IndexCheck(_label(node), to_size(size)) for node, size in checks),
    )
    return Compiled(result, buffers.weights)


class _Buffers:
    """Numbers a plan's buffers as they are first used."""

    def __init__(self, touched: list[list[Node]], kept: list[Node], checks: int) -> None:
        computed = [[node for node in nodes if not node.is_constant and node.op != "input"] for nodes in touched]
        self._slots = assign_slots(computed, kept)
        self.buffers: list[plan.Buffer] = []
        self.numbers: dict[Hashable, int] = {}
        self.weights: dict[str, Callable[[], Array]] = {}
        self.status = self._add("status", plan.Buffer("status", "status", 16 * -(-checks // 2))) if checks else -1

    def output(self, name: str, node: Node, holder: Node) -> plan.Port:
        if not node.is_constant:
            return _port(name, node.shape, node.dtype, kernels.stored_dtype(node), self.number(holder))
        # No shader reads this copy, so it keeps all 64 bits.
        return _port(name, node.shape, node.dtype, node.dtype, self._weight(node, node.dtype) if node.size else None)

    def number(self, node: Node) -> int:
        stored = kernels.stored_dtype(node)
        if node.is_constant:
            return self._weight(node, stored)
        if node.op == "input":
            name, size = node.attrs["name"], to_size(byte_size(node, stored))
            return self._add(("input", name), plan.Buffer("input", f"input {quoted(name)}", size))
        slot = self._slots[node]
        if slot not in self.numbers:
            self._add(slot, plan.Buffer("activation", f"the result of {_label(slot.largest)}", to_size(slot.bytes)))
        return self.numbers[slot]

    def _weight(self, node: Node, stored: DType) -> int:
        key = f"{weight_key(node)}.{stored}"
        self.weights[key] = functools.partial(weight_data, node, stored)
        return self._add(key, plan.Buffer("weight", key, to_size(byte_size(node, stored))))

    def _add(self, key: Hashable, buffer: plan.Buffer) -> int:
        if key not in self.numbers:
            self.numbers[key] = len(self.buffers)
            self.buffers.append(buffer)
        return self.numbers[key]


def _port(name: str, shape: Shape, dtype: DType, stored: DType, buffer: int | None) -> plan.Port:
    return plan.Port(name, dtype.name, stored.name, tuple(map(to_size, shape)), buffer)


def _label(node: Node) -> str:
    return f"node {quoted(node.sources[-1])}" if node.sources else f"a {node.op}"


def _sources(group: Group) -> tuple[str, ...]:
    nodes = {*group.inlined, *group.epilogue, *([group.root] if group.is_heavy else [])}
    ordered = [*sorted(nodes, key=lambda node: node.serial), group.destination]
    return tuple(dict.fromkeys(name for node in ordered for name in node.sources or ()))


def _shaders(launches: list[tuple[Launch, str, tuple[str, ...]]]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Each distinct shader once, under a header that names its kernel and the nodes that it serves."""
    served: defaultdict[str, dict[str, None]] = defaultdict(dict)
    kernel: dict[str, str] = {}
    for launch, name, sources in launches:
        served[launch.code].update(dict.fromkeys(sources))
        kernel[launch.code] = name
    texts = []
    for code, names in served.items():
        # JSON escapes every character that could end a comment.
        lines = [kernel[code], *(f"node {json.dumps(name)}" for name in list(names)[:_NAMED_IN_HEADER])]
        if len(names) > _NAMED_IN_HEADER:
            lines.append(f"and {len(names) - _NAMED_IN_HEADER} more nodes")
        texts.append("".join(f"// {line}\n" for line in lines) + "\n" + code)
    return tuple(texts), {code: number for number, code in enumerate(served)}
