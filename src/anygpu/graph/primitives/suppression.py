"""Non-maximum suppression of boxes."""

import numpy as np

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph.dtypes import FLOAT32, INT32, Array
from anygpu.graph.node import Node, Primitive
from anygpu.graph.primitives.constants import Operand, as_tensor, scalar_of
from anygpu.graph.primitives.elementwise import cast
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.views import broadcast_shapes, broadcast_to, full, reshape, with_rank

__all__ = ["Suppress", "non_max_suppression"]

# One workgroup goes through a row of boxes several times, and its threads may only loop so often.
_MOST_BOXES = 2**21


class Suppress(Primitive):
    soft: bool
    suppress_equal: bool

    writes_anywhere = may_jump = True
    title = "NonMaxSuppression"

    def evaluate(self, node: Node, shape: tuple[int, ...], *operands: Array) -> Array:
        boxes, scores, most_overlap, least, sigma = operands
        table = np.zeros(shape, FLOAT32)
        too_close = np.greater_equal if self.suppress_equal else np.greater
        for row in np.ndindex(shape[:-2]):
            alive = np.flatnonzero(scores[row] > least)
            remaining, count = scores[row][alive], 0
            while alive.size and count < shape[-2] - 1:
                best = remaining.argmax()
                table[row][count] = alive[best], remaining[best]
                overlaps = _overlaps(boxes[row][alive], best)
                if sigma > 0:
                    remaining = remaining * np.exp(-0.5 / sigma * overlaps * overlaps)
                kept = ~too_close(overlaps, most_overlap) & (remaining > least)
                kept[best] = False
                alive, remaining, count = alive[kept], remaining[kept], count + 1
            table[row][-1, 0] = count
        return table


def _overlaps(boxes: Array, chosen: np.intp) -> Array:
    """Each box's intersection over union with the chosen one."""
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    common = np.maximum(np.minimum(high, high[chosen]) - np.maximum(low, low[chosen]), 0).prod(1)
    return np.where(common > 0, common / (areas + areas[chosen] - common), 0)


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
    table = emit(Suppress(soft=soft, suppress_equal=suppress_equal), inputs, (*batch, max_count + 1, 2), FLOAT32)
    return cast(table[..., :-1, 0], INT32), table[..., :-1, 1], cast(table[..., -1, 0], INT32)
