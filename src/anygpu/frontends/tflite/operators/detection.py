"""Choosing among a detector's boxes. Results have a fixed capacity, and hold zeros past their count."""

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.common import integer
from anygpu.frontends.tflite.flatbuffer import parse_flexbuffer
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, FLOAT32_MAX, INT32


@operator("NON_MAX_SUPPRESSION_V4")
def non_max_suppression_v4(
    boxes: Node, scores: Node, max_count: Node, iou_threshold: Node, score_threshold: Node
) -> tuple[Node, Node]:
    indices, _, count = ir.non_max_suppression(boxes, scores, integer(max_count), iou_threshold, score_threshold)
    return indices, count


@operator("NON_MAX_SUPPRESSION_V5")
def non_max_suppression_v5(
    boxes: Node, scores: Node, max_count: Node, iou_threshold: Node, score_threshold: Node, sigma: Node
) -> tuple[Node, Node, Node]:
    return ir.non_max_suppression(boxes, scores, integer(max_count), iou_threshold, score_threshold, sigma)


@operator("TFLite_Detection_PostProcess", custom=parse_flexbuffer)
def detection_postprocess(
    encodings: Node,
    predictions: Node,
    anchors: Node,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Node]:
    """SSD's last stage. It gives boxes, classes, scores and a count, all as floats."""
    if encodings.shape[0] != 1 or predictions.ndim != 3 or predictions.shape[2] - num_classes not in (0, 1):
        raise InputError(f"it takes one picture's scores for {num_classes} classes, not shape {predictions.shape}.")
    centres = encodings[0, :, :2] / np.array([y_scale, x_scale], FLOAT32) * anchors[:, 2:] + anchors[:, :2]
    halves = ir.elementwise("exp", encodings[0, :, 2:4] / np.array([h_scale, w_scale], FLOAT32)) * anchors[:, 2:] / 2
    boxes = ir.concat([centres - halves, centres + halves], 1)
    # A column for the background may come first.
    scores = predictions[0, :, -num_classes:]
    thresholds = (nms_iou_threshold, _just_below(nms_score_threshold))
    if use_regular_nms:
        *found, count = _by_class(boxes, scores, max_detections, detections_per_class, thresholds)
    else:
        *found, count = _by_best_class(boxes, scores, max_detections, max_classes_per_detection, thresholds)
    capacity = max_detections * max_classes_per_detection
    padded = [ir.pad(x, [(0, capacity - x.shape[0])] + [(0, 0)] * (x.ndim - 1))[None] for x in found]
    return [*padded, count[None]]


def _just_below(threshold: float) -> float:
    """Here a score equal to the threshold counts. GPUs may flush the number next to 0 to 0."""
    below = np.nextafter(np.float32(threshold), np.float32(-np.inf))
    return float(below if threshold else -np.finfo(FLOAT32).smallest_normal)


def _by_best_class(boxes: Node, scores: Node, most: int, classes: int, thresholds: tuple[float, float]) -> list[Node]:
    """Suppress by each box's best score, and list the best classes of the boxes that remain."""
    chosen, _, count = ir.non_max_suppression(
        boxes, ir.reduce("max", scores, 1), most, *thresholds, suppress_equal=False
    )
    listed = min(classes, int(scores.shape[1]))
    best, labels = ir.topk(ir.take(scores, chosen, trusted=True), listed)
    valid = (ir.iota(most, INT32) < count)[:, None] & (ir.iota(classes) < listed)
    corners = ir.where(valid[..., None], ir.take(boxes, chosen, trusted=True)[:, None], 0)
    rows = [ir.where(valid, ir.pad(x, [(0, 0), (0, classes - listed)]), 0) for x in (labels, best)]
    return [ir.reshape(corners, (-1, 4)), *(ir.reshape(x, (-1,)) for x in rows), count]


def _by_class(boxes: Node, scores: Node, most: int, per_class: int, thresholds: tuple[float, float]) -> list[Node]:
    """Suppress within each class, and keep the best of all."""
    each = min(per_class, most)
    chosen, kept, counts = ir.non_max_suppression(boxes, ir.transpose(scores), each, *thresholds, suppress_equal=False)
    kept = ir.reshape(ir.where(ir.iota(each, INT32) < counts[:, None], kept, -FLOAT32_MAX), (-1,))
    best, places = ir.topk(kept, min(most, int(kept.size)))
    count = ir.minimum(ir.reduce("sum", counts), most)
    valid = ir.iota(best.size, INT32) < count
    corners = ir.take(boxes, ir.take(ir.reshape(chosen, (-1,)), places, trusted=True), trusted=True)
    return [ir.where(valid[:, None], corners, 0), ir.where(valid, places / each, 0), ir.where(valid, best, 0), count]
