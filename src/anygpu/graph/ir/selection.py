"""Operations whose results depend on which elements the data picks. Each result has a fixed capacity."""

from anygpu.errors import InputError
from anygpu.graph.dtypes import BOOL, INT32, INT64
from anygpu.graph.expr import Dim, product
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import constant
from anygpu.graph.primitives.elementwise import cast, iota, maximum, where
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.indexing import Scatter
from anygpu.graph.primitives.joins import stack
from anygpu.graph.primitives.reductions import scan
from anygpu.graph.primitives.views import full, reshape
from anygpu.graph.reductions import neutral

__all__ = ["nonzero", "segment_reduce"]


def segment_reduce(kind: str, x: Node, ids: Node, count: Dim) -> Node:
    """The sum, mean, prod, max or min of the rows of x that have each id below `count`. Other ids are left out.

    `ids` has the shape of x's first axes, in any order. An empty segment holds the neutral value, or 0 for the mean.
    """
    if ids.dtype.kind not in "iu" or ids.shape != x.shape[: ids.ndim] or count < 0:
        raise InputError(
            f"segment ids must be integers that match the first axes of shape {x.shape}, and their count at least 0. "
            f"They are {ids.dtype} of shape {ids.shape}, and the count is {count}."
        )
    rest = x.shape[ids.ndim :]
    if kind == "mean":
        members = segment_reduce("sum", full(ids.shape, 1, INT32), ids, count)
        divisors = reshape(maximum(members, 1), (count,) + (1,) * len(rest))
        return cast(segment_reduce("sum", x, ids, count) / divisors, x.dtype)
    ids = reshape(cast(ids, INT64), (ids.size,))
    rows = reshape(x, (ids.size, *rest))
    return _placed(rows, ids, (ids >= 0) & (ids < count), count, neutral(kind, x.dtype), kind)


def nonzero(x: Node) -> tuple[Node, Node]:
    """The positions of the elements that are not 0, as (x.size, rank) padded with 0, and how many there are."""
    if x.size == 0:
        return full((0, x.ndim), 0, INT64), constant(0, INT64)
    chosen = reshape(cast(x, BOOL), (x.size,))
    counts = scan("sum", chosen, 0)
    offsets = _placed(iota(x.size), counts - 1, chosen, x.size, 0, "set")
    columns = [offsets / product(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape)]
    return stack(columns, 1) if columns else full((1, 0), 0, INT64), counts[-1]


def _placed(rows: Node, places: Node, wanted: Node, count: Dim, fill: float, kind: str) -> Node:
    """Scatter the wanted rows into `count` rows of `fill`. The others go to a spare row, which is dropped."""
    blank = full((count + 1, *rows.shape[1:]), fill, rows.dtype)
    if rows.size != 0:
        index = reshape(where(wanted, places, count), rows.shape[:1] + (1,) * (rows.ndim - 1))
        follows = (None, *range(1, rows.ndim))
        blank = emit(Scatter(follows, True, kind), (blank, rows, index), blank.shape, rows.dtype)
    return blank[:count]
