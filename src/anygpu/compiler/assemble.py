"""Graph + Target + choices -> Plan. No device is involved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from anygpu import kernels, passes, plan
from anygpu import operations as ops
from anygpu.compiler.fusion import CONTROL, schedule
from anygpu.compiler.memory import Slot, assign_slots, byte_size
from anygpu.compiler.tables import Buffers, Shaders, label, port
from anygpu.compiler.work import describe
from anygpu.dtypes import Array, DType, packed
from anygpu.errors import UnsupportedError
from anygpu.expr import Dim, Guards, Int, Shape, example, forget, walk
from anygpu.ir import Body, Graph, Node
from anygpu.kernels import Candidate, Group
from anygpu.kernels.inline import LIGHT
from anygpu.operations import Tensor
from anygpu.plan import to_size
from anygpu.shader import Launch, Storage
from anygpu.target import Target

Chooser = Callable[[Node, Sequence[Candidate]], Candidate]
# Is told of each shader as soon as it is written, so that a driver can start on it.
Announcer = Callable[[str, plan.Layout], object]


@dataclass(frozen=True)
class Signature:
    """The inputs that a graph was traced for, what the trace assumed of its symbols, and what it reads back.

    `stored` names the inputs that are on the GPU already, with the dtype that they have there.
    """

    inputs: dict[str, tuple[Shape, DType]]
    guards: Guards
    reads: dict[Node, ops.Read] = field(default_factory=dict)
    stored: dict[str, DType] = field(default_factory=dict)

    def examples(self) -> dict[str, int]:
        """The symbols' values in the run that was traced."""
        shapes = [shape for shape, _ in self.inputs.values()] + [read.words for read in self.reads.values()]
        return {size.payload.name: example(size) for shape in shapes for size in shape if isinstance(size, Int)}


@dataclass(frozen=True)
class Compiled:
    """`weights` gives each key's data on request, since a later plan finds most of them uploaded already."""

    plan: plan.Plan
    weights: dict[str, Callable[[], Array]]
    groups: list[Group]


def first_candidate(node: Node, candidates: Sequence[Candidate]) -> Candidate:
    return candidates[0]


def compile_graph(
    graph: Graph[Tensor],
    signature: Signature,
    target: Target,
    choose: Chooser = first_candidate,
    half: bool = False,
    announce: Announcer = lambda code, layout: None,
) -> Compiled:
    assembler = _Assembler(target, choose, half, announce)
    # What is read back comes first, so that it is scheduled before any kernel whose size it decides.
    read = [ops.stored(cast(Tensor, node)) for node in signature.reads]
    try:
        steps, results = assembler.block([*read, *graph.outputs.values()], len(read))
    finally:
        forget()
    buffers = assembler.buffers
    outputs = [buffers.output(name, node) for name, node in zip(graph.outputs, results[len(read) :])]
    inputs = [
        port(name, shape, dtype, signature.stored.get(name, packed(dtype)), buffers.numbers.get(("input", name)))
        for name, (shape, dtype) in signature.inputs.items()
    ]
    # Guards are gathered last, since choosing and building kernels may specialise too.
    early, *after_reads = _guards(signature)
    expected = iter(zip(signature.reads.values(), after_reads))
    for place, step in enumerate(steps):
        if isinstance(step, plan.Read):
            (words, source), guards = next(expected)
            steps[place] = plan.Read(step.buffer, tuple(map(to_size, words)), guards, source)
    return assembler.finish(inputs, outputs, early, steps)


