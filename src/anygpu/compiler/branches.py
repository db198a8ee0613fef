"""Gives a product the copies that follow it: into concatenations, and of its slices into outputs.

Fusion gives a kernel one destination. A tensor that is needed in more places then takes a kernel for each, which does
little but read it again. Here those become branches of the kernel that has the values in its registers.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from anygpu.codegen.inline import is_costly, is_literal, turns_rows
from anygpu.codegen.task import Branch, Group
from anygpu.compiler.limits import stored_by
from anygpu.graph import Node, ir
from anygpu.graph.expr import same_shape

# A kernel repeats its store for each vector that a thread holds, so these bound its compile time.
_MOST_BRANCHES = 3
_MOST_STEPS = 8


def with_branches(
    groups: list[Group], outputs: Collection[Node], aliases: Mapping[Node, Node], bindings: int
) -> list[Group]:
    """The groups that are left. No kernel gets more than so many `bindings` of tensors."""
    writers = {group.destination: group for group in groups if _may_branch(group)}
    left = []
    for group in groups:
        steps: Sequence[Node] = sorted(group.inlined, key=lambda node: node.serial)
        source = _source(group, steps, outputs) if writers else None
        writer = writers.get(source) if source else None
        if writer is None or not _has_room(writer, group, bindings):
            left.append(group)
            continue
        writer.branches.append(Branch(group.root, steps, group.destination, group.offsets))
    if len(left) < len(groups):
        uses = Counter(node for group in left for node in stored_by(group))
        uses.update([*outputs, *aliases.values()])
        for tensor, writer in writers.items():
            if writer.branches and uses[tensor] == 1:
                # Only its branches need it, so one of them takes its place.
                _, steps, writer.destination, writer.offsets = writer.branches.pop(0)
                writer.epilogue += steps
    return left


def _may_branch(group: Group) -> bool:
    is_whole = group.offsets is None and group.gathering is None
    return group.is_heavy and is_whole and group.root.is_a(ir.Linear, ir.Pool)


def _source(group: Group, steps: Sequence[Node], outputs: Collection[Node]) -> Node | None:
    """The tensor of which a light group takes each element to one place at most, if it reads no other."""
    if group.is_heavy or group.destination.is_a(ir.Copy, ir.Append) or len(steps) > _MOST_STEPS:
        return None
    if not steps:
        return group.root
    # Scattered writes are worth it only where nothing else could turn the rows as it reads them.
    may_scatter = group.destination in outputs or group.offsets is not None
    source = next(iter(_variable_inputs(steps[0])), None)
    in_place = {source}
    for node in steps:
        inner = _variable_inputs(node)
        if not inner or not in_place.issuperset(inner):
            return None
        if node.is_a(ir.Elementwise, ir.Cast):
            if is_costly(node) or not all(same_shape(x.shape, node.shape) for x in inner):
                return None
            in_place.add(node)
        elif _is_box(node) or (node.primitive.is_layout and (may_scatter or not turns_rows(node))):
            in_place = {node}
        else:
            return None
    return source


def _variable_inputs(node: Node) -> list[Node]:
    return [x for x in node.inputs if not (x.is_constant or is_literal(x))]


def _is_box(node: Node) -> bool:
    return isinstance(node.primitive, ir.Slice) and all(step == 1 for step in node.primitive.steps)


def _has_room(writer: Group, light: Group, bindings: int) -> bool:
    has_status = any(node.primitive.is_checked for node in writer.computed)
    needed = len(stored_by(writer) | stored_by(light)) + has_status
    return len(writer.branches) < _MOST_BRANCHES and needed <= bindings
