"""Operations on pictures, (batch, height, width, channels), and on boxes. They follow TensorFlow.js."""

import math
from collections.abc import Sequence

import numpy as np

from anygpu.api.feeds import host_array
from anygpu.api.tensors.arguments import listed, one_of, real, whole, wholes
from anygpu.api.tensors.core import Operand, Tensor, apply, apply_many, as_tensor, holds_tensor
from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32

__all__ = ["crop_and_resize", "flip_left_right", "non_max_suppression", "resize", "rotate_with_offset"]

_METHODS = ("bilinear", "nearest")


def resize(
    images: Operand,
    size: int | Sequence[int],
    method: str = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    """Resize to (height, width). Bilinear results are float32, and nearest ones keep the dtype."""
    if align_corners and half_pixel_centers:
        raise InputError("resize: align_corners and half_pixel_centers exclude each other.")
    return apply(
        "resize",
        ir.resize_image,
        images,
        size=wholes("resize", "size", size, 2, 1),
        method=one_of("resize", "method", method, _METHODS),
        align_corners=bool(align_corners),
        half_pixel_centers=bool(half_pixel_centers),
    )


def crop_and_resize(
    images: Operand,
    boxes: Operand,
    box_indices: Operand,
    size: int | Sequence[int],
    method: str = "bilinear",
    fill: Operand = 0.0,
) -> Tensor:
    """One float32 picture for each box (y1, x1, y2, x2), cut from the picture that its index names.

    0 and 1 are the centres of the outermost pixels, and `fill` is what lies beyond them.
    """
    name = "crop_and_resize"
    options = {"size": wholes(name, "size", size, 2, 1), "method": one_of(name, "method", method, _METHODS)}
    if isinstance(box_indices, list | tuple) and not box_indices:
        box_indices = np.zeros(0, INT32)
    return apply(name, _cropped, images, boxes, box_indices, fill, **options)


def flip_left_right(images: Operand) -> Tensor:
    """Mirror each picture."""
    return apply("flip_left_right", ir.flip_left_right, images)


def rotate_with_offset(images: Operand, radians: Operand, fill: Operand = 0, center: Operand = 0.5) -> Tensor:
    """Turn pictures anticlockwise, taking the nearest pixels.

    `center` is a fraction of the size, or an (x, y) pair of them. `fill` is a number, or one for each channel.
    """
    name = "rotate_with_offset"
    images, angle = as_tensor(name, images), as_tensor(name, radians)
    if angle.size != 1 or images.ndim != 4:
        found = f"shapes {images._value.shape} and {angle.shape}"
        raise InputError(f"{name}: needs pictures (batch, height, width, channels) and one angle, not {found}.")
    if not holds_tensor(fill):
        fill = _filling(name, fill, images)
    if holds_tensor(center):
        return apply(name, _rotated_about, images, angle, fill, center)
    fractions = tuple(real(name, "center", part) for part in listed(center))
    if not holds_tensor(radians):
        angle = as_tensor(name, ir.angle_terms(float(host_array(radians).item())))
    elif angle._value.angle is not None:
        angle = Tensor(angle._value.angle)
    return apply(name, ir.rotate_with_offset, images, angle, fill, center=fractions)


def non_max_suppression(
    boxes: Operand,
    scores: Operand,
    max_count: int,
    iou_threshold: Operand = 0.5,
    score_threshold: Operand = -math.inf,
    soft_sigma: Operand = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose boxes best first, dropping those that overlap a chosen one. Returns indices, scores and their count.

    `boxes` is (..., n, 4) and `scores` is (..., n). The first two results are padded with 0 to `max_count`, so that
    nothing has to be read back. A positive `soft_sigma` also lowers the scores of the boxes that overlap less.
    """
    name = "non_max_suppression"
    if isinstance(iou_threshold, int | float) and not 0 <= iou_threshold <= 1:
        raise InputError(f"{name}: iou_threshold must lie between 0 and 1, not {iou_threshold}.")
    if isinstance(soft_sigma, int | float) and not soft_sigma >= 0:
        raise InputError(f"{name}: soft_sigma must be at least 0, not {soft_sigma}.")
    # Plain suppression has a simpler kernel, which a constant 0 chooses.
    softness = [] if isinstance(soft_sigma, int | float) and soft_sigma == 0 else [soft_sigma]
    operands = (boxes, scores, iou_threshold, score_threshold, *softness)
    indices, kept, count = apply_many(name, _suppressed, *operands, max_count=whole(name, "max_count", max_count, 0))
    return indices, kept, count


def _filling(name: str, fill: Operand, images: Tensor) -> Operand:
    values = [real(name, "fill", part) for part in listed(fill)]
    if len(values) == 3 and images._value.shape[3] == 4:
        values.append(255)
    if images.dtype.kind in "iu":
        limits = np.iinfo(images.dtype)
        if not all(limits.min <= value <= limits.max for value in values):
            raise InputError(f"{name}: fill {fill!r} does not fit in {images.dtype}.")
    return np.array(values[0] if len(values) == 1 else values, images.dtype)


def _cropped(images: Node, boxes: Node, which: Node, fill: Node, size: Sequence[int], method: str) -> Node:
    return ir.crop_and_resize(images, boxes, which, size, method, fill)


def _rotated_about(images: Node, angle: Node, fill: Node, center: Node) -> Node:
    """A centre that is known only at run time makes the rotation a general warp."""
    if center.ndim > 1 or center.size not in (1, 2):
        raise InputError(f"center must be one or two numbers, not shape {center.shape}.")
    fractions, angle = ir.reshape(ir.cast(center, FLOAT32), [-1]), ir.reshape(ir.cast(angle, FLOAT32), [])
    x, y = fractions[0] * images.shape[2], fractions[-1] * images.shape[1]
    cos, sin, zero = ir.elementwise("cos", angle), ir.elementwise("sin", angle), ir.constant(0, FLOAT32)
    matrix = ir.stack([cos, -sin, x - x * cos + y * sin, sin, cos, y - x * sin - y * cos, zero, zero])
    return ir.transform_image(images, matrix[None], None, "nearest", "constant", fill)


def _suppressed(boxes: Node, scores: Node, *settings: Node, max_count: int) -> Sequence[Node]:
    iou_threshold, score_threshold, *softness = settings
    sigma = softness[0] if softness else 0.0
    return ir.non_max_suppression(boxes, scores, max_count, iou_threshold, score_threshold, sigma)
