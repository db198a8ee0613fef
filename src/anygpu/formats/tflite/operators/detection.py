"""Choosing among a detector's boxes. Results have a fixed capacity, and hold zeros past their count."""

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, FLOAT32_MAX, INT32
from anygpu.errors import InputError
from anygpu.formats.tflite.flatbuffer import parse_flexbuffer
from anygpu.formats.tflite.operators.operands import integer
from anygpu.formats.tflite.registry import operator
from anygpu.operations import Tensor


@operator("NON_MAX_SUPPRESSION_V4")
def non_max_suppression_v4(
    boxes: Tensor, scores: Tensor, max_count: Tensor, iou_threshold: Tensor, score_threshold: Tensor
) -> tuple[Tensor, Tensor]:
    indices, _, count = ops.non_max_suppression(boxes, scores, integer(max_count), iou_threshold, score_threshold)
    return indices, count


@operator("NON_MAX_SUPPRESSION_V5")
def non_max_suppression_v5(
    boxes: Tensor, scores: Tensor, max_count: Tensor, iou_threshold: Tensor, score_threshold: Tensor, sigma: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return ops.non_max_suppression(boxes, scores, integer(max_count), iou_threshold, score_threshold, sigma)


@operator("TFLite_Detection_PostProcess", custom=parse_flexbuffer)
def detection_postprocess(
    encodings: Tensor,
    predictions: Tensor,
    anchors: Tensor,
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
) -> list[Tensor]:
    """SSD's last stage. It gives boxes, classes, scores and a count, all as floats."""
    if encodings.shape[0] != 1 or predictions.ndim != 3 or predictions.shape[2] - num_classes not in (0, 1):
        raise InputError(f"it takes one picture's scores for {num_classes} classes, not shape {predictions.shape}.")
    centres = encodings[0, :, :2] / np.array([y_scale, x_scale], FLOAT32) * anchors[:, 2:] + anchors[:, :2]
    halves = ops.elementwise("exp", encodings[0, :, 2:4] / np.array([h_scale, w_scale], FLOAT32)) * anchors[:, 2:] / 2
    boxes = ops.concat([centres - halves, centres + halves], 1)
    # A column for the background may come first.
    scores = predictions[0, :, -num_classes:]
    thresholds = (nms_iou_threshold, _just_below(nms_score_threshold))
    if use_regular_nms:
        *found, count = _by_class(boxes, scores, max_detections, detections_per_class, thresholds)
    else:
        *found, count = _by_best_class(boxes, scores, max_detections, max_classes_per_detection, thresholds)
    capacity = max_detections * max_classes_per_detection
    padded = [ops.pad(x, [(0, capacity - x.shape[0])] + [(0, 0)] * (x.ndim - 1))[None] for x in found]
    return [*padded, count[None]]


def _just_below(threshold: float) -> float:
    """Here a score equal to the threshold counts. GPUs may flush the number next to 0 to 0."""
    below = np.nextafter(np.float32(threshold), np.float32(-np.inf))
    return float(below if threshold else -np.finfo(FLOAT32).smallest_normal)


def _by_best_class(
    boxes: Tensor, scores: Tensor, most: int, classes: int, thresholds: tuple[float, float]
) -> list[Tensor]:
    """Suppress by each box's best score, and list the best classes of the boxes that remain."""
    chosen, _, count = ops.non_max_suppression(
        boxes, ops.reduce("max", scores, 1), most, *thresholds, suppress_equal=False
    )
    listed = min(classes, int(scores.shape[1]))
    best, labels = ops.topk(ops.take(scores, chosen, trusted=True), listed)
    valid = (ops.iota(most, INT32) < count)[:, None] & (ops.iota(classes) < listed)
    corners = ops.where(valid[..., None], ops.take(boxes, chosen, trusted=True)[:, None], 0)
    rows = [ops.where(valid, ops.pad(x, [(0, 0), (0, classes - listed)]), 0) for x in (labels, best)]
    return [ops.reshape(corners, (-1, 4)), *(ops.reshape(x, (-1,)) for x in rows), count]


def _by_class(
    boxes: Tensor, scores: Tensor, most: int, per_class: int, thresholds: tuple[float, float]
) -> list[Tensor]:
    """Suppress within each class, and keep the best of all."""
    each = min(per_class, most)
    chosen, kept, counts = ops.non_max_suppression(
        boxes, ops.transpose(scores), each, *thresholds, suppress_equal=False
    )
    kept = ops.reshape(ops.where(ops.iota(each, INT32) < counts[:, None], kept, -FLOAT32_MAX), (-1,))
    best, places = ops.topk(kept, min(most, int(kept.size)))
    count = ops.minimum(ops.reduce("sum", counts), most)
    valid = ops.iota(best.size, INT32) < count
    corners = ops.take(boxes, ops.take(ops.reshape(chosen, (-1,)), places, trusted=True), trusted=True)
    return [ops.where(valid[:, None], corners, 0), ops.where(valid, places / each, 0), ops.where(valid, best, 0), count]
