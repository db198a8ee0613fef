"""Reading and writing at positions that other tensors hold.

One primitive serves every form. For each axis of the indexed tensor, `follows` names the axis of the result
(or of the updates) whose position it takes, or is None where the next index tensor supplies it.
Negative indices count from the end, and one out of range is an error when the model runs.
"""

from collections.abc import Sequence

from anygpu.errors import InputError
from anygpu.graph.expr import Dim, Shape, product, same
from anygpu.graph.ir.core import emit, normal_axis
from anygpu.graph.ir.maths import argsort, cast
from anygpu.graph.ir.reads import value_of
from anygpu.graph.ir.views import aligned, broadcast_to, reshape
from anygpu.graph.node import Node

Follows = tuple[int | None, ...]


def gather(x: Node, indices: Sequence[Node], follows: Follows, shape: Sequence[Dim], trusted: bool = False) -> Node:
    """`trusted` indices are in range by construction, and are not checked."""
    inputs = [aligned(index, shape) for index in indices]
    # No index is in range of an empty axis, however it was made.
    is_hopeless = same(x.size, 0) and not same(product(shape), 0)
    trusted = (trusted and not is_hopeless) or _validated(x, inputs, follows)
    return emit("gather", (x, *inputs), shape, x.dtype, follows=follows, trusted=trusted)


def scatter(x: Node, indices: Sequence[Node], follows: Follows, updates: Node, kind: str = "set") -> Node:
    """A copy of x with updates written (`set`) or merged (`sum`, `prod`, `max`, `min`) into it."""
    if updates.size == 0:
        return x
    inputs = [aligned(index, updates.shape) for index in indices]
    trusted = _validated(x, inputs, follows)
    operands = (x, cast(updates, x.dtype), *inputs)
    return emit("scatter", operands, x.shape, x.dtype, follows=follows, trusted=trusted, kind=kind)


def _validated(x: Node, indices: Sequence[Node], follows: Follows) -> bool:
    """Check now what can be checked now. Returns whether that is everything, with no negative index."""
    settled = True
    for size, index in zip([size for size, axis in zip(x.shape, follows) if axis is None], indices):
        if index.dtype.kind not in "iu":
            raise InputError(f"indices must be integers, not {index.dtype}.")
        if index.size == 0:
            continue
        if size == 0:
            raise InputError(f"there is nothing to index in shape {x.shape}.")
        if not index.is_constant:
            settled = False
            continue
        values = value_of(index)
        for extreme in (int(values.min()), int(values.max())):
            if not -size <= extreme < size:
                raise InputError(f"index {extreme} is out of range for an axis of size {size}.")
            settled = settled and extreme >= 0
    return settled


def take(x: Node, indices: Node, axis: int = 0, trusted: bool = False) -> Node:
    axis = normal_axis(axis, x.ndim)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.op == "constant" and indices.size == 1 and indices.dtype.kind in "iu":
        return reshape(x[(slice(None),) * axis + (int(value_of(indices).item()),)], shape)
    follows = (*range(axis), None, *range(axis + indices.ndim, len(shape)))
    return gather(x, [reshape(indices, indices.shape + (1,) * (x.ndim - axis - 1))], follows, shape, trusted)


def take_along_axis(x: Node, indices: Node, axis: int, trusted: bool = False) -> Node:
    return gather(x, [indices], _along(x, indices, axis), indices.shape, trusted)


def put_along_axis(x: Node, indices: Node, updates: Node, axis: int, kind: str = "set") -> Node:
    return scatter(x, [indices], _along(x, indices, axis), broadcast_to(updates, indices.shape), kind)


def _along(x: Node, indices: Node, axis: int) -> Follows:
    axis = normal_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[i] > x.shape[i] for i in range(x.ndim) if i != axis):
        raise InputError(f"indices of shape {indices.shape} do not fit shape {x.shape} outside axis {axis}.")
    return tuple(None if other == axis else other for other in range(x.ndim))


def gather_nd(x: Node, indices: Node, batch_dims: int = 0) -> Node:
    """The last axis of `indices` holds positions in the axes of x that follow the batch axes."""
    return gather(x, *_by_rows(x, indices, batch_dims))


def scatter_nd(x: Node, indices: Node, updates: Node, kind: str = "set") -> Node:
    columns, follows, shape = _by_rows(x, indices, 0)
    return scatter(x, columns, follows, broadcast_to(updates, shape), kind)


def _by_rows(x: Node, indices: Node, batch_dims: int) -> tuple[list[Node], Follows, Shape]:
    if not 0 <= batch_dims < indices.ndim or batch_dims + indices.shape[-1] > x.ndim:
        raise InputError(f"indices of shape {indices.shape} are too deep for shape {x.shape}.")
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise InputError(f"shapes {x.shape} and {indices.shape} differ in their first {batch_dims} axes.")
    depth = int(indices.shape[-1])
    rows, rest = indices.shape[:-1], x.shape[batch_dims + depth :]
    columns = [reshape(indices[..., column], rows + (1,) * len(rest)) for column in range(depth)]
    return columns, (*range(batch_dims), *[None] * depth, *range(len(rows), len(rows) + len(rest))), rows + rest


def topk(x: Node, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Node, Node]:
    indices = argsort(x, k, axis, largest)
    return take_along_axis(x, indices, axis, trusted=True), indices
