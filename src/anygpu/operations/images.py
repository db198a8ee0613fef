"""Geometry on batches of pictures, (batch, height, width, channels), as TensorFlow.js's cpu backend defines it.

Warps compute a (y, x) point for each output and sample the picture there. Both steps are light, so they make one
kernel, and what decides the points may change from run to run.
"""

from collections.abc import Sequence

import numpy as np

from anygpu.dtypes import FLOAT32, INT32
from anygpu.errors import InputError, quoted
from anygpu.expr import Dim, example
from anygpu.operations.core import Operand, Tensor, as_tensor, constant, emit, sizes
from anygpu.operations.maths import cast, clip, elementwise, equal, maximum, where
from anygpu.operations.resize import Taps, linear_table, periodic_taps, resample, table_taps
from anygpu.operations.views import aligned, flip, full, iota, reshape

_METHODS = ("bilinear", "nearest")
_FILL_MODES = ("constant", "nearest", "reflect", "wrap")
# A coordinate with no neighbour in the picture.
_OUTSIDE = -2.0


def flip_left_right(images: Tensor) -> Tensor:
    _check_images("flip_left_right", images)
    return flip(images, 2)


def resize_image(
    x: Tensor,
    size: Sequence[Dim],
    method: str = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    """Bilinear results are float32, and nearest ones keep the dtype."""
    _check_sampling("resize", x, size, method)
    x = cast(x, FLOAT32) if method == "bilinear" else x
    taps = {
        axis: _resize_taps(x.shape[axis], target, method, align_corners, half_pixel_centers)
        for axis, target in enumerate(size, 1)
        if (align_corners and half_pixel_centers) or target != x.shape[axis]
    }
    return resample(x, taps)


def _resize_taps(size: Dim, target: Dim, method: str, align_corners: bool, half_pixel_centers: bool) -> Taps:
    factor = example(target) // example(size)
    # A power of two gives every input exactly the same pattern of outputs, so the size may stay symbolic.
    periodic = not align_corners and factor.bit_count() == 1 and target == size * factor
    before, after = (1, factor) if periodic else (int(size), int(target))
    ratio = (before - 1) / (after - 1) if align_corners and after > 1 else before / after
    shift = 0.5 * half_pixel_centers
    coordinates = ratio * (np.arange(after) + shift)
    if method == "bilinear":
        positions, weights = linear_table(coordinates - shift)
    else:
        positions, weights = np.floor(coordinates + 0.5 * align_corners).astype(np.int64)[None], None
    return periodic_taps(positions, weights, size) if periodic else table_taps(positions, weights, before)


def crop_and_resize(
    images: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    size: Sequence[Dim],
    method: str = "bilinear",
    fill: Operand = 0.0,
) -> Tensor:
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
    corners = cast(boxes, FLOAT32)[:, None, None]
    start, end = corners[..., :2], corners[..., 2:]
    last, steps = _pair(*images.shape[1:3]) - 1, _pair(*size) - 1
    # A single output samples the middle, and the last of several lies exactly on the box's edge.
    place = where(equal(steps, 0), 0.5, _grid(*size))
    points = start * last + (end - start) * last * place / maximum(steps, 1)
    points = where(equal(place, steps), end * last, points)
    points = where((points >= 0) & (points <= last), points, _OUTSIDE)
    which = cast(box_indices, INT32)
    crops = _sample(cast(images, FLOAT32), which, points, method, fill)
    return where(((which >= 0) & (which < images.shape[0]))[:, None, None, None], crops, 0)


def rotate_with_offset(
    images: Tensor, radians: Operand, fill: Operand | Sequence[float] = 0, center: float | Sequence[float] = 0.5
) -> Tensor:
    """Turn pictures anticlockwise about `center`, a fraction of the size or an (x, y) pair, taking nearest pixels.

    `fill` is a number or one for each channel. Three numbers also serve four channels, with an opaque alpha.
    """
    _check_images("rotate_with_offset", images)
    fractions = np.asarray(center, np.float64).reshape(-1).tolist()
    angle = radians if isinstance(radians, Tensor) else constant(radians, np.dtype(np.float64))
    if len(fractions) not in (1, 2) or angle.size != 1:
        raise InputError("rotate_with_offset: radians must be one number, and center one or two.")
    if isinstance(fill, Sequence | np.ndarray):
        values = np.asarray(fill)
        fill = np.append(values, 255) if values.shape == (3,) and images.shape[3] == 4 else values
    height, width = map(int, images.shape[1:3])
    angle = reshape(angle if angle.is_constant else cast(angle, FLOAT32), ())
    pivot = (height * fractions[-1], width * fractions[0])
    points = emit("rotation", (angle,), (1, height, width, 2), FLOAT32, pivot=pivot)
    return _sample(images, iota(images.shape[0], INT32), points, "nearest", fill)


def transform_image(
    images: Tensor,
    matrices: Tensor,
    size: Sequence[Dim] | None = None,
    interpolation: str = "nearest",
    fill_mode: str = "constant",
    fill: Operand = 0.0,
) -> Tensor:
    """Projective warps. A row (a0, a1, a2, b0, b1, b2, c0, c1) of `matrices` serves one picture, or the only row all.

    Output (x, y) comes from ((a0 x + a1 y + a2) / k, (b0 x + b1 y + b2) / k), where k = c0 x + c1 y + 1.
    """
    size = images.shape[1:3] if size is None else size
    _check_sampling("transform", images, size, interpolation)
    _check_choice("transform", "fill_mode", fill_mode, _FILL_MODES)
    if matrices.ndim != 2 or matrices.shape[1] != 8 or matrices.shape[0] not in (1, images.shape[0]):
        raise InputError(f"transform: matrices must have shape (1, 8) or ({images.shape[0]}, 8), not {matrices.shape}.")
    rows = cast(matrices, FLOAT32)[:, None, None]
    y, x = _axes(*size)
    # Going backwards in threes pairs each b with its a, in the order (y, x).
    by_x, by_y, shift = (rows[..., 3 + column :: -3] for column in range(3))
    divisor = rows[..., 6:7] * x + rows[..., 7:] * y + 1
    points = _folded((by_x * x + by_y * y + shift) / divisor, _pair(*images.shape[1:3]), fill_mode)
    points = where(equal(divisor, 0), _OUTSIDE, points)
    source = images if interpolation == "nearest" else cast(images, FLOAT32)
    return cast(_sample(source, iota(images.shape[0], INT32), points, interpolation, fill), images.dtype)


def _folded(points: Tensor, size: Tensor, mode: str) -> Tensor:
    """Bring points from outside the picture into it."""
    if mode == "constant":
        return points
    if mode == "reflect":
        phase = elementwise("fmod", points, 2 * size)
        before = where(phase < -size, phase + 2 * size, -phase - 1)
        points = where(points < 0, before, where(phase >= size, 2 * size - phase - 1, phase))
    if mode == "wrap":
        # TensorFlow counts laps of size - 1, but moves by size for each.
        distance, lap = elementwise("abs", points), maximum(size - 1, 1)
        laps = elementwise("round", (distance - elementwise("fmod", distance, lap)) / lap)
        points = where(points < 0, points + size * (laps + 1), where(points > size - 1, points - size * laps, points))
    return clip(points, 0, size - 1)


def _sample(images: Tensor, which: Tensor, points: Tensor, method: str, fill: Operand) -> Tensor:
    """Picture `which[n]` at `points[n]`, which are (height, width, 2). Pixels outside it are `fill`."""
    shape = (which.shape[0], *points.shape[1:3], images.shape[3])
    filling = cast(as_tensor(fill if isinstance(fill, Tensor) else np.asarray(fill)), images.dtype)
    if filling.ndim > 1 or filling.size not in (1, shape[3]):
        raise InputError(f"fill must be one number, or one for each of {shape[3]} channels, not shape {filling.shape}.")
    if images.size == 0:
        return full(shape, 0, images.dtype)
    inputs = (images, which, aligned(points, (*shape[:3], 2)), aligned(filling, shape[3:]))
    return emit("sample", inputs, shape, images.dtype, method=method)


def _pair(height: Dim, width: Dim) -> Tensor:
    return cast(sizes([[[[height, width]]]], INT32), FLOAT32)


def _axes(height: Dim, width: Dim) -> tuple[Tensor, Tensor]:
    return reshape(iota(height, FLOAT32), (1, height, 1, 1)), reshape(iota(width, FLOAT32), (1, 1, width, 1))


def _grid(height: Dim, width: Dim) -> Tensor:
    """The (y, x) of each pixel."""
    return where(constant([True, False]), *_axes(height, width))


def _check_images(name: str, images: Tensor) -> None:
    if images.ndim != 4:
        raise InputError(f"{name}: pictures must be (batch, height, width, channels), not shape {images.shape}.")


def _check_sampling(name: str, images: Tensor, size: Sequence[Dim], method: str) -> None:
    _check_images(name, images)
    _check_choice(name, "method", method, _METHODS)
    if len(size) != 2 or any(length < 1 for length in size):
        raise InputError(f"{name}: size must be a positive height and width, not {tuple(size)}.")
    if 0 in images.shape[1:3]:
        raise InputError(f"{name}: pictures of shape {images.shape} have no pixels.")


def _check_choice(name: str, setting: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name}: {setting} is {quoted(value)}, but must be one of {', '.join(choices)}.")
