"""Graph + Target + choices -> Plan. No device is involved."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anygpu import plan
from anygpu.codegen.target import Target
from anygpu.codegen.task import Watched, names_of
from anygpu.codegen.wgsl import Launch, kernels
from anygpu.codegen.wgsl.kernels import Candidate, Group
from anygpu.compiler import passes
from anygpu.compiler.forms import Family, Form, form_of
from anygpu.compiler.fusion import Schedule, schedule
from anygpu.compiler.limits import binding_limit, overflows, require_bindable, stored_by
from anygpu.compiler.memory import Slot, assign_slots
from anygpu.compiler.repeats import Use, Written, nodes_of
from anygpu.compiler.rounding import allow_rounding
from anygpu.compiler.tables import Buffers, Shaders, label, port
from anygpu.errors import OversizeError, UnsupportedError
from anygpu.graph import Body, Graph, Node, ancestors, inherit, ir, tracing
from anygpu.graph.dtypes import INT32, INT32_MIN, Array, DType, is_wide, packed
from anygpu.graph.expr import Expr, Guards, Int, Shape, example, forget, walk
from anygpu.graph.names import ShardName
from anygpu.graph.precision import FULL, Precision
from anygpu.graph.primitives.emit import keeping_recipes
from anygpu.plan import to_size
from anygpu.plan.pacing import paced

Chooser = Callable[[Node, Sequence[Candidate]], Candidate]
# Is told of each shader as soon as it is written, so that a driver can start on it.
Announcer = Callable[[str, plan.Layout], object]
# The tensors that each of a kernel's steps touches, and what makes it once those have buffers.
Steps = list[tuple[list[Node], Callable[[], list[plan.Step]]]]
_Shards = list[tuple[passes.Region, Node]]

# Where a kernel's scratch memory or padded weights overflow a binding, shards are made this many times smaller.
_MOST_HEADROOM = 8


@dataclass(frozen=True)
class Signature:
    """The inputs that a graph was traced for, what the trace assumed of its symbols, and what it reads back.

    `stored` names the inputs that are on the GPU already, with the dtype that they have there.
    """

    inputs: dict[str, tuple[Shape, DType]]
    guards: Guards
    reads: dict[Node, ir.Read] = field(default_factory=dict)
    stored: dict[str, DType] = field(default_factory=dict)

    def examples(self) -> dict[str, int]:
        """The symbols' values in the run that was traced."""
        shapes = [shape for shape, _ in self.inputs.values()] + [read.words for read in self.reads.values()]
        return {size.payload.name: example(size) for shape in shapes for size in shape if isinstance(size, Int)}


class Shard(NamedTuple):
    """A part of an input or an output that is larger than a binding."""

    port: plan.Port
    region: passes.Region


@dataclass(frozen=True)
class Compiled:
    """`weights` gives each key's data on request, since a later plan finds most of them uploaded already.

    An input or an output that has shards has no buffer in the plan's own port.
    """

    plan: plan.Plan
    weights: dict[str, Callable[[], Array]]
    groups: list[Group]
    input_shards: dict[str, list[Shard]] = field(default_factory=dict)
    output_shards: dict[str, list[Shard]] = field(default_factory=dict)


def first_candidate(node: Node, candidates: Sequence[Candidate]) -> Candidate:
    return candidates[0]


def compile_graph(
    graph: Graph,
    signature: Signature,
    target: Target,
    choose: Chooser = first_candidate,
    precision: Precision = FULL,
    announce: Announcer = lambda code, layout: None,
) -> Compiled:
    headroom = 1
    while True:
        try:
            return assembled(graph, signature, Assembler(target, choose, precision, announce, headroom))
        except _ScratchError as error:
            if (headroom := 2 * headroom) > _MOST_HEADROOM:
                raise OversizeError(str(error)) from None


class _ScratchError(OversizeError):
    """The graph's tensors fit, but not those that a kernel adds."""


