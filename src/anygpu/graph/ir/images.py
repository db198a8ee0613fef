"""Geometry on batches of pictures, (batch, height, width, channels), as TensorFlow.js's cpu backend defines it.

Warps compute a (y, x) point for each output and sample the picture there. Both steps are light, so they make one
kernel, and what decides the points may change from run to run.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.graph.budget import require_size, require_table
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import Dim, example
from anygpu.graph.ir.resize import (
    Line,
    Rounding,
    Taps,
    nearest_positions,
    periodic_taps,
    resample,
    table_taps,
    whole_factor,
)
from anygpu.graph.node import Node
from anygpu.graph.primitives.constants import Constant, Operand, constant, scalar_of
from anygpu.graph.primitives.elementwise import cast, clip, iota, where
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.points import (
    AngleTerms,
    CropPoints,
    ResizePoints,
    TransformPoints,
    angle_terms,
    round_angles,
)
from anygpu.graph.primitives.sampling import Rotation, sample
from anygpu.graph.primitives.views import flip, reshape

__all__ = ["crop_and_resize", "flip_left_right", "resize_image", "rotate_with_offset", "transform_image"]

_METHODS = ("bilinear", "nearest")
_FILL_MODES = ("constant", "nearest", "reflect", "wrap")


def flip_left_right(images: Node) -> Node:
    _check_images("flip_left_right", images)
    return flip(images, 2)


def resize_image(
    x: Node,
    size: Sequence[Dim],
    method: str = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Node:
    """Bilinear results are float32, and nearest ones keep the dtype."""
    _check_sampling("resize", x, size, method)
    x, shift = cast(x, FLOAT32) if method == "bilinear" else x, 0.5 * half_pixel_centers
    is_kept = all(whole_factor(before, after) == 1 for before, after in zip(x.shape[1:3], size))
    if is_kept and not (align_corners and half_pixel_centers):
        return x
    ratios = [_ratio(before, after, align_corners) for before, after in zip(x.shape[1:3], size)]
    if method == "nearest":
        return resample(
            x, {i + 1: _nearest_taps(x.shape[i + 1], size[i], ratios[i], shift, align_corners) for i in (0, 1)}
        )
    # As a constant, the points would be a table as large as the result.
    inputs, outputs = zip(*ratios)
    points = emit(ResizePoints(x.shape[1:3], inputs, outputs, shift), (), (1, *size, 2), FLOAT32)
    points.is_constant = points.is_constant and (x.is_constant or points.is_a(Constant))
    return sample(x, iota(x.shape[0], INT32), points, method, 0)


def _ratio(before: Dim, after: Dim, align_corners: bool) -> tuple[Dim, Dim]:
    """The distance between outputs, as so many inputs for so many outputs."""
    if align_corners and after > 1:
        return before - 1, after - 1
    return (1, factor) if (factor := whole_factor(before, after)) else (before, after)


def _nearest_taps(before: Dim, after: Dim, ratio: tuple[Dim, Dim], shift: float, align_corners: bool) -> Taps:
    if not align_corners and (factor := whole_factor(before, after)):
        return periodic_taps(np.zeros((1, factor), INT32), None, before)
    rounding: Rounding = "round_prefer_ceil" if align_corners else "floor"
    if isinstance(before, int) and isinstance(after, int):
        step = Fraction(*map(int, ratio))
        return table_taps(nearest_positions(step * Fraction(shift), step, after, rounding)[None], None, before)
    return Taps([clip(Line(*ratio, int(2 * shift)).nearest(after, rounding), 0, before - 1)], None)


def crop_and_resize(
    images: Node,
    boxes: Node,
    box_indices: Node,
    size: Sequence[Dim],
    method: str = "bilinear",
    fill: Operand = 0.0,
) -> Node:
    """One float32 picture for each box (y1, x1, y2, x2), where 0 and 1 are the centres of the outermost pixels.

    A box whose index names no picture gives zeros.
    """
    _check_sampling("crop_and_resize", images, size, method)
    if boxes.ndim != 2 or boxes.shape[1] != 4 or box_indices.shape != boxes.shape[:1]:
        raise InputError(
            f"crop_and_resize: needs boxes (n, 4) and box_indices (n,), not {boxes.shape} and {box_indices.shape}."
        )
    if box_indices.dtype.kind not in "iu":
        raise InputError(f"crop_and_resize: box_indices must be integers, not {box_indices.dtype}.")
    corners = cast(boxes, FLOAT32)
    points = emit(CropPoints(extent=images.shape[1:3]), (corners,), (boxes.shape[0], *size, 2), FLOAT32)
    which = cast(box_indices, INT32)
    crops = sample(cast(images, FLOAT32), which, points, method, fill)
    return where(((which >= 0) & (which < images.shape[0]))[:, None, None, None], crops, 0)


def rotate_with_offset(
    images: Node, radians: Operand, fill: Operand | Sequence[float] = 0, center: float | Sequence[float] = 0.5
) -> Node:
    """Turn pictures anticlockwise about `center`, a fraction of the size or an (x, y) pair, taking nearest pixels.

    `fill` is a number or one for each channel. Three numbers also serve four channels, with an opaque alpha.
    `radians` is one number, or a tensor of its `angle_terms`, which keep float64's precision at run time.
    """
    _check_images("rotate_with_offset", images)
    fractions = np.asarray(center, np.float64).reshape(-1).tolist()
    if len(fractions) not in (1, 2) or not all(map(math.isfinite, fractions)):
        raise InputError(f"rotate_with_offset: center must be one or two finite numbers, not {center}.")
    if isinstance(fill, Sequence | np.ndarray):
        values = np.asarray(fill)
        fill = np.append(values, 255) if values.shape == (3,) and images.shape[3] == 4 else values
    height, width = map(int, images.shape[1:3])
    pivot = (height * fractions[-1], width * fractions[0])
    points = emit(Rotation(pivot=pivot), (_terms_of(radians),), (1, height, width, 2), FLOAT32)
    return sample(images, iota(images.shape[0], INT32), points, "nearest", fill)


def _terms_of(radians: Operand) -> Node:
    angle = radians if isinstance(radians, Node) else constant(radians)
    if angle.shape == (2, 4):
        return angle
    if angle.size != 1:
        raise InputError(f"rotate_with_offset: radians must be one number, not shape {angle.shape}.")
    if angle.dtype != FLOAT32 and (known := scalar_of(angle)) is not None:
        return constant(angle_terms(known))
    return emit(AngleTerms(), (reshape(cast(angle, FLOAT32), (1, 1)), constant(round_angles())), (2, 4), FLOAT32)


def transform_image(
    images: Node,
    matrices: Node,
    size: Sequence[Dim] | None = None,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    fill: Operand = 0.0,
) -> Node:
    """Projective warps. A row (a0, a1, a2, b0, b1, b2, c0, c1) of `matrices` serves one picture, or the only row all.

    Output (x, y) comes from ((a0 x + a1 y + a2) / k, (b0 x + b1 y + b2) / k), where k = c0 x + c1 y + 1.
    """
    size = images.shape[1:3] if size is None else size
    _check_sampling("transform", images, size, interpolation)
    _check_choice("transform", "fill_mode", fill_mode, _FILL_MODES)
    if matrices.ndim != 2 or matrices.shape[1] != 8 or matrices.shape[0] not in (1, images.shape[0]):
        raise InputError(f"transform: matrices must have shape (1, 8) or ({images.shape[0]}, 8), not {matrices.shape}.")
    rows, shape = cast(matrices, FLOAT32), (matrices.shape[0], *size, 2)
    points = emit(TransformPoints(extent=images.shape[1:3], fill_mode=fill_mode), (rows,), shape, FLOAT32)
    source = images if interpolation == "nearest" else cast(images, FLOAT32)
    return cast(sample(source, iota(images.shape[0], INT32), points, interpolation, fill), images.dtype)


def _check_images(name: str, images: Node) -> None:
    if images.ndim != 4:
        raise InputError(f"{name}: pictures must be (batch, height, width, channels), not shape {images.shape}.")


def _check_sampling(name: str, images: Node, size: Sequence[Dim], method: str) -> None:
    _check_images(name, images)
    _check_choice(name, "method", method, _METHODS)
    if len(size) != 2 or any(length < 1 for length in size):
        raise InputError(f"{name}: size must be a positive height and width, not {tuple(size)}.")
    if 0 in images.shape[1:3]:
        raise InputError(f"{name}: pictures of shape {images.shape} have no pixels.")
    require_size((images.shape[0], *size, images.shape[3]), "the result")
    require_table(max(map(example, size)))


def _check_choice(name: str, setting: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name}: {setting} is {quoted(value)}, but must be one of {', '.join(choices)}.")
