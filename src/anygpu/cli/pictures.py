"""Fits a picture to a model's input, and says how. A model's file does not tell which scaling it was trained on."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from anygpu.cli.picture_files import Picture
from anygpu.display import shape_text
from anygpu.dtypes import FLOAT32, INT8, Array, DType
from anygpu.errors import InputError, quoted
from anygpu.formats.source import TensorInfo

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LAYOUTS_BY_RANK = {2: ("HW",), 3: ("CHW", "HWC"), 4: ("NCHW", "NHWC")}
# About what Pillow agrees to decode.
_MOST_PIXELS = 180_000_000
_STRIP_VALUES = 1 << 18


class Layout(StrEnum):
    NCHW = "nchw"
    NHWC = "nhwc"
    CHW = "chw"
    HWC = "hwc"
    HW = "hw"


RangeOption = Annotated[
    str | None,
    typer.Option(
        "--range", metavar="LOW,HIGH", help="Pictures: what black and white become. Default: 0,1 for a float input."
    ),
]
MeanOption = Annotated[
    str | None, typer.Option("--mean", metavar="R,G,B", help="Pictures: subtract this, after --range.")
]
StdOption = Annotated[
    str | None, typer.Option("--std", metavar="R,G,B", help="Pictures: divide by this, after --mean.")
]
SizeOption = Annotated[
    str | None,
    typer.Option("--size", metavar="HEIGHTxWIDTH", help="Pictures: the size, where the model leaves it open."),
]
LayoutOption = Annotated[
    Layout | None,
    typer.Option("--layout", case_sensitive=False, help="Pictures: the order of axes, if the shape does not tell."),
]
CropOption = Annotated[bool, typer.Option("--crop", help="Pictures: crop the centre instead of stretching.")]
BgrOption = Annotated[bool, typer.Option("--bgr", help="Pictures: blue first, as in OpenCV. So are --mean and --std.")]


@dataclass(frozen=True)
class PictureOptions:
    """The options as they were typed."""

    range: str | None = None
    mean: str | None = None
    std: str | None = None
    size: str | None = None
    layout: Layout | None = None
    crop: bool = False
    bgr: bool = False


def fit_picture(picture: Picture, info: TensorInfo, options: PictureOptions) -> tuple[Array, str]:
    """The array to feed, and the steps that made it."""
    from PIL import Image, ImageOps

    layout = _layout(info, options.layout)
    fixed = {axis: size for axis, size in zip(layout, info.shape or ()) if isinstance(size, int)}
    channels = fixed.get("C", 3) if "C" in layout else 1
    if channels not in _MODES or 0 in fixed.values():
        raise _no_picture_input(info)
    image = _in_mode(picture.image, _MODES[channels])
    steps = [*picture.notes, f"{image.height} high and {image.width} wide"]

    height, width = _size(image, info, fixed, options.size)
    if (width, height) != image.size:
        if height * width > _MOST_PIXELS:
            raise InputError(f"resized to {height}x{width}, the picture would have over {_MOST_PIXELS:,} pixels.")
        resize = ImageOps.fit if options.crop else Image.Image.resize
        image = resize(image, (width, height), Image.Resampling.BILINEAR)
        steps.append(f"{'cropped and resized' if options.crop else 'resized'} to {height}x{width}")
    pixels = np.asarray(image).reshape(height, width, -1)
    if pixels.shape[-1] < channels:
        pixels = np.dstack([pixels, pixels, pixels, np.full_like(pixels, 255)][:channels])
    swapped = options.bgr and channels > 1
    if swapped:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    steps.append("grey" if channels == 1 else _MODES[channels].replace("RGB", "BGR" if swapped else "RGB"))

    dtype = FLOAT32 if info.dtype is None else info.dtype
    pixels = _scaled(pixels, dtype, options, steps)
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

    if image.mode in (mode, "F"):
        return image
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(mode)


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


def _scaled(pixels: Array, dtype: DType, options: PictureOptions, steps: list[str]) -> Array:
    default = "0,1" if dtype.kind in "fb" else "-128,127" if dtype == INT8 else "0,255"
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
