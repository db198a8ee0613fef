"""Gathers, scatters and selections."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from anygpu import operations as ops
from anygpu.dtypes import INT32, INT64
from anygpu.errors import InputError
from anygpu.expr import example
from anygpu.formats.onnx.operators.operands import one_size, scalar, widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor, masks
from anygpu.operations.budget import require_size

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_SCATTER_KINDS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take_along_axis(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return ops.gather_nd(x, indices, batch_dims)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scattered(lambda data, new, kind: ops.put_along_axis(data, indices, new, axis, kind), x, updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    result = _scattered(lambda data, new, kind: ops.scatter_nd(data, indices, new, kind), x, updates, reduction)
    return masks.settled(result)


def _scattered(
    scatter: Callable[[Tensor, Tensor, str], Tensor], x: Tensor, updates: Tensor, reduction: Reduction
) -> Tensor:
    if reduction != "mean":
        return scatter(x, updates, _SCATTER_KINDS[reduction])
    floating = x.dtype.kind == "f"
    total = scatter(widened(x) if floating else ops.cast(x, INT64), updates, "sum")
    count = scatter(ops.full(x.shape, 1, INT32), ops.full(updates.shape, 1, INT32), "sum")
    return ops.cast(total / count if floating else ops.floor_divide(total, count), x.dtype)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = one_size(depth, "depth")
    if count < 1 or values.shape != (2,):
        raise InputError(f"needs a positive depth and two values, but got {count} and shape {values.shape}.")
    require_size((*indices.shape, count), "the result")
    indices = ops.cast(indices, INT64)
    return ops.where(ops.one_hot(ops.where(indices < 0, indices + count, indices), count, axis), values[1], values[0])


@operator("TopK")
def topk(x: Tensor, k: Tensor, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """Without `sorted` any order will do, so the sorted one does."""
    return ops.topk(x, one_size(k, "k"), axis, largest)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return ops.transpose(masks.positions_of(x))


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: bool = False,
) -> Tensor:
    """Rows of (picture, class, box)."""
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InputError(
            f"needs boxes (batch, n, 4) and scores (batch, classes, n), not {boxes.shape}, {scores.shape}."
        )
    if center_point_box:
        centres, reach = boxes[..., :2], boxes[..., 2:] / 2
        boxes = ops.concat([centres - reach, centres + reach], -1)
    most = 0 if max_output_boxes_per_class is None else max(int(one_size(max_output_boxes_per_class, "the limit")), 0)
    # Exporters write a huge limit to mean none. Rounding the capacity up lets one plan serve many lengths.
    ample = 1 << example(boxes.shape[1]).bit_length()
    most = ample if most > ample >= boxes.shape[1] else most
    overlap = 0.0 if iou_threshold is None else scalar(iou_threshold, "iou_threshold")
    least = -math.inf if score_threshold is None else scalar(score_threshold, "score_threshold")
    chosen, _, counts = ops.non_max_suppression(boxes[:, None], scores, most, overlap, least, suppress_equal=False)
    places, total = ops.nonzero(ops.iota(most, INT32) < counts[..., None])
    rows = ops.concat([places[:, :2], ops.cast(ops.gather_nd(chosen, places), INT64)[:, None]], 1)
    return rows[: one_size(total, "the count")]