def assembled(graph: Graph, signature: Signature, assembler: "Assembler") -> Compiled:
    # What is read back comes first, so that it is scheduled before any kernel whose size it decides.
    read = [_as_read(node, len(words)) for node, (words, _) in signature.reads.items()]
    # State has an input's name, and must be stored as that input is.
    free = [place for place, name in enumerate(graph.outputs, len(read)) if name not in signature.inputs]
    try:
        steps, results = assembler.block([*read, *graph.outputs.values()], len(read), may_cut_outputs=True, free=free)
    finally:
        forget()
    buffers = assembler.buffers
    outputs, output_shards = [], {}
    for (name, whole), shards in zip(graph.outputs.items(), results[len(read) :]):
        if len(shards) == 1:
            outputs.append(replace(buffers.output(name, shards[0][1]), dtype=whole.dtype.name))
            continue
        outputs.append(port(name, whole.shape, whole.dtype, packed(whole.dtype), None))
        names = [ShardName(f"shard {number} of {name}") for number in range(len(shards))]
        output_shards[name] = [Shard(buffers.output(own, x), where) for own, (where, x) in zip(names, shards)]
    input_shards: dict[str, list[Shard]] = {}
    for node, (name, region) in assembler.input_shards.items():
        if ("input", own := ir.Input.of(node).port) in buffers.numbers:
            input_shards.setdefault(name, []).append(Shard(buffers.output(own, node), region))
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
    compiled = assembler.finish(inputs, outputs, early, steps)
    return replace(compiled, input_shards=input_shards, output_shards=output_shards)


def _as_read(x: Node, words: int) -> Node:
    """A tensor in the form that `ir.Read` describes."""
    if not is_wide(x.dtype) or words > x.size:
        return ir.stored(x)
    short = ir.cast(x, INT32)
    inherit([result := ir.stored(ir.where(ir.equal(short, x), short, INT32_MIN))], x)
    return result


def compile_group(group: Group, candidate: Candidate, target: Target, announce: Announcer) -> Compiled:
    """One kernel alone, with no guards. The tensors that it reads become inputs, and what it writes is "result"."""
    assembler = Assembler(target, lambda node, candidates: candidate, FULL, announce)
    try:
        assembler.expect([group])
        launches = assembler.kernel(group, may_substitute=False)
    finally:
        forget()
    buffers = assembler.buffers
    touched = dict.fromkeys(node for nodes, _ in launches for node in nodes if not node.is_constant)
    buffers.slots = {node: Slot(buffers.size(node), node) for node in touched}
    steps = [step for _, make in launches for step in make()]
    read = [node for node in touched if not node.is_a(ir.Scratch) and node not in group.destinations]
    inputs = [buffers.output(str(node.serial), node) for node in read]
    compiled = assembler.finish(inputs, [buffers.output("result", group.destination)], (), steps)
    # Synthetic inputs say nothing of a tensor's range.
    checks = tuple(replace(x, products=()) if isinstance(x, plan.RangeCheck) else x for x in compiled.plan.checks)
    return replace(compiled, plan=replace(compiled.plan, checks=checks))


def _guards(signature: Signature) -> list[tuple[plan.Guard, ...]]:
    """The guards that the inputs' sizes settle, and then those that each read does."""
    bound_by = {
        word: i for i, read in enumerate(signature.reads.values(), 1) for word in read.words if isinstance(word, Int)
    }
    stages: list[list[plan.Guard]] = [[] for _ in range(len(signature.reads) + 1)]
    for (size, relation), source in signature.guards.assumed.items():
        stage = max(bound_by.get(part, 0) for part in walk([size]) if isinstance(part, Int))
        stages[stage].append(plan.Guard(to_size(size), relation, source))
    return list(map(tuple, stages))


