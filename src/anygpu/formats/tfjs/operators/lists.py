"""TensorList and TensorArray.

A TensorArray has a handle, and a flow value that each write passes to the next. Here the flow holds the contents.
"""

from collections.abc import Sequence
from dataclasses import replace

from anygpu import operations as ops
from anygpu.dtypes import INT32
from anygpu.errors import InputError
from anygpu.expr import Dim, Shape
from anygpu.formats.tfjs.attributes import DataType, DeclaredShape
from anygpu.formats.tfjs.operators.operands import as_int, integer, integers
from anygpu.formats.tfjs.registry import operator
from anygpu.formats.tfjs.values import TensorList, Value
from anygpu.operations import Tensor


def _known(sizes: Sequence[Dim] | None) -> Shape | None:
    return None if sizes is None or any(size < 0 for size in sizes) else tuple(sizes)


def _shape_in(shape: Tensor) -> Shape | None:
    """A scalar -1 stands for an unknown rank."""
    return _known(ops.sizes_of(shape))


@operator("TensorListReserve")
def reserve(shape: Tensor, length: Tensor, *, element_dtype: DataType) -> TensorList:
    return TensorList((), element_dtype.dtype, _shape_in(shape)).resized(integer(length))


@operator("EmptyTensorList")
def empty(shape: Tensor, most: Tensor, *, element_dtype: DataType) -> TensorList:
    return TensorList((), element_dtype.dtype, _shape_in(shape))


@operator("TensorListFromTensor")
def from_tensor(x: Tensor, shape: Tensor) -> TensorList:
    if x.ndim == 0:
        raise InputError("a scalar cannot become a list.")
    return TensorList(x, x.dtype)


@operator("TensorListLength")
def length_of(items: TensorList) -> Tensor:
    return ops.sizes(items.length, INT32)


@operator("TensorListResize")
def resize(items: TensorList, length: Tensor) -> TensorList:
    return items.resized(integer(length))


@operator("TensorListGetItem")
def get_item(items: TensorList, index: Tensor, shape: Tensor) -> Tensor:
    return items.expecting(_shape_in(shape)).get(index)


@operator("TensorListSetItem")
def set_item(
    items: TensorList, index: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    return replace(items, grows=resize_if_index_out_of_bounds).put(index, item)


@operator("TensorListPushBack")
def push(items: TensorList, item: Tensor) -> TensorList:
    if isinstance(items.items, Tensor) and items.item_shape == item.shape:
        return items.holding(ops.concat([items.items, item[None]]))
    return items.holding((*items.apart(), item))


@operator("TensorListPopBack")
def pop(items: TensorList, shape: Tensor) -> list[Value]:
    last = int(items.length) - 1
    item = get_item(items, ops.constant(last, INT32), shape)
    return [items.resized(last), item]


@operator("TensorListStack")
def stack(items: TensorList, shape: Tensor, *, num_elements: int = -1) -> Tensor:
    if num_elements >= 0 and items.length != num_elements:
        raise InputError(f"the list has {items.length} items, not {num_elements}.")
    return items.expecting(_shape_in(shape)).stacked()


@operator("TensorListGather")
def gather(items: TensorList, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    items = items.expecting(None if shape is None else _shape_in(shape))
    if items.item_shape is None:
        return ops.stack([items.get(ops.constant(index, INT32)) for index in integers(indices)])
    if indices.is_constant and integers(indices) == list(range(int(items.length))):
        return items.stacked()
    return ops.take(items.stacked(), as_int(indices))


@operator("TensorListScatter", "TensorListScatterV2")
def scatter(x: Tensor, indices: Tensor, shape: Tensor, length: Tensor | None = None) -> TensorList:
    count = -1 if length is None else integer(length)
    return _scattered(TensorList((), x.dtype, grows=count < 0).resized(max(count, 0)), indices, x)


def _scattered(items: TensorList, indices: Tensor, x: Tensor) -> TensorList:
    items = items.expecting(x.shape[1:])
    if items.grows:
        items = items.resized(max(int(items.length), *(index + 1 for index in integers(indices)), 0))
    if indices.is_constant and integers(indices) == list(range(int(items.length))):
        return items.holding(x)
    return items.holding(ops.scatter_nd(items.stacked(), as_int(indices)[:, None], x))


@operator("TensorListConcat", "TensorListConcatV2")
def concat(items: TensorList, *shapes: Tensor, element_shape: DeclaredShape | None = None) -> list[Tensor]:
    if items.length == 0:
        return [ops.full((0, *(items.item_shape or ())[1:]), 0, items.dtype), ops.full((0,), 0, INT32)]
    parts = [items.get(ops.constant(index, INT32)) for index in range(int(items.length))]
    return [ops.concat(parts), ops.sizes([part.shape[0] for part in parts], INT32)]


@operator("TensorListSplit")
def split(x: Tensor, shape: Tensor, lengths: Tensor) -> TensorList:
    return TensorList(tuple(ops.split(x, ops.sizes_of(lengths))), x.dtype)


@operator("TensorArrayV3")
def array(
    length: Tensor, *, dtype: DataType, element_shape: DeclaredShape | None = None, dynamic_size: bool = False
) -> list[Value]:
    shape = _known(element_shape.sizes) if element_shape else None
    return [ops.constant(0, INT32), TensorList((), dtype.dtype, shape, dynamic_size).resized(integer(length))]


@operator("TensorArrayWriteV3")
def array_write(handle: Tensor, index: Tensor, item: Tensor, flow: TensorList) -> TensorList:
    return flow.put(index, item)


@operator("TensorArrayReadV3")
def array_read(handle: Tensor, index: Tensor, flow: TensorList) -> Tensor:
    return flow.get(index)


@operator("TensorArrayGatherV3")
def array_gather(
    handle: Tensor, indices: Tensor, flow: TensorList, *, element_shape: DeclaredShape | None = None
) -> Tensor:
    return gather(flow.expecting(_known(element_shape.sizes) if element_shape else None), indices)


@operator("TensorArrayScatterV3")
def array_scatter(handle: Tensor, indices: Tensor, x: Tensor, flow: TensorList) -> TensorList:
    return _scattered(flow, indices, x)


@operator("TensorArrayConcatV3")
def array_concat(handle: Tensor, flow: TensorList) -> list[Tensor]:
    return concat(flow)


@operator("TensorArraySplitV3")
def array_split(handle: Tensor, x: Tensor, lengths: Tensor, flow: TensorList) -> TensorList:
    return flow.holding(tuple(ops.split(x, ops.sizes_of(lengths))))


@operator("TensorArraySizeV3")
def array_size(handle: Tensor, flow: TensorList) -> Tensor:
    return length_of(flow)


@operator("TensorArrayCloseV3")
def array_close(handle: Tensor) -> Tensor:
    return handle
