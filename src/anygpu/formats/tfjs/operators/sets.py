"""Operators on sets, whose results have a length that the data decides."""

from anygpu import operations as ops
from anygpu.dtypes import INT32
from anygpu.errors import InputError
from anygpu.formats.tfjs.operators.indexing import where
from anygpu.formats.tfjs.operators.operands import as_int, integer
from anygpu.formats.tfjs.registry import operator
from anygpu.operations import Tensor


@operator("Unique", "UniqueV2")
def unique(x: Tensor, axis: Tensor | None = None) -> list[Tensor]:
    """The distinct slices in order of first appearance, and for each slice its place among them."""
    along = 0 if axis is None or axis.size == 0 else integer(axis)
    count = x.shape[ops.normal_axis(along, x.ndim)]
    if count == 0:
        return [x, ops.full((0,), 0, INT32)]
    found = ops.distinct_rows(ops.reshape(ops.moveaxis(x, along, 0), (count, -1)), by_value=False)
    return [ops.take(x, found.firsts[: ops.sizes_of(found.total)[0]], along, trusted=True), as_int(found.places)]


@operator("ListDiff")
def list_diff(x: Tensor, unwanted: Tensor) -> list[Tensor]:
    if x.ndim != 1 or unwanted.ndim != 1:
        raise InputError(f"needs two vectors, not shapes {x.shape} and {unwanted.shape}.")
    kept = where(~ops.reduce("max", ops.equal(x[:, None], unwanted), -1))[:, 0]
    return [ops.take(x, kept, trusted=True), kept]
