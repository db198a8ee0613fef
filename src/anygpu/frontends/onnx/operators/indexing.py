"""Gathers, scatters and selections."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import one_size, scalar, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_size
from anygpu.graph.dtypes import INT32, INT64
from anygpu.graph.expr import example
from anygpu.graph.ir import masks

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_SCATTER_KINDS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@operator("Gather")
def gather(x: Node, indices: Node, *, axis: int = 0) -> Node:
    return ir.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Node, indices: Node, *, axis: int = 0) -> Node:
    return ir.take_along_axis(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return ir.gather_nd(x, indices, batch_dims)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: Reduction = "none") -> Node:
    return _scattered(lambda data, new, kind: ir.put_along_axis(data, indices, new, axis, kind), x, updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Node, indices: Node, updates: Node, *, reduction: Reduction = "none") -> Node:
    result = _scattered(lambda data, new, kind: ir.scatter_nd(data, indices, new, kind), x, updates, reduction)
    return masks.settled(result)


def _scattered(scatter: Callable[[Node, Node, str], Node], x: Node, updates: Node, reduction: Reduction) -> Node:
    if reduction != "mean":
        return scatter(x, updates, _SCATTER_KINDS[reduction])
    floating = x.dtype.kind == "f"
    total = scatter(widened(x) if floating else ir.cast(x, INT64), updates, "sum")
    count = scatter(ir.full(x.shape, 1, INT32), ir.full(updates.shape, 1, INT32), "sum")
    return ir.cast(total / count if floating else ir.floor_divide(total, count), x.dtype)


@operator("OneHot")
def one_hot(indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    count = one_size(depth, "depth")
    if count < 1 or values.shape != (2,):
        raise InputError(f"needs a positive depth and two values, but got {count} and shape {values.shape}.")
    require_size((*indices.shape, count), "the result")
    indices = ir.cast(indices, INT64)
    return ir.where(ir.one_hot(ir.where(indices < 0, indices + count, indices), count, axis), values[1], values[0])


@operator("TopK")
def topk(x: Node, k: Node, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Node, Node]:
    """Without `sorted` any order will do, so the sorted one does."""
    return ir.topk(x, one_size(k, "k"), axis, largest)


@operator("NonZero")
def nonzero(x: Node) -> Node:
    return ir.transpose(masks.positions_of(x))


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Node,
    scores: Node,
    max_output_boxes_per_class: Node | None = None,
    iou_threshold: Node | None = None,
    score_threshold: Node | None = None,
    *,
    center_point_box: bool = False,
) -> Node:
    """Rows of (picture, class, box)."""
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InputError(
            f"needs boxes (batch, n, 4) and scores (batch, classes, n), not {boxes.shape}, {scores.shape}."
        )
    if center_point_box:
        centres, reach = boxes[..., :2], boxes[..., 2:] / 2
        boxes = ir.concat([centres - reach, centres + reach], -1)
    most = 0 if max_output_boxes_per_class is None else max(int(one_size(max_output_boxes_per_class, "the limit")), 0)
    # Exporters write a huge limit to mean none. Rounding the capacity up lets one plan serve many lengths.
    ample = 1 << example(boxes.shape[1]).bit_length()
    most = ample if most > ample >= boxes.shape[1] else most
    overlap = 0.0 if iou_threshold is None else scalar(iou_threshold, "iou_threshold")
    least = -math.inf if score_threshold is None else scalar(score_threshold, "score_threshold")
    chosen, _, counts = ir.non_max_suppression(boxes[:, None], scores, most, overlap, least, suppress_equal=False)
    places, total = ir.nonzero(ir.iota(most, INT32) < counts[..., None])
    rows = ir.concat([places[:, :2], ir.cast(ir.gather_nd(chosen, places), INT64)[:, None]], 1)
    return rows[: one_size(total, "the count")]
