"""Decides which nodes each kernel computes, and so which tensors are stored.

First each heavy node takes the elementwise nodes after it as an epilogue. Then, from the outputs back, each light
node that is left is either inlined into the kernels that read it, or stored by a kernel of its own.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from anygpu.codegen.inline import buffers_of, carried, is_costly, is_literal, turns_rows
from anygpu.codegen.storage import Gathering, Storage
from anygpu.codegen.target import Target
from anygpu.codegen.wgsl.kernels import Group, is_faster_joined
from anygpu.compiler.branches import with_branches
from anygpu.graph import Graph, Node, ir, readers_of
from anygpu.graph.dtypes import FLOAT32, UINT32
from anygpu.graph.expr import Dim, Shape, remembered, same_shape, typical, variable
from anygpu.graph.node import Accepts
from anygpu.plan import Feature

# Bounds on a shader's size, and so on its compile time.
_MOST_NODES = 64
_MOST_COSTLY = 12
_MOST_PLACES = 16
_MOST_SELECTED_PARTS = 4
_CHEAP = ("add", "subtract", "multiply", "relu", "not")
_STATUS = "status"


@dataclass(eq=False)
class _Kernel:
    group: Group
    position: int
    buffers: set[Hashable] = field(default_factory=set)
    peaks: Node | None = None


# One way in which a node is read: by which kernel, through which chain of views, and what that load accepts.
_Read = tuple[_Kernel, Hashable, Accepts]


@dataclass(frozen=True)
class Schedule:
    """Groups in an order in which they can run. An alias is a reshape that shares its input's buffer."""

    groups: list[Group]
    aliases: dict[Node, Node]


def schedule(outputs: Iterable[Node], target: Target, sizes_known: bool = True) -> Schedule:
    """`sizes_known` is false where a read-back binds symbols in the middle of the run."""
    return _Scheduler(list(outputs), target, sizes_known).run()


