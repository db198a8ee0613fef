"""Fits a picture to a model's input, and says how."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.frontends.source import TensorInfo
from anygpu.graph.dtypes import FLOAT32, INT8, Array, DType
from anygpu.support.display import shape_text
from anygpu.tools.cli.pictures import Layout, PictureOptions
from anygpu.tools.cli.pictures.decoding import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# ITU-R 601, as in Pillow.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LAYOUTS_BY_RANK = {2: ("HW",), 3: ("CHW", "HWC"), 4: ("NCHW", "NHWC")}
# About what Pillow agrees to decode.
_MOST_PIXELS = 180_000_000
_STRIP_VALUES = 1 << 18


def fit_picture(picture: Picture, info: TensorInfo, options: PictureOptions) -> tuple[Array, str]:
    """The array to feed, and the steps that made it."""
    layout = _layout(info, options.layout)
    fixed = {axis: size for axis, size in zip(layout, info.shape or ()) if isinstance(size, int)}
    channels = fixed.get("C", 3) if "C" in layout else 1
    if channels not in _MODES or 0 in fixed.values():
        raise _no_picture_input(info)
    if isinstance(picture.image, np.ndarray):
        planes = _deep_planes(picture.image, channels)
    else:
        planes = [_in_mode(picture.image, _MODES[channels])]
    image = planes[0]
    steps = [*picture.notes, f"{image.height} high and {image.width} wide"]

    height, width = _size(image, info, fixed, options.size)
    if (width, height) != image.size:
        if height * width > _MOST_PIXELS:
            raise InputError(f"resized to {height}x{width}, the picture would have over {_MOST_PIXELS:,} pixels.")
        pixels = _resized(planes, (width, height), options.crop)
        steps.append(f"{'cropped and resized' if options.crop else 'resized'} to {height}x{width}")
    else:
        pixels = _stacked(planes)
    if pixels.shape[-1] < channels:
        pixels = np.dstack([pixels, pixels, pixels, np.full_like(pixels, 255)][:channels])
    swapped = options.bgr and channels > 1
    if swapped:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    steps.append("grey" if channels == 1 else _MODES[channels].replace("RGB", "BGR" if swapped else "RGB"))

    dtype = FLOAT32 if info.dtype is None else info.dtype
    pixels = _scaled(pixels, picture.white, dtype, options, steps)
    array = pixels.transpose(2, 0, 1) if layout.endswith("CHW") else pixels if "C" in layout else pixels[..., 0]
    if layout.startswith("N"):
        array = np.repeat(array[None], fixed.get("N", 1), axis=0)
        if len(array) > 1:
            steps.append(f"repeated {len(array)} times")
    return array, ", ".join([*steps, f"as {layout} {dtype.name}"])


def require_no_options(options: PictureOptions) -> None:
    """Call this where no input is a picture."""
    if options != PictureOptions():
        raise InputError(
            "--range, --mean, --std, --size, --layout, --crop and --bgr are for pictures, but none is given."
        )


def _no_picture_input(info: TensorInfo) -> InputError:
    return InputError(
        f"input {quoted(info.name)} has shape {shape_text(info.shape)}, which does not hold a picture: "
        "that needs a height, a width, and 1, 3 or 4 channels first or last. Give it a .npy file."
    )


def _layout(info: TensorInfo, chosen: Layout | None) -> str:
    shape = info.shape
    if chosen is not None:
        if shape is not None and len(shape) != len(chosen):
            raise InputError(f"--layout {chosen} does not fit input {quoted(info.name)} of shape {shape_text(shape)}.")
        return chosen.name
    if shape is not None:
        layouts = _LAYOUTS_BY_RANK.get(len(shape), ())
        if layouts == ("HW",):
            # Token numbers have this rank too.
            if info.dtype is not None and info.dtype.kind != "f" and info.dtype.itemsize > 1:
                raise InputError(f"input {quoted(info.name)} holds {info.dtype} numbers, not a picture.")
            return "HW"
        channels = {layout: shape[layout.index("C")] for layout in layouts}
        for count in (3, 1, 4):
            for layout in layouts:
                if channels[layout] == count:
                    return layout
        if all(isinstance(count, int) for count in channels.values()):
            raise _no_picture_input(info)
    raise InputError(
        f"the shape of input {quoted(info.name)}, {shape_text(shape)}, does not tell where a picture's channels go. "
        "Say so with --layout."
    )


def _in_mode(image: "Image", mode: str) -> "Image":
    from PIL import Image

    if image.mode == mode:
        return image
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(mode)


def _deep_planes(levels: Array, channels: int) -> list["Image"]:
    """What `_in_mode` does, in floats. Pillow holds those one channel to an image. Grey stays one channel."""
    from PIL import Image

    if levels.shape[-1] == 4 and channels < 4:
        opacity = levels[..., 3:] / 255
        levels = levels[..., :3] * opacity + 255 * (1 - opacity)
    if levels.shape[-1] == 3 and channels == 1:
        levels = (levels @ _LUMA)[..., None]
    planes = [Image.fromarray(plane) for plane in np.moveaxis(levels, -1, 0)]
    return [*planes, Image.new("F", planes[0].size, 255)] if (len(planes), channels) == (3, 4) else planes


def _stacked(planes: Sequence["Image"]) -> Array:
    return np.atleast_3d(np.asarray(planes[0])) if len(planes) == 1 else np.dstack([np.asarray(x) for x in planes])


def _resized(planes: Sequence["Image"], size: tuple[int, int], crop: bool) -> Array:
    from PIL import Image, ImageOps

    resize = ImageOps.fit if crop else Image.Image.resize
    has_alpha = len(planes) == 4
    if has_alpha:
        # As Pillow does in mode RGBA, so that the colour of transparent pixels does not bleed.
        alpha = np.asarray(planes[3])
        planes = [*(Image.fromarray(np.asarray(plane) * alpha) for plane in planes[:3]), planes[3]]
    pixels = _stacked([resize(plane, size, Image.Resampling.BILINEAR) for plane in planes])
    if has_alpha:
        np.divide(pixels[..., :3], pixels[..., 3:], out=pixels[..., :3], where=pixels[..., 3:] > 0)
    return pixels


def _size(picture: "Image", info: TensorInfo, fixed: dict[str, int], option: str | None) -> tuple[int, int]:
    if option is not None:
        sizes = option.lower().split("x")
        if len(sizes) > 2 or not all(size.isdecimal() and 0 < int(size) < 2**16 for size in sizes):
            raise InputError(f"--size is {quoted(option)}. Expected HEIGHTxWIDTH, such as 224x224.")
        height, width = int(sizes[0]), int(sizes[-1])
        if (fixed.get("H", height), fixed.get("W", width)) != (height, width):
            raise InputError(
                f"--size {option} does not fit input {quoted(info.name)} of shape {shape_text(info.shape)}."
            )
        return height, width
    # Where the model fixes one side, the other keeps the proportions.
    scale = fixed["H"] / picture.height if "H" in fixed else fixed.get("W", picture.width) / picture.width
    return fixed.get("H", max(1, round(picture.height * scale))), fixed.get("W", max(1, round(picture.width * scale)))


def _numbers(option: str, text: str, counts: set[int]) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        expected = " or ".join(map(str, sorted(counts)))
        plural = "numbers, with commas between" if max(counts) > 1 else "number"
        raise InputError(f"{option} is {quoted(text)}. Expected {expected} {plural}.")
    return numbers


def _scaled(pixels: Array, white: int, dtype: DType, options: PictureOptions, steps: list[str]) -> Array:
    default = "0,1" if dtype.kind in "fb" else "-128,127" if dtype == INT8 else "0,255"
    if dtype == np.uint16 and white != 255:
        # The input has room for the bits that 0..255 would drop.
        default = f"0,{white if white > 255 else 65535}"
    low, high = _numbers("--range", default if options.range is None else options.range, {2})
    steps.append(f"scaled to {low:g}..{high:g}")
    means, deviations = [0.0], [1.0]
    if options.mean is not None:
        means = _numbers("--mean", options.mean, {1, pixels.shape[-1]})
        steps.append(f"less {options.mean}")
    if options.std is not None:
        deviations = _numbers("--std", options.std, {1, pixels.shape[-1]})
        if 0 in deviations:
            raise InputError(f"--std is {quoted(options.std)}, which would divide by zero.")
        steps.append(f"divided by {options.std}")

    def scale(levels: Array) -> Array:
        values: Array = (low + levels.astype(np.float64) * (high - low) / 255 - means) / deviations
        return values if dtype.kind == "f" else np.rint(values)

    if dtype.kind in "iu":
        ends = scale(np.stack([pixels.min((0, 1)), pixels.max((0, 1))]))
        if not np.iinfo(dtype).min <= ends.min() <= ends.max() <= np.iinfo(dtype).max:
            raise InputError(
                f"scaled like this, pixels run from {ends.min():g} to {ends.max():g}: too far for {dtype}."
            )
    scaled = np.empty(pixels.shape, dtype)
    # In strips, since a large photograph in float64 takes gigabytes.
    rows = max(1, _STRIP_VALUES // pixels[0].size)
    for top in range(0, len(pixels), rows):
        scaled[top : top + rows] = scale(pixels[top : top + rows])
    return scaled
