"""Reading and writing at positions that other tensors hold."""

from anygpu.errors import InputError
from anygpu.frontends.common import integer, size_in
from anygpu.frontends.tfjs.operators.operands import as_int
from anygpu.frontends.tfjs.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32


@operator("Gather", "GatherV2", linear=True)
def gather(x: Node, indices: Node, axis: Node | None = None, *, batch_dims: int = 0) -> Node:
    along = ir.normal_axis(0 if axis is None else integer(axis), x.ndim)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if batch == 0:
        return ir.take(x, as_int(indices), along)
    if not 0 < batch <= along or indices.shape[:batch] != x.shape[:batch]:
        raise InputError(f"shapes {x.shape} and {indices.shape} share no {batch_dims} batch axes before axis {along}.")
    picked, rest = indices.shape[batch:], x.shape[along + 1 :]
    shape = (*x.shape[:along], *picked, *rest)
    spread = ir.reshape(as_int(indices), (*x.shape[:batch], *[1] * (along - batch), *picked, *[1] * len(rest)))
    return ir.gather(x, [spread], (*range(along), None, *range(along + len(picked), len(shape))), shape)


@operator("GatherNd", linear=True)
def gather_nd(x: Node, indices: Node) -> Node:
    return ir.gather_nd(x, as_int(indices))


@operator("ScatterNd")
def scatter_nd(indices: Node, updates: Node, shape: Node) -> Node:
    return ir.scatter_nd(ir.full(ir.sizes_of(shape), 0, updates.dtype), _rows(indices), updates, "sum")


@operator("TensorScatterUpdate")
def scatter_update(x: Node, indices: Node, updates: Node) -> Node:
    return ir.scatter_nd(x, _rows(indices), updates)


@operator("SparseToDense")
def sparse_to_dense(indices: Node, shape: Node, values: Node, default: Node) -> Node:
    background = ir.broadcast_to(ir.reshape(ir.cast(default, values.dtype), ()), ir.sizes_of(shape))
    return ir.scatter_nd(background, _rows(indices), values)


def _rows(indices: Node) -> Node:
    """A scalar or a vector lists positions in the first axis."""
    return as_int(indices if indices.ndim > 1 else ir.reshape(indices, (indices.size, 1)))


@operator("Where")
def where(condition: Node) -> Node:
    indices, count = ir.nonzero(condition)
    return as_int(indices)[: size_in(count)]


@operator("TopKV2")
def topk(x: Node, k: Node) -> list[Node]:
    values, indices = ir.topk(x, size_in(k))
    return [values, as_int(indices)]


@operator("LowerBound")
def lower_bound(rows: Node, values: Node) -> Node:
    return ir.reduce("sum", as_int(rows[..., None, :] < values[..., None]), -1)


@operator("UpperBound")
def upper_bound(rows: Node, values: Node) -> Node:
    return ir.reduce("sum", as_int(rows[..., None, :] <= values[..., None]), -1)


@operator("MatrixBandPart")
def band_part(x: Node, below: Node, above: Node) -> Node:
    if x.ndim < 2:
        raise InputError(f"needs matrices, not shape {x.shape}.")
    offset = ir.iota(x.shape[-1], INT32) - ir.iota(x.shape[-2], INT32)[:, None]
    return ir.where(((below < 0) | (-offset <= below)) & ((above < 0) | (offset <= above)), x, ir.constant(0, x.dtype))
