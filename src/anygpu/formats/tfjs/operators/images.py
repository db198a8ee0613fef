"""Resampling of pictures, and the choice among boxes."""

import math
from typing import Literal

from anygpu import operations as ops
from anygpu.formats.tfjs.operators.operands import as_float, as_int, integer, integers, size_in
from anygpu.formats.tfjs.registry import operator
from anygpu.operations import Tensor


@operator("ResizeBilinear")
def resize_bilinear(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    return ops.resize_image(as_float(x), ops.sizes_of(size), "bilinear", align_corners, half_pixel_centers)


@operator("ResizeNearestNeighbor")
def resize_nearest(x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Tensor:
    return ops.resize_image(x, ops.sizes_of(size), "nearest", align_corners, half_pixel_centers)


@operator("CropAndResize")
def crop_and_resize(
    images: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    size: Tensor,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    return ops.crop_and_resize(
        as_float(images), boxes, as_int(box_indices), integers(size), method, extrapolation_value
    )


@operator("ImageProjectiveTransformV3")
def transform(
    images: Tensor,
    matrices: Tensor,
    size: Tensor,
    fill: Tensor,
    *,
    interpolation: Literal["NEAREST", "BILINEAR"],
    fill_mode: Literal["CONSTANT", "REFLECT", "WRAP", "NEAREST"] = "CONSTANT",
) -> Tensor:
    value = ops.number_of(fill, "the fill")
    return ops.transform_image(images, matrices, integers(size), interpolation.lower(), fill_mode.lower(), value)


@operator("NonMaxSuppressionV5")
def soft_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    iou: Tensor,
    least: Tensor | None = None,
    sigma: Tensor | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Tensor]:
    least_score = -math.inf if least is None else ops.reshape(least, ())
    softness = 0.0 if sigma is None else float(ops.number_of(sigma, "sigma"))
    indices, kept, count = ops.non_max_suppression(
        boxes, scores, integer(most), ops.reshape(iou, ()), least_score, softness
    )
    if pad_to_max_output_size:
        return [indices, kept, count]
    length = size_in(count)
    return [indices[:length], kept[:length], count]


@operator("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4")
def suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    iou: Tensor,
    least: Tensor | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Tensor]:
    indices, _, count = soft_suppression(boxes, scores, most, iou, least, pad_to_max_output_size=pad_to_max_output_size)
    return [indices, count]
