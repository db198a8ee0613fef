"""Resampling of pictures, and the choice among boxes."""

import math
from typing import Literal

from anygpu.frontends.common import integer, integers, size_in
from anygpu.frontends.tfjs.operators.operands import as_float, as_int
from anygpu.frontends.tfjs.registry import operator
from anygpu.graph import Node, ir


@operator("ResizeBilinear")
def resize_bilinear(x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Node:
    return ir.resize_image(as_float(x), ir.sizes_of(size), "bilinear", align_corners, half_pixel_centers)


@operator("ResizeNearestNeighbor")
def resize_nearest(x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Node:
    return ir.resize_image(x, ir.sizes_of(size), "nearest", align_corners, half_pixel_centers)


@operator("CropAndResize")
def crop_and_resize(
    images: Node,
    boxes: Node,
    box_indices: Node,
    size: Node,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Node:
    return ir.crop_and_resize(as_float(images), boxes, as_int(box_indices), integers(size), method, extrapolation_value)


@operator("ImageProjectiveTransformV3")
def transform(
    images: Node,
    matrices: Node,
    size: Node,
    fill: Node,
    *,
    interpolation: Literal["NEAREST", "BILINEAR"],
    fill_mode: Literal["CONSTANT", "REFLECT", "WRAP", "NEAREST"] = "CONSTANT",
) -> Node:
    value = ir.number_of(fill, "the fill")
    return ir.transform_image(images, matrices, integers(size), interpolation.lower(), fill_mode.lower(), value)


@operator("NonMaxSuppressionV5")
def soft_suppression(
    boxes: Node,
    scores: Node,
    most: Node,
    iou: Node,
    least: Node | None = None,
    sigma: Node | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Node]:
    least_score = -math.inf if least is None else ir.reshape(least, ())
    softness = 0.0 if sigma is None else float(ir.number_of(sigma, "sigma"))
    indices, kept, count = ir.non_max_suppression(
        boxes, scores, integer(most), ir.reshape(iou, ()), least_score, softness
    )
    if pad_to_max_output_size:
        return [indices, kept, count]
    length = size_in(count)
    return [indices[:length], kept[:length], count]


@operator("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4")
def suppression(
    boxes: Node,
    scores: Node,
    most: Node,
    iou: Node,
    least: Node | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Node]:
    indices, _, count = soft_suppression(boxes, scores, most, iou, least, pad_to_max_output_size=pad_to_max_output_size)
    return [indices, count]
