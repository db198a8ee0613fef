"""Operators that read or write at positions that tensors hold."""

from anygpu.errors import InputError
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32, INT64


def _along(x: Node, axis: int, rank: int) -> Node:
    """A vector, laid along one axis."""
    return ir.reshape(x, [x.size if other == axis else 1 for other in range(rank)])


@operator("GATHER", raw=True)
def gather(x: Node, indices: Node, *, axis: int = 0, batch_dims: int = 0) -> Node:
    axis = ir.normal_axis(axis, x.ndim)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    indices = ir.cast(indices, INT32) if indices.dtype.itemsize < 4 else indices
    if batch == 0:
        return ir.take(x, indices, axis)
    if not 0 < batch <= axis or indices.shape[:batch] != x.shape[:batch]:
        raise InputError(f"shapes {x.shape} and {indices.shape} do not share {batch} axes before axis {axis}.")
    own, after = indices.shape[batch:], x.shape[axis + 1 :]
    shape = (*x.shape[:axis], *own, *after)
    index = ir.reshape(indices, (*x.shape[:batch], *[1] * (axis - batch), *own, *[1] * len(after)))
    return ir.gather(x, [index], (*range(axis), None, *range(axis + len(own), len(shape))), shape)


@operator("GATHER_ND", raw=True)
def gather_nd(x: Node, indices: Node) -> Node:
    return ir.gather_nd(x, indices)


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(ids: Node, table: Node) -> Node:
    return ir.take(table, ids)


@operator("SCATTER_ND")
def scatter_nd(indices: Node, updates: Node, shape: Node) -> Node:
    return ir.scatter_nd(ir.full(ir.sizes_of(shape), 0, updates.dtype), indices, updates, "sum")


@operator("SPARSE_TO_DENSE", raw=True)
def sparse_to_dense(indices: Node, shape: Node, values: Node, default: Node, *, validate_indices: bool = False) -> Node:
    """LiteRT does not act on `validate_indices` either."""
    blank = ir.broadcast_to(ir.reshape(default, ()), ir.sizes_of(shape))
    return ir.scatter_nd(blank, indices if indices.ndim == 2 else ir.reshape(indices, (-1, 1)), values)


@operator("DYNAMIC_UPDATE_SLICE", raw=True)
def dynamic_update_slice(x: Node, update: Node, starts: Node) -> Node:
    """A start is moved as far as it takes for the update to fit."""
    if update.ndim != x.ndim:
        raise InputError(f"an update of shape {update.shape} has not the rank of shape {x.shape}.")
    inside = ir.constant(True)
    for axis, (size, count) in enumerate(zip(x.shape, update.shape)):
        if count > size:
            raise InputError(f"an update of shape {update.shape} does not fit in shape {x.shape}.")
        if count == 0:
            return x
        if count != size:
            positions = ir.iota(size) - ir.clip(ir.cast(starts[axis], INT64), 0, size - count)
            inside = inside & _along((positions >= 0) & (positions < count), axis, x.ndim)
            update = ir.take(update, ir.clip(positions, 0, count - 1), axis, trusted=True)
    return ir.where(inside, update, x)


@operator("ONE_HOT", raw=True)
def one_hot(indices: Node, depth: Node, on: Node, off: Node, *, axis: int) -> Node:
    return ir.where(
        ir.one_hot(indices, ir.sizes_of(ir.reshape(depth, ()))[0], axis), ir.reshape(on, ()), ir.reshape(off, ())
    )


@operator("REVERSE_SEQUENCE", raw=True)
def reverse_sequence(x: Node, lengths: Node, *, seq_dim: int, batch_dim: int) -> Node:
    seq_dim, batch_dim = ir.normal_axis(seq_dim, x.ndim), ir.normal_axis(batch_dim, x.ndim)
    positions, ends = _along(ir.iota(x.shape[seq_dim]), seq_dim, x.ndim), _along(lengths, batch_dim, x.ndim)
    sources = ir.where(positions < ends, ends - 1 - positions, positions)
    return ir.take_along_axis(x, ir.broadcast_to(sources, x.shape), seq_dim)


@operator("MATRIX_DIAG", raw=True)
def matrix_diag(diagonal: Node) -> Node:
    return matrix_set_diag(ir.full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG", raw=True)
def matrix_set_diag(x: Node, diagonal: Node) -> Node:
    if x.ndim < 2:
        raise InputError(f"needs matrices, not shape {x.shape}.")
    rows, columns = x.shape[-2:]
    values = diagonal[..., None] if rows <= columns else diagonal[..., None, :]
    return ir.where(ir.one_hot(ir.iota(rows), columns), values, x)


@operator("WHERE", raw=True)
def where(x: Node) -> Node:
    positions, count = ir.nonzero(x)
    return positions[: ir.sizes_of(count)[0]]


@operator("UNIQUE")
def unique(x: Node) -> tuple[Node, Node]:
    """The distinct values in the order they appear, and each element's place among them."""
    if x.size == 0:
        return x, x
    positions = ir.iota(x.size)
    firsts = ir.reduce("min", ir.where(ir.equal(x[:, None], x), positions, positions[:, None]), 1)
    is_first = ir.equal(firsts, positions)
    places = ir.take(ir.scan("sum", is_first, 0) - 1, firsts, trusted=True)
    return ir.take(x, where(is_first)[:, 0], trusted=True), places
