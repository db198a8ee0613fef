"""Operations whose results depend on which elements the data picks. Each result has a fixed capacity."""

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph import neutral
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32, INT64
from anygpu.graph.expr import Dim, product
from anygpu.graph.ir.core import Operand, as_tensor, constant, emit, scalar_of
from anygpu.graph.ir.maths import cast, maximum, scan, where
from anygpu.graph.ir.views import broadcast_shapes, broadcast_to, full, iota, reshape, stack, with_rank
from anygpu.graph.node import Node

# One workgroup goes through a row of boxes several times, and its threads may only loop so often.
_MOST_BOXES = 2**21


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
        blank = emit("scatter", (blank, rows, index), blank.shape, rows.dtype, follows=follows, trusted=True, kind=kind)
    return blank[:count]


def non_max_suppression(
    boxes: Node,
    scores: Node,
    max_count: int,
    iou_threshold: Operand,
    score_threshold: Operand,
    soft_sigma: Operand = 0.0,
    suppress_equal: bool = True,
) -> tuple[Node, Node, Node]:
    """Choose boxes best first, with ties to the lower index. Returns indices and scores, padded with 0, and a count.

    `boxes` is (..., n, 4), two opposite corners each, and `scores` is (..., n); their leading axes broadcast.
    Only scores above `score_threshold` count. A chosen box removes those that overlap it by more than
    `iou_threshold`, or by just that much if `suppress_equal`, and scales the other scores by
    exp(-iou^2 / (2 soft_sigma)) if `soft_sigma` is positive.
    """
    if boxes.ndim < 2 or scores.ndim < 1 or boxes.shape[-2:] != (scores.shape[-1], 4):
        raise InputError(
            f"non_max_suppression: needs boxes (..., n, 4) and scores (..., n), not {boxes.shape} and {scores.shape}."
        )
    if max_count < 0:
        raise InputError(f"non_max_suppression: max_count is {max_count}, but cannot be negative.")
    settings = [cast(as_tensor(value, FLOAT32), FLOAT32) for value in (iou_threshold, score_threshold, soft_sigma)]
    if any(setting.size != 1 for setting in settings):
        raise InputError("non_max_suppression: the thresholds and soft_sigma must each be one number.")
    batch, length = broadcast_shapes(boxes.shape[:-2], scores.shape[:-1]), scores.shape[-1]
    if length > _MOST_BOXES or max_count > _MOST_BOXES:
        raise UnsupportedError(
            f"non_max_suppression: chooses {max_count} of {length} boxes, but neither may exceed {_MOST_BOXES:,}."
        )
    if length == 0 or max_count == 0:
        return full((*batch, max_count), 0, INT32), full((*batch, max_count), 0, FLOAT32), full(batch, 0, INT32)
    inputs = [
        broadcast_to(with_rank(cast(boxes, FLOAT32), len(batch) + 2), (*batch, length, 4)),
        broadcast_to(with_rank(cast(scores, FLOAT32), len(batch) + 1), (*batch, length)),
        *(reshape(setting, ()) for setting in settings),
    ]
    soft = scalar_of(settings[2]) != 0
    # Rows of (index, score), and a last one that starts with the count.
    table = emit("suppress", inputs, (*batch, max_count + 1, 2), FLOAT32, soft=soft, suppress_equal=suppress_equal)
    return cast(table[..., :-1, 0], INT32), table[..., :-1, 1], cast(table[..., -1, 0], INT32)