def compile_group(group: Group, candidate: Candidate, target: Target, announce: Announcer) -> Compiled:
    """One kernel alone, with no guards. The tensors that it reads become inputs, and what it writes is "result"."""
    assembler = _Assembler(target, lambda node, candidates: candidate, False, announce)
    try:
        launches = assembler.kernel(group)
    finally:
        forget()
    buffers = assembler.buffers
    touched = dict.fromkeys(node for nodes, _ in launches for node in nodes if not node.is_constant)
    buffers.slots = {node: Slot(byte_size(node, kernels.stored_dtype(node)), node) for node in touched}
    steps = [step for _, make in launches for step in make()]
    read = [node for node in touched if node.op != "scratch" and node is not group.destination]
    inputs = [buffers.output(str(node.serial), node) for node in read]
    return assembler.finish(inputs, [buffers.output("result", group.destination)], (), steps)


def _guards(signature: Signature) -> list[tuple[plan.Guard, ...]]:
    """The guards that the inputs' sizes settle, and then those that each read does."""
    bound_by = {
        word: i for i, read in enumerate(signature.reads.values(), 1) for word in read.words if isinstance(word, Int)
    }
    stages: list[list[plan.Guard]] = [[] for _ in range(len(signature.reads) + 1)]
    for size, relation in signature.guards.assumed:
        stage = max(bound_by.get(part, 0) for part in walk([size]) if isinstance(part, Int))
        stages[stage].append(plan.Guard(to_size(size), relation))
    return list(map(tuple, stages))


