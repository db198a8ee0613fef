"""Operators on sets, whose results have a length that the data decides."""

from anygpu.errors import InputError
from anygpu.frontends.common import integer
from anygpu.frontends.tfjs.operators.indexing import where
from anygpu.frontends.tfjs.operators.operands import as_int
from anygpu.frontends.tfjs.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32


@operator("Unique", "UniqueV2")
def unique(x: Node, axis: Node | None = None) -> list[Node]:
    """The distinct slices in order of first appearance, and for each slice its place among them."""
    along = 0 if axis is None or axis.size == 0 else integer(axis)
    count = x.shape[ir.normal_axis(along, x.ndim)]
    if count == 0:
        return [x, ir.full((0,), 0, INT32)]
    found = ir.distinct_rows(ir.reshape(ir.moveaxis(x, along, 0), (count, -1)), by_value=False)
    return [ir.take(x, found.firsts[: ir.sizes_of(found.total)[0]], along, trusted=True), as_int(found.places)]


@operator("ListDiff")
def list_diff(x: Node, unwanted: Node) -> list[Node]:
    if x.ndim != 1 or unwanted.ndim != 1:
        raise InputError(f"needs two vectors, not shapes {x.shape} and {unwanted.shape}.")
    kept = where(~ir.reduce("max", ir.equal(x[:, None], unwanted), -1))[:, 0]
    return [ir.take(x, kept, trusted=True), kept]
