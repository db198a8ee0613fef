"""Operators that read or write at positions that tensors hold."""

from anygpu import operations as ops
from anygpu.dtypes import INT32, INT64
from anygpu.errors import InputError
from anygpu.formats.tflite.registry import operator
from anygpu.operations import Tensor


def _along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, laid along one axis."""
    return ops.reshape(x, [x.size if other == axis else 1 for other in range(rank)])


@operator("GATHER", raw=True)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis = ops.normal_axis(axis, x.ndim)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    indices = ops.cast(indices, INT32) if indices.dtype.itemsize < 4 else indices
    if batch == 0:
        return ops.take(x, indices, axis)
    if not 0 < batch <= axis or indices.shape[:batch] != x.shape[:batch]:
        raise InputError(f"shapes {x.shape} and {indices.shape} do not share {batch} axes before axis {axis}.")
    own, after = indices.shape[batch:], x.shape[axis + 1 :]
    shape = (*x.shape[:axis], *own, *after)
    index = ops.reshape(indices, (*x.shape[:batch], *[1] * (axis - batch), *own, *[1] * len(after)))
    return ops.gather(x, [index], (*range(axis), None, *range(axis + len(own), len(shape))), shape)


@operator("GATHER_ND", raw=True)
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return ops.gather_nd(x, indices)


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(ids: Tensor, table: Tensor) -> Tensor:
    return ops.take(table, ids)


@operator("SCATTER_ND")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return ops.scatter_nd(ops.full(ops.sizes_of(shape), 0, updates.dtype), indices, updates, "sum")


@operator("SPARSE_TO_DENSE", raw=True)
def sparse_to_dense(
    indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, *, validate_indices: bool = False
) -> Tensor:
    """LiteRT does not act on `validate_indices` either."""
    blank = ops.broadcast_to(ops.reshape(default, ()), ops.sizes_of(shape))
    return ops.scatter_nd(blank, indices if indices.ndim == 2 else ops.reshape(indices, (-1, 1)), values)


@operator("DYNAMIC_UPDATE_SLICE", raw=True)
def dynamic_update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A start is moved as far as it takes for the update to fit."""
    if update.ndim != x.ndim:
        raise InputError(f"an update of shape {update.shape} has not the rank of shape {x.shape}.")
    inside = ops.constant(True)
    for axis, (size, count) in enumerate(zip(x.shape, update.shape)):
        if count > size:
            raise InputError(f"an update of shape {update.shape} does not fit in shape {x.shape}.")
        if count == 0:
            return x
        if count != size:
            positions = ops.iota(size) - ops.clip(ops.cast(starts[axis], INT64), 0, size - count)
            inside = inside & _along((positions >= 0) & (positions < count), axis, x.ndim)
            update = ops.take(update, ops.clip(positions, 0, count - 1), axis, trusted=True)
    return ops.where(inside, update, x)


@operator("ONE_HOT", raw=True)
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    return ops.where(
        ops.one_hot(indices, ops.sizes_of(ops.reshape(depth, ()))[0], axis), ops.reshape(on, ()), ops.reshape(off, ())
    )


@operator("REVERSE_SEQUENCE", raw=True)
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    seq_dim, batch_dim = ops.normal_axis(seq_dim, x.ndim), ops.normal_axis(batch_dim, x.ndim)
    positions, ends = _along(ops.iota(x.shape[seq_dim]), seq_dim, x.ndim), _along(lengths, batch_dim, x.ndim)
    sources = ops.where(positions < ends, ends - 1 - positions, positions)
    return ops.take_along_axis(x, ops.broadcast_to(sources, x.shape), seq_dim)


@operator("MATRIX_DIAG", raw=True)
def matrix_diag(diagonal: Tensor) -> Tensor:
    return matrix_set_diag(ops.full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG", raw=True)
def matrix_set_diag(x: Tensor, diagonal: Tensor) -> Tensor:
    if x.ndim < 2:
        raise InputError(f"needs matrices, not shape {x.shape}.")
    rows, columns = x.shape[-2:]
    values = diagonal[..., None] if rows <= columns else diagonal[..., None, :]
    return ops.where(ops.one_hot(ops.iota(rows), columns), values, x)


@operator("WHERE", raw=True)
def where(x: Tensor) -> Tensor:
    positions, count = ops.nonzero(x)
    return positions[: ops.sizes_of(count)[0]]


@operator("UNIQUE")
def unique(x: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values in the order they appear, and each element's place among them."""
    if x.size == 0:
        return x, x
    positions = ops.iota(x.size)
    firsts = ops.reduce("min", ops.where(ops.equal(x[:, None], x), positions, positions[:, None]), 1)
    is_first = ops.equal(firsts, positions)
    places = ops.take(ops.scan("sum", is_first, 0) - 1, firsts, trusted=True)
    return ops.take(x, where(is_first)[:, 0], trusted=True), places
