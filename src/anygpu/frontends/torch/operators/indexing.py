"""Gathers and scatters."""

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.errors import InputError
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.scalars import as_size
from anygpu.frontends.torch.values import Scalar, along, computed, operand
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32, INT64, UINT8, DType
from anygpu.graph.expr import Dim, Shape
from anygpu.graph.ir.masks import positions_of
from anygpu.graph.reductions import neutral

_KINDS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod", "amax": "max", "amin": "min"}
_BAGS = ("sum", "mean", "max")


def _from_front(index: Node, size: Dim) -> Node:
    """Outside subscripts, PyTorch refuses a negative index. This moves one out of range."""
    return ir.where(index < 0, index - size, index)


@operator("embedding", moves=True)
def embedding(table: Node, indices: Node, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Node:
    """The options concern gradients alone."""
    return ir.take(table, _from_front(indices, table.shape[0]))


@operator("index_select", moves=True)
def index_select(x: Node, dim: int, index: Node) -> Node:
    rows = ir.with_rank(x, 1)
    found = ir.take(rows, _from_front(ir.with_rank(index, 1), rows.shape[dim]), dim)
    return found if x.ndim else ir.reshape(found, ())


@operator("gather", moves=True)
def gather(x: Node, dim: int, index: Node, sparse_grad: bool) -> Node:
    if index.size == 0:
        return ir.full(index.shape, 0, x.dtype)
    x = ir.with_rank(x, 1)
    return ir.reshape(ir.take_along_axis(x, _from_front(ir.with_rank(index, 1), x.shape[dim]), dim), index.shape)


@operator("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter(
    x: Node, dim: int, index: Node, source: Scalar, reduce: str | None = None, include_self: bool = True
) -> Node:
    if index.size == 0:
        return x
    rows, new = ir.with_rank(x, 1), operand(source, x.dtype)
    places = _from_front(ir.with_rank(index, 1), rows.shape[dim])
    new = new[tuple(map(slice, places.shape))] if new.ndim else new

    def put(into: Node, values: Node, kind: str) -> Node:
        if into.dtype == BOOL:
            return put(ir.cast(into, INT32), ir.cast(values, INT32), kind) > 0
        return ir.put_along_axis(into, places, values, dim, kind)

    kind = _KINDS[reduce] if reduce else "set"
    found = put(rows if include_self else put(rows, ir.constant(neutral(kind, x.dtype), x.dtype), "set"), new, kind)
    if reduce == "mean":
        counts = ir.maximum(put(ir.full(rows.shape, int(include_self), INT32), ir.constant(1, INT32), "sum"), 1)
        found = found / counts if x.dtype.kind == "f" else ir.floor_divide(found, counts)
    return ir.reshape(found, x.shape)


@operator("scatter_add")
def scatter_add(x: Node, dim: int, index: Node, source: Node) -> Node:
    return scatter(x, dim, index, source, "sum")


@operator("index_reduce")
def index_reduce(x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool) -> Node:
    source = ir.with_rank(source, 1)
    places = ir.broadcast_to(ir.reshape(index, along(source, dim)), source.shape)
    return scatter(x, dim, places, source, reduce, include_self)


class _Subscript(NamedTuple):
    """NumPy's advanced indexing, as `ir.gather` takes it."""

    indices: list[Node]
    follows: tuple[int | None, ...]
    shape: Shape

    @classmethod
    def of(cls, x: Node, keys: Sequence[Node | None]) -> "_Subscript":
        entries: list[Node | None] = []
        for key in keys:
            if key is not None and key.dtype in (BOOL, UINT8):
                if key.shape != x.shape[len(entries) : len(entries) + key.ndim]:
                    raise InputError(
                        f"a mask of shape {key.shape} does not suit axis {len(entries)} of shape {x.shape}."
                    )
                entries += ir.unstack(positions_of(key), 1)
            else:
                entries.append(key)
        given = {axis: index for axis, index in enumerate(entries) if index is not None}
        common = ir.broadcast_shapes(*(index.shape for index in given.values()))
        kept = [axis for axis in range(x.ndim) if axis not in given]
        # The indices' axes stay in their place if they are neighbours, and otherwise come first.
        at = min(given) if max(given) - min(given) < len(given) else 0
        places = {axis: place if place < at else place + len(common) for place, axis in enumerate(kept)}
        sizes = [x.shape[axis] for axis in kept]
        indices = [ir.reshape(index, index.shape + (1,) * (len(kept) - at)) for index in given.values()]
        return cls(indices, tuple(map(places.get, range(x.ndim))), (*sizes[:at], *common, *sizes[at:]))


@operator("index.Tensor", "_unsafe_index.Tensor", moves=True)
def index(x: Node, keys: Sequence[Node | None]) -> Node:
    return ir.gather(x, *_Subscript.of(x, keys))


@operator("index_put", "_unsafe_index_put")
def index_put(x: Node, keys: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    values = ir.cast(values, x.dtype)
    (first, mask), *others = ((axis, key) for axis, key in enumerate(keys) if key is not None)
    if not others and mask.dtype == BOOL and values.ndim <= (rest := x.ndim - first - mask.ndim):
        # Every chosen place gets the same, so nothing need count them.
        return ir.where(ir.reshape(mask, mask.shape + (1,) * rest), x + values if accumulate else values, x)
    indices, follows, shape = _Subscript.of(x, keys)
    updates = ir.broadcast_to(ir.reshape(values, values.shape[max(values.ndim - len(shape), 0) :]), shape)
    if x.dtype == BOOL:
        x = ir.cast(x, INT32)
    return ir.scatter(x, indices, follows, updates, "sum" if accumulate else "set")


@operator("nonzero")
def nonzero(x: Node) -> Node:
    return positions_of(x)


@operator("masked_select", moves=True)
def masked_select(x: Node, mask: Node) -> Node:
    shape = ir.broadcast_shapes(x.shape, mask.shape) or (1,)
    return index(ir.broadcast_to(x, shape), [ir.broadcast_to(mask, shape)])


@operator("masked_scatter")
def masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    shape = ir.broadcast_shapes(x.shape, mask.shape)
    chosen = ir.reshape(mask := ir.broadcast_to(mask, shape), (mask.size,))
    places = ir.where(chosen, ir.scan("sum", ir.cast(chosen, INT32), 0) - 1, 0)
    if source.size == 0:
        # The check of the indices reports a mask that asks for any.
        source, places = ir.full((1,), 0, x.dtype), ir.cast(chosen, INT32)
    return ir.where(mask, ir.reshape(ir.take(ir.reshape(source, (source.size,)), places), shape), x)


@operator("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    rows: Node, values: Scalar, out_int32: bool, right: bool, side: str | None, sorter: Node | None, *, common: DType
) -> Node:
    """A binary search, with a step for each bit of the length."""
    rows = rows if sorter is None else ir.take_along_axis(rows, sorter, -1)
    rows, wanted, length = ir.cast(rows, computed(common)), operand(values, computed(common)), int(rows.shape[-1])
    count = ir.full(wanted.shape, 0, INT32)
    for bit in reversed(range(length.bit_length())):
        tried = count + 2**bit
        place = ir.minimum(tried, length) - 1
        entry = ir.take(rows, place, trusted=True) if rows.ndim == 1 else ir.take_along_axis(rows, place, -1, True)
        is_before = ~(entry > wanted) if right or side == "right" else ~(entry >= wanted)
        count = ir.where((tried <= length) & is_before, tried, count)
    return count


@operator("bucketize.Tensor")
def bucketize(values: Node, bounds: Node, out_int32: bool, right: bool, *, common: DType) -> Node:
    return searchsorted(bounds, values, out_int32, right, None, None, common=common)


@operator("repeat_interleave.Tensor")
def repeat_interleave(repeats: Node, total: Dim | None) -> Node:
    total = as_size(ir.reduce("sum", repeats)) if total is None else total
    return searchsorted(ir.scan("sum", repeats, 0), ir.iota(total), False, True, None, None, common=INT64)


@operator("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Node,
    indices: Node,
    offsets: Node,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Node | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Node]:
    """The other results are for gradients."""
    count = offsets.shape[0] - int(include_last_offset)
    starts = ir.put_along_axis(ir.full((indices.size + 1,), 0, INT32), offsets, ir.constant(1, INT32), 0, "sum")
    bags = ir.where(ir.equal(indices, padding_idx), -1, ir.scan("sum", starts, 0)[:-1] - 1)
    rows = embedding(table, indices, padding_idx, scale_grad_by_freq, sparse)
    found = ir.segment_reduce(_BAGS[mode], rows if weights is None else rows * weights[:, None], bags, count)
    if _BAGS[mode] == "max":
        found = ir.where(ir.segment_reduce("sum", ir.full(bags.shape, 1, INT32), bags, count)[:, None] > 0, found, 0)
    return [found]
