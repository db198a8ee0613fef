"""Reading and writing at positions that other tensors hold."""

from anygpu import operations as ops
from anygpu.dtypes import INT32
from anygpu.errors import InputError
from anygpu.formats.tfjs.operators.operands import as_int, integer, size_in
from anygpu.formats.tfjs.registry import operator
from anygpu.operations import Tensor


@operator("Gather", "GatherV2", linear=True)
def gather(x: Tensor, indices: Tensor, axis: Tensor | None = None, *, batch_dims: int = 0) -> Tensor:
    along = ops.normal_axis(0 if axis is None else integer(axis), x.ndim)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if batch == 0:
        return ops.take(x, as_int(indices), along)
    if not 0 < batch <= along or indices.shape[:batch] != x.shape[:batch]:
        raise InputError(f"shapes {x.shape} and {indices.shape} share no {batch_dims} batch axes before axis {along}.")
    picked, rest = indices.shape[batch:], x.shape[along + 1 :]
    shape = (*x.shape[:along], *picked, *rest)
    spread = ops.reshape(as_int(indices), (*x.shape[:batch], *[1] * (along - batch), *picked, *[1] * len(rest)))
    return ops.gather(x, [spread], (*range(along), None, *range(along + len(picked), len(shape))), shape)


@operator("GatherNd", linear=True)
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return ops.gather_nd(x, as_int(indices))


@operator("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return ops.scatter_nd(ops.full(ops.sizes_of(shape), 0, updates.dtype), _rows(indices), updates, "sum")


@operator("TensorScatterUpdate")
def scatter_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return ops.scatter_nd(x, _rows(indices), updates)


@operator("SparseToDense")
def sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    background = ops.broadcast_to(ops.reshape(ops.cast(default, values.dtype), ()), ops.sizes_of(shape))
    return ops.scatter_nd(background, _rows(indices), values)


def _rows(indices: Tensor) -> Tensor:
    """A scalar or a vector lists positions in the first axis."""
    return as_int(indices if indices.ndim > 1 else ops.reshape(indices, (indices.size, 1)))


@operator("Where")
def where(condition: Tensor) -> Tensor:
    indices, count = ops.nonzero(condition)
    return as_int(indices)[: size_in(count)]


@operator("TopKV2")
def topk(x: Tensor, k: Tensor) -> list[Tensor]:
    values, indices = ops.topk(x, size_in(k))
    return [values, as_int(indices)]


@operator("LowerBound")
def lower_bound(rows: Tensor, values: Tensor) -> Tensor:
    return ops.reduce("sum", as_int(rows[..., None, :] < values[..., None]), -1)


@operator("UpperBound")
def upper_bound(rows: Tensor, values: Tensor) -> Tensor:
    return ops.reduce("sum", as_int(rows[..., None, :] <= values[..., None]), -1)


@operator("MatrixBandPart")
def band_part(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    if x.ndim < 2:
        raise InputError(f"needs matrices, not shape {x.shape}.")
    offset = ops.iota(x.shape[-1], INT32) - ops.iota(x.shape[-2], INT32)[:, None]
    return ops.where(
        ((below < 0) | (-offset <= below)) & ((above < 0) | (offset <= above)), x, ops.constant(0, x.dtype)
    )
