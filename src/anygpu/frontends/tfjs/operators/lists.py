"""TensorList and TensorArray.

A TensorArray has a handle, and a flow value that each write passes to the next. Here the flow holds the contents.
"""

from collections.abc import Sequence
from dataclasses import replace

from anygpu.errors import InputError
from anygpu.frontends.common import integer, integers, size_in
from anygpu.frontends.tfjs.attributes import DataType, DeclaredShape
from anygpu.frontends.tfjs.operators.operands import as_int
from anygpu.frontends.tfjs.registry import operator
from anygpu.frontends.tfjs.values import OpenList, TensorList, Value
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.expr import Dim, Shape


def _known(sizes: Sequence[Dim] | None) -> Shape | None:
    return None if sizes is None or any(size < 0 for size in sizes) else tuple(sizes)


def _shape_in(shape: Node) -> Shape | None:
    """A scalar -1 stands for an unknown rank."""
    return _known(ir.sizes_of(shape))


@operator("TensorListReserve")
def reserve(shape: Node, length: Node, *, element_dtype: DataType) -> TensorList | OpenList:
    blank, count = TensorList((), element_dtype.dtype, _shape_in(shape)), size_in(length)
    return blank.resized(count) if isinstance(count, int) else OpenList(count, blank)


@operator("EmptyTensorList")
def empty(shape: Node, most: Node, *, element_dtype: DataType) -> TensorList:
    return TensorList((), element_dtype.dtype, _shape_in(shape))


@operator("TensorListFromTensor")
def from_tensor(x: Node, shape: Node) -> TensorList:
    if x.ndim == 0:
        raise InputError("a scalar cannot become a list.")
    return TensorList(x, x.dtype)


@operator("TensorListLength")
def length_of(items: TensorList) -> Node:
    return ir.sizes(items.length, INT32)


@operator("TensorListResize")
def resize(items: TensorList, length: Node) -> TensorList:
    return items.resized(integer(length))


@operator("TensorListGetItem")
def get_item(items: TensorList, index: Node, shape: Node) -> Node:
    return items.expecting(_shape_in(shape)).get(index)


@operator("TensorListSetItem")
def set_item(
    items: TensorList | OpenList, index: Node, item: Node, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList | OpenList:
    if isinstance(items, OpenList):
        if items.trip is not None:
            return items.put(index, item)
        items = items.settled()
    return replace(items, grows=resize_if_index_out_of_bounds).put(index, item)


@operator("TensorListPushBack")
def push(items: TensorList, item: Node) -> TensorList:
    if isinstance(items.items, Node) and items.item_shape == item.shape:
        return items.holding(ir.concat([items.items, item[None]]))
    return items.holding((*items.apart(), item))


@operator("TensorListPopBack")
def pop(items: TensorList, shape: Node) -> list[Value]:
    last = int(items.length) - 1
    item = get_item(items, ir.constant(last, INT32), shape)
    return [items.resized(last), item]


@operator("TensorListStack")
def stack(items: TensorList, shape: Node, *, num_elements: int = -1) -> Node:
    if num_elements >= 0 and items.length != num_elements:
        raise InputError(f"the list has {items.length} items, not {num_elements}.")
    return items.expecting(_shape_in(shape)).stacked()


@operator("TensorListGather")
def gather(items: TensorList, indices: Node, shape: Node | None = None) -> Node:
    items = items.expecting(None if shape is None else _shape_in(shape))
    if items.item_shape is None:
        return ir.stack([items.get(ir.constant(index, INT32)) for index in integers(indices)])
    if indices.is_constant and integers(indices) == list(range(int(items.length))):
        return items.stacked()
    return ir.take(items.stacked(), as_int(indices))


@operator("TensorListScatter", "TensorListScatterV2")
def scatter(x: Node, indices: Node, shape: Node, length: Node | None = None) -> TensorList:
    count = -1 if length is None else integer(length)
    return _scattered(TensorList((), x.dtype, grows=count < 0).resized(max(count, 0)), indices, x)


def _scattered(items: TensorList, indices: Node, x: Node) -> TensorList:
    items = items.expecting(x.shape[1:])
    if items.grows:
        items = items.resized(max(int(items.length), *(index + 1 for index in integers(indices)), 0))
    if indices.is_constant and integers(indices) == list(range(int(items.length))):
        return items.holding(x)
    return items.holding(ir.scatter_nd(items.stacked(), as_int(indices)[:, None], x))


@operator("TensorListConcat", "TensorListConcatV2")
def concat(items: TensorList, *shapes: Node, element_shape: DeclaredShape | None = None) -> list[Node]:
    if items.length == 0:
        return [ir.full((0, *(items.item_shape or ())[1:]), 0, items.dtype), ir.full((0,), 0, INT32)]
    parts = [items.get(ir.constant(index, INT32)) for index in range(int(items.length))]
    return [ir.concat(parts), ir.sizes([part.shape[0] for part in parts], INT32)]


@operator("TensorListSplit")
def split(x: Node, shape: Node, lengths: Node) -> TensorList:
    return TensorList(tuple(ir.split(x, ir.sizes_of(lengths))), x.dtype)


@operator("TensorArrayV3")
def array(
    length: Node, *, dtype: DataType, element_shape: DeclaredShape | None = None, dynamic_size: bool = False
) -> list[Value]:
    shape = _known(element_shape.sizes) if element_shape else None
    return [ir.constant(0, INT32), TensorList((), dtype.dtype, shape, dynamic_size).resized(integer(length))]


@operator("TensorArrayWriteV3")
def array_write(handle: Node, index: Node, item: Node, flow: TensorList) -> TensorList:
    return flow.put(index, item)


@operator("TensorArrayReadV3")
def array_read(handle: Node, index: Node, flow: TensorList) -> Node:
    return flow.get(index)


@operator("TensorArrayGatherV3")
def array_gather(handle: Node, indices: Node, flow: TensorList, *, element_shape: DeclaredShape | None = None) -> Node:
    return gather(flow.expecting(_known(element_shape.sizes) if element_shape else None), indices)


@operator("TensorArrayScatterV3")
def array_scatter(handle: Node, indices: Node, x: Node, flow: TensorList) -> TensorList:
    return _scattered(flow, indices, x)


@operator("TensorArrayConcatV3")
def array_concat(handle: Node, flow: TensorList) -> list[Node]:
    return concat(flow)


@operator("TensorArraySplitV3")
def array_split(handle: Node, x: Node, lengths: Node, flow: TensorList) -> TensorList:
    return flow.holding(tuple(ir.split(x, ir.sizes_of(lengths))))


@operator("TensorArraySizeV3")
def array_size(handle: Node, flow: TensorList) -> Node:
    return length_of(flow)


@operator("TensorArrayCloseV3")
def array_close(handle: Node) -> Node:
    return handle