class Assembler:
    def __init__(
        self, target: Target, choose: Chooser, precision: Precision, announce: Announcer, headroom: int = 1
    ) -> None:
        self._target, self._choose, self._precision, self._announce = target, choose, precision, announce
        self._headroom = headroom
        self.input_shards: dict[Node, tuple[str, passes.Region]] = {}
        self.buffers, self.shaders = Buffers(), Shaders()
        self.checks: kernels.Checks = {}
        self._groups: list[Group] = []
        self._families: dict[Hashable, Family] = {}
        self._forms: dict[Group, tuple[Form, Family]] = {}
        self._written: dict[tuple[Family, Hashable], Written] = {}

    def finish(
        self, inputs: list[plan.Port], outputs: list[plan.Port], guards: tuple[plan.Guard, ...], steps: list[plan.Step]
    ) -> Compiled:
        checks: tuple[plan.Check | plan.RangeCheck, ...] = ()
        # A check may have been simplified away, and all of them if no shader binds the status.
        if "status" in self.buffers.numbers:
            self.buffers.status(len(self.checks))
            checks = tuple(map(_described, self.checks))
        templates = tuple(self.shaders.templates.values())
        tables = tuple(self.buffers.buffers), self.shaders.texts()
        result = plan.Plan(tuple(inputs), tuple(outputs), guards, *tables, tuple(steps), checks, templates)
        if self._target.paced_for is not None:
            result = paced(result, self._target.paced_for)
        return Compiled(result, self.buffers.weights, self._groups)

    def block(
        self, outputs: Sequence[Node], reads: int = 0, may_cut_outputs: bool = False, free: Collection[int] = ()
    ) -> tuple[list[plan.Step], list[_Shards]]:
        """The steps that compute the outputs, and the shards that then hold each. The first `reads` are read back.

        The 64-bit integers among the `free` outputs may be stored in 32 bits.
        """
        graph = Graph({str(place): node for place, node in enumerate(outputs)})
        graph = passes.optimise(graph, keeps_blocks=not self._target.is_webgl)
        graph, checks = self.lowered(passes.make_exact(graph, set(map(str, free))))
        shards, order = self._scheduled([*graph.outputs.values(), *checks], not reads, may_cut_outputs)
        del shards[len(outputs) :]
        results: list[Node] = [node for output in shards for _, node in output]
        self.buffers.aliases |= order.aliases
        allow_rounding(order, results, self._target, self._precision)
        controls = {group for group in order.groups if group.is_heavy and group.root.is_a(ir.Control)}
        self.expect(group for group in order.groups if group not in controls)
        picks: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in ancestors(results) if controls else ():
            if node.is_a(ir.Result):
                picks[node.inputs[0]].append(node)

        # Steps are made once their tensors have slots. None marks a read-back.
        touched: list[list[Node] | None] = []
        pending: list[Callable[[], list[plan.Step]]] = []
        unread = results[:reads]
        written: set[Node] = set()
        for group in order.groups:
            is_control = group in controls
            for nodes, make in self._control(group.root, picks[group.root]) if is_control else self.kernel(group):
                holders = map(self.buffers.holder, nodes)
                touched.append(
                    [x for x in holders if not (x.is_constant or x.is_a(ir.Input) or x in self.buffers.slots)]
                )
                pending.append(make)
            written.add(group.destination)
            while unread and unread[0] in written:
                touched.append(None)
                pending.append(self._read(unread.pop(0)))
        self.buffers.slots |= self.slots_for(touched, map(self.buffers.holder, results))
        return [step for make in pending for step in make()], shards

    def lowered(self, graph: Graph) -> tuple[Graph, list[Node]]:
        """The graph in the nodes that have kernels, and any that must run though no output needs them."""
        graph = passes.attend_to_caches(graph, self._has_kernel, self._target.storage_buffers)
        graph = passes.multiply_bytes(graph) if self._target.has_packed_dots else graph
        graph = passes.lower(passes.fuse_vectors(graph), self._has_kernel)
        return passes.halve_weights(graph, self._precision, spares=self._target.matrix_shape() is None), []

    def slots_for(self, steps: Sequence[Sequence[Node] | None], kept: Iterable[Node]) -> dict[Node, Slot]:
        return assign_slots(steps, kept, self.buffers.size)

    def _scheduled(
        self, outputs: list[Node], sizes_known: bool, may_cut_outputs: bool
    ) -> tuple[list[_Shards], Schedule]:
        """The graph is cut only if it has to be."""
        order = schedule(outputs, self._target, sizes_known)
        if self._headroom == 1 and not overflows(order.groups, outputs, self._target):
            return [[((), node)] for node in outputs], order
        cutter = passes.Cutter(outputs, binding_limit(self._target), self._headroom)
        shards: list[_Shards] = [cutter.shards(x) if may_cut_outputs else [((), cutter.joined(x))] for x in outputs]
        self.input_shards |= cutter.input_shards
        order = schedule([node for output in shards for _, node in output], self._target, sizes_known)
        for group in order.groups:
            require_bindable(group.root, stored_by(group), self._target)
        return shards, order

    def _has_kernel(self, node: Node) -> bool:
        return not node.primitive.needs_kernel or node.is_a(ir.Append) or kernels.has_kernel(node, self._target)

    def _read(self, node: Node) -> Callable[[], list[plan.Step]]:
        return lambda: [plan.Read(self.buffers.number(node))]

    def expect(self, groups: Iterable[Group]) -> None:
        """Groups are sorted into families before any is written, so that even the first of many takes arguments."""
        for group in groups:
            form = form_of(group)
            family = self._families.get(form.key) or self._families.setdefault(form.key, Family(form))
            family.add(form)
            self._forms[group] = form, family

    def _built(self, group: Group, may_substitute: bool) -> tuple[Candidate, list[Use]]:
        """The chosen kernel, or else the next whose scratch memory fits in a binding."""
        form, family = self._forms.pop(group)
        variant, values = (family, family.variant(form)), family.values(form)
        if not group.gathering and (written := self._written.get(variant)):
            return written.candidate, written.repeated(group, form, values, self.checks)
        offered = kernels.candidates(group, self._target)
        for candidate in (self._choose(group.root, offered), *(offered if may_substitute else ())):
            with keeping_recipes(form.nodes):
                launches = candidate.build(task := kernels.Task(group, self.checks, family.arguments(form, group)))
            try:
                bound = (node for launch in launches for node in nodes_of([*launch.reads, *launch.writes]))
                require_bindable(group.root, bound, self._target)
            except OversizeError as error:
                problem = str(error)
                continue
            for launch in launches:
                self._offer(launch, group)
            if (new := Written(group, form, candidate, launches, task)).is_repeatable:
                self._written[variant] = new
            return candidate, new.first(values, self.checks)
        raise _ScratchError(problem)

    def _offer(self, launch: Launch, group: Group) -> None:
        layout = plan.Layout(len(launch.reads), len(launch.writes) + launch.checks_indices, bool(launch.symbols))
        if layout.reads + layout.writes > (limit := self._target.storage_buffers):
            raise UnsupportedError(f"{label(group.root)} needs more than {limit} buffers at once.")
        self._announce(launch.code, layout)

    def kernel(self, group: Group, may_substitute: bool = True) -> Steps:
        self._groups.append(group)
        with tracing(group.root.principal):
            (candidate, uses), sources = self._built(group, may_substitute), sources_of(group)

        def deferred(use: Use) -> tuple[list[Node], Callable[[], list[plan.Step]]]:
            launch, reads, writes, symbols, work = use
            self.buffers.stored.update(zip(reads + writes, [x.stored for x in launch.reads + launch.writes]))

            def make() -> list[plan.Step]:
                status = [self.buffers.status(len(self.checks))] if launch.checks_indices else []
                bound = tuple(map(self.buffers.number, reads)), (*map(self.buffers.number, writes), *status)
                shader = self.shaders.number(launch, candidate.name, sources)
                rest = symbols, to_size(launch.workgroups), candidate.name, sources, work
                return [plan.Dispatch(shader, bound[0], bound[1], *rest, features=launch.features)]

            return reads + writes, make

        return list(map(deferred, uses))

    def _control(self, node: Node, picks: list[Node]) -> Steps:
        """A branch or a loop leaves its results in buffers of its own, which for a loop also carry the state."""
        bodies, loop = ir.Control.of(node).bodies, node.primitive if isinstance(node.primitive, ir.Loop) else None
        carried = loop.carried if loop else len(bodies[0].results)
        results = [Node(ir.Scratch(), (), x.shape, x.dtype) for x in bodies[0].results[:carried]]
        if loop and loop.trips is not None:
            results += [Node(ir.Scratch(), (), (loop.trips, *x.shape), x.dtype) for x in bodies[0].results[carried:]]
        self.buffers.aliases |= {pick: results[ir.Result.of(pick).place] for pick in picks}
        number = self.buffers.number

        def filled(values: Sequence[Node]) -> list[plan.Step]:
            pairs = zip(values, results[:carried])
            return [plan.Copy(number(x), number(result), to_size(self.buffers.size(result))) for x, result in pairs]

        def compiled(body: Body, arguments: Sequence[Node]) -> tuple[tuple[plan.Step, ...], list[Node]]:
            self.buffers.aliases.update(zip(body.parameters, arguments))
            steps, shards = self.block(body.results)
            values = [value for ((_, value),) in shards]
            return (*steps, *filled(values)), values[carried:]

        def make() -> list[plan.Step]:
            source = node.sources[-1] if node.sources else node.primitive.name
            if loop is None:
                then, otherwise = (compiled(body, node.inputs[1:])[0] for body in bodies)
                return [plan.If(number(node.inputs[0]), then, otherwise, source)]
            body, rows = compiled(bodies[0], [*results[:carried], *node.inputs[carried:]])
            stacks = tuple(
                plan.Copy(number(row), number(stack), to_size(row.size * kernels.stored_dtype(stack).itemsize))
                for row, stack in zip(rows, results[carried:])
            )
            condition, trips = (number(results[0]), None) if loop.trips is None else (None, to_size(loop.trips))
            return [*filled(node.inputs), plan.Loop(condition, body, source, loop.is_counted, trips, stacks)]

        return [([*node.inputs, *results], make)]


def _described(check: tuple[Node, Expr | None] | Watched) -> plan.Check | plan.RangeCheck:
    if isinstance(check, Watched):
        products, kinds = zip(*map(names_of, check.watch.products))
        return plan.RangeCheck(products, kinds, check.is_lower)
    node, size = check
    return plan.Check(label(node), None if size is None else to_size(size))


def sources_of(group: Group) -> tuple[str, ...]:
    ordered = [*sorted(group.computed, key=lambda node: node.serial), *group.destinations]
    return tuple(dict.fromkeys(name for node in ordered for name in node.sources or ()))