class _Scheduler:
    def __init__(self, outputs: list[Node], target: Target, sizes_known: bool) -> None:
        self.outputs, self.sizes_known, self.is_webgl = set(outputs), sizes_known, target.is_webgl
        found = Graph({str(place): node for place, node in enumerate(outputs)}).live
        self.nodes = [node for node in found if not (node.primitive.is_given or isinstance(node.primitive, ir.Result))]
        self.position = {node: place for place, node in enumerate(self.nodes)}
        self.readers = readers_of(self.nodes)
        # One binding is for the result, and one for scratch memory.
        self.budget = target.storage_buffers - 2
        self.target, self.has_subgroups = target, Feature.SUBGROUPS in target.features
        self.kernels: list[_Kernel] = []
        self.computed_by: dict[Node, _Kernel] = {}
        self.reads: defaultdict[Node, set[_Read]] = defaultdict(set)
        self.aliases: dict[Node, Node] = {}

    def run(self) -> Schedule:
        for node in self.nodes:
            if not node.primitive.is_light and not (node.is_a(ir.Peaks) and self._gather(node)):
                self._add_heavy(node)
        for node in reversed(self.nodes):
            if node not in self.computed_by and node not in self.aliases:
                self._place_light(node)
        groups = self._with_clearing(sorted(self.kernels, key=lambda k: k.position))
        # A branch writes earlier than its own kernel would, and so perhaps before its size is read back.
        if self.sizes_known and not self.is_webgl:
            groups = with_branches(groups, self.outputs, self.aliases, self.budget + 1)
        return Schedule(groups, self.aliases)

    def _gather(self, peaks: Node) -> bool:
        """Leave a tensor's peaks to the kernel that stores it, if that has two bindings to spare."""
        x = peaks.inputs[0]
        while x not in self.computed_by and x.primitive.is_layout:
            x = x.inputs[0]
        kernel = self.computed_by.get(x)
        if kernel is None or kernel.peaks or len(kernel.buffers) + 2 > self.budget:
            return False
        if not kernel.group.root.primitive.stores_once or not kernel.group.is_heavy:
            return False
        kernel.peaks, self.computed_by[peaks] = peaks, kernel
        kernel.buffers |= {peaks, "cleared"}
        return True

    def _with_clearing(self, kernels: list[_Kernel]) -> list[Group]:
        """Each kernel that gathers peaks clears those of the next, so only the first needs a dispatch for that."""
        groups = [kernel.group for kernel in kernels]
        gatherers = [(kernel.group, kernel.peaks) for kernel in kernels if kernel.peaks]
        if not gatherers:
            return groups
        # The last one clears memory of its own, and so shares its shader with the layers before it.
        nodes = [*(peaks for _, peaks in gatherers), Node(ir.Scratch(), (), (2,), FLOAT32)]
        words = [Storage(node, (2,), UINT32, UINT32) for node in nodes]
        for (group, _), own, following in zip(gatherers, words, words[1:]):
            group.gathering = Gathering(own, following, self.has_subgroups)
        zeros = Node(ir.Broadcast(), [ir.constant([0], FLOAT32)], (2,), FLOAT32)
        groups.insert(groups.index(gatherers[0][0]), Group(zeros, nodes[0], inlined={zeros}))
        return groups

    def _add_heavy(self, root: Node) -> None:
        if root.is_a(ir.Appended):
            self.aliases[root] = root.inputs[0]
            return
        if root.is_a(ir.Copy, ir.Append):
            kernel = self._new_kernel(Group(root.inputs[-1], root), root)
            self.computed_by[root], kernel.buffers = kernel, self._buffers([root])
            self.reads[root.inputs[-1]].add((kernel, (), Accepts.ANYTHING))
            if root.is_a(ir.Append):
                self.aliases[root] = root.inputs[0]
                kernel.group.offsets = (0, root.inputs[0].shape[1]) + (0,) * (root.ndim - 2)
            return
        is_bare = root.primitive.writes_anywhere if self.is_webgl else root.is_a(ir.Scatter, ir.Peaks)
        epilogue = [] if is_bare else self._epilogue(root)
        members = [root, *epilogue]
        group = Group(root, members[-1], True, epilogue=epilogue)
        kernel = self._join_depthwise(group) or self._new_kernel(group, members[-1])
        self.computed_by.update(dict.fromkeys(members, kernel))
        kernel.buffers = self._buffers(group.computed)
        kernel.peaks = root if root.is_a(ir.Peaks) else None
        for place, operand in enumerate(root.inputs):
            self.reads[operand].add((kernel, place, root.primitive.accepts(root, place)))
        for node in epilogue:
            for operand in node.inputs:
                if operand not in members:
                    self.reads[operand].add((kernel, "epilogue", Accepts.ANYTHING))

    def _join_depthwise(self, group: Group) -> _Kernel | None:
        """The kernel of a depthwise convolution becomes that of its only reader, where that is faster."""
        if self.is_webgl or not group.root.is_a(ir.Conv):
            return None
        kernel = self.computed_by.get(x := group.root.inputs[0])
        if kernel is None or x in self.outputs or len(self.readers[x]) > 1:
            return None
        first = kernel.group
        if not first.is_heavy or x is not first.destination or any(map(turns_rows, first.epilogue)):
            return None
        if len(self._buffers(first.computed | group.computed)) > self.budget:
            return None
        if not is_faster_joined(first, group, self.target):
            return None
        group.inlined, group.depthwise = first.computed, first.root
        kernel.group, kernel.position = group, self.position[group.destination]
        return kernel

    def _epilogue(self, root: Node) -> list[Node]:
        """The longest run of followers that keeps one element to one, and of which only the last is needed outside."""
        places: dict[Node, Shape] = {root: tuple(map(_variable, range(root.ndim), root.shape))}
        unread = {root: len(self.readers[root]) + (root in self.outputs)}
        pending = [self.position[node] for node in self.readers[root]]
        heapq.heapify(pending)
        run: list[Node] = []
        best, scattered, buffers = 0, False, self._buffers([root])
        while pending and len(run) < _MOST_NODES // 2:
            node = self.nodes[heapq.heappop(pending)]
            if node in places:
                continue
            inner = [operand for operand in node.inputs if operand in places]
            follows = (node.primitive.is_layout and not self.is_webgl) or (
                node.is_a(ir.Elementwise, ir.Cast)
                and all(same_shape(x.shape, node.shape) and same_shape(places[x], places[inner[0]]) for x in inner)
            )
            follows = follows and not is_costly(node)
            if not follows or node in self.computed_by:
                break
            buffers.update(*(buffers_of(x) for x in node.inputs if x not in places))
            if len(buffers) > self.budget:
                break
            places[node] = carried(node, places[inner[0]])
            run.append(node)
            for operand in inner:
                unread[operand] -= 1
            scattered = scattered or turns_rows(node)
            final = node in self.outputs or all(reader.is_a(ir.Concat) for reader in self.readers[node])
            if not any(unread.values()) and (final or not scattered):
                best = len(run)
            unread[node] = len(self.readers[node]) + (node in self.outputs)
            for reader in self.readers[node]:
                heapq.heappush(pending, self.position[reader])
        return run[:best]

    def _place_light(self, node: Node) -> None:
        needed = node in self.outputs
        # A view has no reads if it leads only to peaks that were gathered before it.
        if (is_literal(node) or (node.primitive.is_layout and self._leads_to_peaks(node))) and not needed:
            return
        obstacle = "" if needed else self._obstacle(node)
        inlinable = not (needed or obstacle)
        if node.is_a(ir.Concat) and not self.is_webgl and self._best_in_place(node, inlinable):
            self._concat_in_place(node, obstacle)
        elif inlinable:
            self._inline(node, self.reads[node])
        elif node.is_a(ir.Reshape) and node.inputs[0] in self.computed_by and not self.is_webgl:
            self.aliases[node] = node.inputs[0]
        else:
            kernel = self._new_kernel(Group(node, node, unfused=obstacle), node)
            self._inline(node, {(kernel, (), Accepts.ANYTHING)})

    def _leads_to_peaks(self, view: Node) -> bool:
        onward = (x.is_a(ir.Peaks) or (x.primitive.is_layout and self._leads_to_peaks(x)) for x in self.readers[view])
        return not self.reads[view] and view not in self.outputs and all(onward)

    def _obstacle(self, node: Node) -> str:
        """What keeps a node from being computed where it is read, or "" if nothing does."""
        reads = self.reads[node]
        kernels = {kernel for kernel, _, _ in reads}
        for kernel in kernels:
            buffers = (kernel.buffers - {node}) | self._buffers([node])
            if len(buffers) > max(self.budget, len(kernel.buffers)):
                return f"the kernel that reads it would need more than {self.budget + 2} buffers"
            if len(kernel.group.inlined) >= _MOST_NODES:
                return f"the kernel that reads it has {_MOST_NODES} fused operations already"
            if is_costly(node) and (kernel.group.is_heavy or sum(map(is_costly, kernel.group.inlined)) >= _MOST_COSTLY):
                return "its 64-bit arithmetic would make the kernel that reads it too long"
        accepts = min(level for _, _, level in reads)
        if _is_free(node) or (node.is_a(ir.DynamicScale) and accepts == Accepts.ANYTHING):
            # Reading across rows again and again is slower than turning them once.
            slow = accepts < Accepts.ANYTHING and turns_rows(node) and typical(node.shape[-1]) > 4
            if slow and typical(node.size) > 32768:
                return "it changes the layout for a kernel that reads each element many times"
            return "" if len(reads) <= _MOST_PLACES * len(kernels) else f"it is read in {len(reads)} places"
        if (places := len({read[:2] for read in reads})) > 1:
            return f"it is read in {places} places, and would be computed in each"
        if accepts == Accepts.CHEAP:
            computed = sum(not _is_free(other) for other in next(iter(kernels)).group.inlined)
            if computed < 2 and (node.is_a(ir.Concat) or node.primitive.label in _CHEAP):
                return ""
        return "" if accepts == Accepts.ANYTHING else "the next kernel reads each element many times"

    def _inline(self, node: Node, reads: set[_Read]) -> None:
        for kernel, path, accepts in reads:
            kernel.group.inlined.add(node)
            kernel.buffers = (kernel.buffers - {node}) | self._buffers([node])
            for place, operand in enumerate(node.inputs):
                same_place = node.is_a(ir.Pointwise)
                self.reads[operand].add((kernel, path if same_place else (path, node, place), accepts))

    def _writes_itself(self, part: Node) -> bool:
        """Whether a part's own kernel can write it straight into the concatenation."""
        kernel = self.computed_by.get(part)
        alone = len(self.readers[part]) == 1 and part not in self.outputs
        sized = self.sizes_known or all(isinstance(size, int) for size in self.readers[part][0].shape)
        return kernel is not None and alone and sized and not kernel.group.root.is_a(ir.Scatter)

    def _best_in_place(self, node: Node, inlinable: bool) -> bool:
        copies = sum(not self._writes_itself(part) for part in node.inputs)
        return len(node.inputs) > _MOST_SELECTED_PARTS or copies <= (0 if inlinable else 1)

    def _concat_in_place(self, node: Node, obstacle: str) -> None:
        axis = ir.Concat.of(node).axis
        start: Dim = 0
        for part in node.inputs:
            if self._writes_itself(part):
                group = self.computed_by[part].group
            else:
                reason = obstacle and "it copies a part of a concatenation that its own kernel cannot write in place"
                kernel = self._new_kernel(group := Group(part, node, unfused=reason), node)
                kernel.buffers = {part}
                self.reads[part].add((kernel, (), Accepts.ANYTHING))
            group.destination = node
            group.offsets = tuple(start if other == axis else 0 for other in range(node.ndim))
            start += part.shape[axis]

    def _new_kernel(self, group: Group, last: Node) -> _Kernel:
        self.kernels.append(_Kernel(group, self.position[last]))
        return self.kernels[-1]

    @staticmethod
    def _buffers(members: Collection[Node]) -> set[Hashable]:
        found: set[Hashable] = {y for node in members for x in node.inputs if x not in members for y in buffers_of(x)}
        if any(node.primitive.is_checked for node in members):
            found.add(_STATUS)
        return found


@remembered
def _variable(axis: int, size: Dim) -> Dim:
    return variable(f"i{axis}", size)


def _is_free(node: Node) -> bool:
    """Whether it costs so little that each load may compute it anew."""
    return node.primitive.is_view or node.is_a(ir.Cast)