class _Assembler:
    def __init__(self, target: Target, choose: Chooser, half: bool, announce: Announcer) -> None:
        self._target, self._choose, self._half, self._announce = target, choose, half, announce
        self.buffers, self.shaders = Buffers(), Shaders()
        self._heavy_sources: set[str] = set()
        self.checks: list[tuple[Node, Dim]] = []
        self._groups: list[Group] = []

    def finish(
        self, inputs: list[plan.Port], outputs: list[plan.Port], guards: tuple[plan.Guard, ...], steps: list[plan.Step]
    ) -> Compiled:
        checks: tuple[plan.IndexCheck, ...] = ()
        # A check may have been simplified away, and all of them if no shader binds the status.
        if "status" in self.buffers.numbers:
            self.buffers.status(len(self.checks))
            checks = tuple(plan.IndexCheck(label(node), to_size(size)) for node, size in self.checks)
        tables = tuple(self.buffers.buffers), self.shaders.texts()
        result = plan.Plan(tuple(inputs), tuple(outputs), guards, *tables, tuple(steps), checks)
        return Compiled(result, self.buffers.weights, self._groups)

    def block(self, outputs: Sequence[Tensor], reads: int = 0) -> tuple[list[plan.Step], list[Node]]:
        """The steps that compute the outputs, and the nodes that then hold them. The first `reads` are read back."""
        graph = Graph({str(place): node for place, node in enumerate(outputs)})
        self._heavy_sources.update(name for x in graph.nodes() if x.op not in LIGHT for name in x.sources or ())
        graph = passes.optimise(graph)
        graph = passes.lower(graph, self._has_kernel)
        graph = passes.halve_weights(graph) if self._half else graph
        results: list[Node] = list(graph.outputs.values())
        order = schedule(results, self._target, sizes_known=not reads)
        self.buffers.aliases |= order.aliases
        picks = [node for node in graph.nodes() if node.op == "result"]

        # Steps are made once their tensors have slots. None marks a read-back.
        touched: list[list[Node] | None] = []
        pending: list[Callable[[], list[plan.Step]]] = []
        unread = results[:reads]
        written: set[Node] = set()
        for group in order.groups:
            for nodes, make in (
                self._control(group.root, picks) if group.is_heavy and group.root.op in CONTROL else self.kernel(group)
            ):
                holders = map(self.buffers.holder, nodes)
                touched.append(
                    [x for x in holders if not (x.is_constant or x.op == "input" or x in self.buffers.slots)]
                )
                pending.append(make)
            written.add(group.destination)
            while unread and unread[0] in written:
                touched.append(None)
                pending.append(self._read(unread.pop(0)))
        self.buffers.slots |= assign_slots(touched, map(self.buffers.holder, results))
        return [step for make in pending for step in make()], results

    def _has_kernel(self, node: Node) -> bool:
        return node.op in (*CONTROL, "result", "parameter", "copy") or kernels.has_kernel(node, self._target)

    def _read(self, node: Node) -> Callable[[], list[plan.Step]]:
        return lambda: [plan.Read(self.buffers.number(node))]

    def kernel(self, group: Group) -> list[tuple[list[Node], Callable[[], list[plan.Step]]]]:
        self._groups.append(group)
        candidate, sources = self._choose(group.root, kernels.candidates(group, self._target)), _sources(group)

        def deferred(launch: Launch, work: plan.Work) -> tuple[list[Node], Callable[[], list[plan.Step]]]:
            reads, writes = _nodes(launch.reads), _nodes(launch.writes)
            if len(reads + writes) + launch.checks_indices > (limit := self._target.storage_buffers):
                raise UnsupportedError(f"{label(group.root)} needs more than {limit} buffers at once.")
            layout = plan.Layout(len(reads), len(writes) + launch.checks_indices, bool(launch.symbols))
            self._announce(launch.code, layout)

            def make() -> list[plan.Step]:
                status = [self.buffers.status(len(self.checks))] if launch.checks_indices else []
                bound = tuple(map(self.buffers.number, reads)), (*map(self.buffers.number, writes), *status)
                shader = self.shaders.number(launch.code, candidate.name, sources)
                workgroups = to_size(launch.workgroups)
                return [plan.Dispatch(shader, *bound, launch.symbols, workgroups, candidate.name, sources, work)]

            return reads + writes, make

        principal = next((name for name in sources if name in self._heavy_sources), sources[-1] if sources else "")
        launches = candidate.build(kernels.Task(group, self.checks))
        return list(map(deferred, launches, describe(group, principal, launches)))

    def _control(self, node: Node, picks: list[Tensor]) -> list[tuple[list[Node], Callable[[], list[plan.Step]]]]:
        """A branch or a loop leaves its results in buffers of its own, which for a loop also carry the state."""
        bodies: tuple[Body[Tensor], ...] = node.attrs["bodies"]
        results = [Node("scratch", (), x.shape, x.dtype, {}, False) for x in bodies[0].results]
        self.buffers.aliases |= {pick: results[pick.attrs["place"]] for pick in picks if pick.inputs[0] is node}

        def filled(values: Sequence[Node]) -> list[plan.Step]:
            number = self.buffers.number
            sizes = [to_size(byte_size(x, kernels.stored_dtype(x))) for x in results]
            return [
                plan.Copy(number(value), number(result), size) for value, result, size in zip(values, results, sizes)
            ]

        def compiled(body: Body[Tensor], arguments: Sequence[Node]) -> tuple[plan.Step, ...]:
            self.buffers.aliases.update(zip(body.parameters, arguments))
            steps, values = self.block(body.results)
            return (*steps, *filled(values))

        def make() -> list[plan.Step]:
            source = node.sources[-1] if node.sources else node.op
            if node.op == "if":
                then, otherwise = (compiled(body, node.inputs[1:]) for body in bodies)
                return [plan.If(self.buffers.number(node.inputs[0]), then, otherwise, source)]
            body = compiled(bodies[0], [*results, *node.inputs[len(results) :]])
            return [*filled(node.inputs), plan.Loop(self.buffers.number(results[0]), body, source)]

        return [([*node.inputs, *results], make)]


def _nodes(storages: Sequence[Storage]) -> list[Node]:
    return [cast(Node, storage.key) for storage in storages]


def _sources(group: Group) -> tuple[str, ...]:
    nodes = {*group.inlined, *group.epilogue, *([group.root] if group.is_heavy else [])}
    ordered = [*sorted(nodes, key=lambda node: node.serial), group.destination]
    return tuple(dict.fromkeys(name for node in ordered for name in node.sources or ()))
