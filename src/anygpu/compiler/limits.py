"""Finds the tensors that no binding can hold, at the sizes of the run being traced."""

import math
from collections.abc import Iterable, Sequence

from anygpu.codegen.inline import buffers_of
from anygpu.codegen.target import Target
from anygpu.codegen.wgsl.kernels import Group, stored_dtype
from anygpu.compiler.tables import label
from anygpu.errors import OversizeError
from anygpu.graph import Node
from anygpu.graph.expr import example


def binding_limit(target: Target) -> int:
    """Buffers hold whole vectors."""
    return target.binding_bytes // 16 * 16


def overflows(groups: Iterable[Group], results: Sequence[Node], target: Target) -> bool:
    """Whether a schedule stores too large a tensor. One that is only computed where it is read may have any size."""
    stored = set(results).union(*map(stored_by, groups))
    return max(map(_bytes, stored), default=0) > binding_limit(target)


def stored_by(group: Group) -> set[Node]:
    """The tensors that a kernel reads from buffers, and those that it writes."""
    computed = group.computed
    read = {group.root}.union(*[node.inputs for node in computed]) - computed
    return set(group.destinations).union(*map(buffers_of, read))


def require_bindable(user: Node, tensors: Iterable[Node], target: Target) -> None:
    if (size := max(map(_bytes, tensors), default=0)) > binding_limit(target):
        raise OversizeError(
            f"{label(user)} needs a tensor of {size:,} bytes in one piece, "
            f"but one binding holds {target.binding_bytes:,} at most."
        )


def _bytes(node: Node) -> int:
    return math.prod(map(example, node.shape)) * stored_dtype(node).itemsize
