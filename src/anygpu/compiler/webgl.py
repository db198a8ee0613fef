"""Graph -> a plan of WebGL draws. It shares all but the kernels and the storage with the plans of WebGPU."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from anygpu import plan
from anygpu.codegen.target import Target
from anygpu.codegen.webgl.kernels import LOOPS, DrawLoop, DrawTask, draw, has_draw
from anygpu.codegen.webgl.texture import LAYERS, WIDEST, Layout
from anygpu.codegen.wgsl import Launch
from anygpu.codegen.wgsl.kernels import Group
from anygpu.compiler import passes
from anygpu.compiler.assemble import Assembler, Compiled, Signature, Steps, assembled, first_candidate, sources_of
from anygpu.compiler.memory import Slot, assign_slots
from anygpu.compiler.repeats import nodes_of
from anygpu.compiler.tables import Buffers, label
from anygpu.compiler.work import describe
from anygpu.errors import UnsupportedError
from anygpu.graph import Graph, Node, ir
from anygpu.graph.dtypes import is_wide
from anygpu.graph.expr import divisible, typical
from anygpu.graph.precision import Precision
from anygpu.plan import to_size, webgl

# Two of a kernel's buffers are for its result and scratch memory, and 16 samplers are granted.
TARGET = Target(storage_buffers=18, binding_bytes=16 * WIDEST**2, is_webgl=True)


def compile_webgl(graph: Graph, signature: Signature, precision: Precision, state: Collection[str]) -> Compiled:
    """Each of `state` must be an input, and an output that is `stored`."""
    assembler = _WebGlAssembler(precision, state)
    compiled = assembled(graph, signature, assembler)
    layouts = assembler.textures.port_layouts
    ports = {
        role: tuple(_folded(port, layouts.get((role, port.name))) for port in getattr(compiled.plan, role))
        for role in ("inputs", "outputs")
    }
    folded = dataclasses.replace(compiled.plan, inputs=ports["inputs"], outputs=ports["outputs"])
    return dataclasses.replace(compiled, plan=folded)


def _is_known(node: Node) -> bool:
    """Whether a node has a kernel, needs none, or is restated for WebGL."""
    is_restated = node.is_a(ir.Ranking, ir.Scan) or node.primitive.writes_anywhere
    return node.primitive.is_light or has_draw(node) or not node.primitive.needs_kernel or is_restated


def _folded(port: plan.Port, layout: Layout | None) -> webgl.FoldedPort:
    return webgl.FoldedPort(**vars(port), folded=tuple(map(to_size, layout.folded)) if layout else (1, 1, 0))


class _Textures(Buffers):
    def __init__(self, state: Collection[str]) -> None:
        super().__init__()
        self._state = state
        self.layouts: dict[Node, Layout] = {}
        self.port_layouts: dict[tuple[str, str], Layout] = {}

    def layout(self, node: Node) -> Layout:
        if (holder := self.holder(node)) not in self.layouts:
            # A picture's pixel gets a texel of its own.
            is_picture = holder.is_a(ir.Input) and holder.ndim == 4 and ir.Input.of(holder).port not in self._state
            is_flat = not (is_picture and isinstance(holder.shape[-1], int) and holder.shape[-1] == 3)
            shape, is_flat = ((*holder.shape, 2), True) if is_wide(holder.dtype) else (holder.shape, is_flat)
            self.layouts[holder] = Layout(shape, is_flat, is_weight=holder.is_constant)
        return self.layouts[holder]

    def number(self, node: Node) -> int:
        number, holder, layout = super().number(node), self.holder(node), self.layout(node)
        if (buffer := self.buffers[number]).role != "weight":
            size = to_size(16 * layout.texels) if holder.is_a(ir.Input) else buffer.bytes
            self.buffers[number] = webgl.Texture(buffer.role, buffer.name, size, layout.width, layout.layers)
        if holder.is_a(ir.Input):
            self.port_layouts["inputs", ir.Input.of(holder).port] = layout
        return number

    def output(self, name: str, node: Node) -> plan.Port:
        self.port_layouts["outputs", name] = self.layout(node)
        return super().output(name, node)


class _WebGlAssembler(Assembler):
    def __init__(self, precision: Precision, state: Collection[str]) -> None:
        super().__init__(TARGET, first_candidate, precision, lambda code, layout: None)
        self.buffers = self.textures = _Textures(state)

    def lowered(self, graph: Graph) -> tuple[Graph, list[Node]]:
        def strangers() -> list[Node]:
            return [node for node in graph.nodes() if not node.is_constant and not _is_known(node)]

        graph = passes.lower(graph, lambda node: True)
        # A decomposition may hold composites in turn.
        while found := strangers():
            for node in found:
                if not node.primitive.is_composite:
                    name = node.primitive.name
                    raise UnsupportedError(f"{label(node)} needs a {name} kernel, which WebGL does not have.")
            graph = passes.lower(graph, _is_known)
        return passes.restate_for_webgl(passes.halve_weights(graph, self._precision))

    def slots_for(self, steps: Sequence[Sequence[Node] | None], kept: Iterable[Node]) -> dict[Node, Slot]:
        """A texture serves only tensors of its width and layers."""
        layout, kept = self.textures.layout, list(kept)

        def kind(node: Node) -> Hashable:
            return layout(node).width, layout(node).layers

        slots: dict[Node, Slot] = {}
        for wanted in dict.fromkeys(kind(node) for nodes in steps for node in nodes or ()):
            own = [nodes and [node for node in nodes if kind(node) == wanted] for nodes in steps]
            slots |= assign_slots(own, kept, lambda node: 16 * layout(node).texels)
        return slots

    def kernel(self, group: Group, may_substitute: bool = True) -> Steps:
        root = group.root
        is_draw = not group.is_heavy or has_draw(root)
        if is_draw and not group.destination.is_a(ir.Copy):
            self.textures.layouts[group.destination] = _layout_for(group)
        # The steps of a loop that was unrolled differ only in numbers, which go into a uniform.
        form, family = self._forms.pop(group)
        task, values = DrawTask(group, self.textures.layout, family.arguments(form, group)), family.values(form)
        if group.is_heavy and type(root.primitive) in LOOPS:
            return self._loop(group, LOOPS[type(root.primitive)](task), values)
        if is_draw:
            name, launch = draw(task, group.is_heavy)
        else:
            written = () if root.is_a(ir.Check) else (task.texture(root),)
            name, launch = root.primitive.name, Launch("", tuple(map(task.texture, root.inputs)), written, False, (), 0)
        touched, (work,) = _touched(group, [launch]), describe(group, [launch])

        def make() -> list[plan.Step]:
            step = self._dispatch(group, name, launch, work, values)
            if is_draw:
                return [step]
            if isinstance(check := root.primitive, ir.Check):
                size = None if check.size is None else to_size(check.size)
                return [webgl.Check(**vars(dataclasses.replace(step, sources=(label(root),))), size=size)]
            *operands, result = (_folded(Buffers.output(self.buffers, "", x), self.textures.layout(x)) for x in touched)
            settings = {key: value for key, value in vars(root.primitive).items() if key != "trusted"}
            return [webgl.Host(**vars(step), operands=tuple(operands), result=result, settings=settings)]

        return [(touched, make)]

    def _loop(self, group: Group, loop: DrawLoop, values: Mapping[str | int, int]) -> Steps:
        launches = [loop.first, *loop.body, loop.last]

        def make() -> list[plan.Step]:
            described = zip(launches, describe(group, launches))
            first, *body, last = (self._dispatch(group, loop.name, launch, work, values) for launch, work in described)
            return [first, plan.Loop(None, tuple(body), group.root.principal, True, to_size(loop.trips)), last]

        return [(_touched(group, launches), make)]

    def _dispatch(
        self, group: Group, name: str, launch: Launch, work: plan.Work, values: Mapping[str | int, int]
    ) -> plan.Dispatch:
        """A launch with no code gets no shader."""
        reads, writes = (tuple(map(self.buffers.number, nodes_of(side))) for side in (launch.reads, launch.writes))
        symbols, sources = tuple(values.get(symbol, symbol) for symbol in launch.symbols), sources_of(group)
        shader = self.shaders.number(launch, name, sources) if launch.code else -1
        return plan.Dispatch(shader, reads, writes, symbols, to_size(launch.workgroups), name, sources, work)


def _touched(group: Group, launches: Sequence[Launch]) -> list[Node]:
    if any(len(launch.reads) > TARGET.storage_buffers - 2 for launch in launches):
        raise UnsupportedError(f"{label(group.root)} needs more than {TARGET.storage_buffers - 2} textures at once.")
    return [node for launch in launches for node in nodes_of([*launch.reads, *launch.writes])]


def _layout_for(group: Group) -> Layout:
    """A product writes four rows at once, which share what they fetch of the weights."""
    shape = group.destination.shape
    if is_wide(group.destination.dtype):
        return Layout((*shape, 2))
    if group.is_heavy and group.root.is_a(ir.Linear, ir.Pool) and not is_wide(group.root.dtype):
        return Layout(shape, False, LAYERS if typical(shape[-2]) > 2 else 1)
    return Layout(shape, not shape or divisible(shape[-1], 4) or typical(shape[-1]) < 3)
