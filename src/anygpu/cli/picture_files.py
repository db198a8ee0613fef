"""Decodes a picture, upright, in one of a few modes that keep all that it shows."""

import contextlib
import warnings
from dataclasses import dataclass
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from anygpu.errors import AnygpuWarning

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow recognises these, but decodes them only through another program, or not at all.
_FOREIGN_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_TIFF_BITS, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0


@dataclass(frozen=True)
class Picture:
    """`image` is in mode L, RGB or RGBA, or F for grey of over 8 bits. In each, white is 255."""

    image: "Image"
    notes: tuple[str, ...] = ()


def picture_suffixes() -> set[str]:
    from PIL import Image

    known = Image.registered_extensions()
    return {suffix for suffix, name in known.items() if name in Image.OPEN and name not in _FOREIGN_FORMATS} | {".mpo"}


def decode_picture(data: bytes) -> Picture:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = Image.open(BytesIO(data))
    except UnidentifiedImageError:
        raise ValueError("it is not a .npy file, a .npz file or a picture") from None
    notes = ["first frame"] if getattr(image, "is_animated", False) else []
    image.load()
    # Cameras write EXIF that Pillow cannot read, or cannot write back once it has turned the picture.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return Picture(_deep_grey(image, notes), tuple(notes))
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return Picture(image if image.mode == mode else image.convert(mode), tuple(notes))


def _deep_grey(image: "Image", notes: list[str]) -> "Image":
    """Pillow's own conversions would clip these at 255."""
    from PIL import Image

    tags = getattr(image, "tag_v2", {})
    white = 1 if image.mode == "F" else 4095 if tags.get(_TIFF_BITS) == (12,) else 65535
    stored = np.asarray(image)
    if not np.isfinite(stored).all():
        raise ValueError("some of its pixels are NaN or infinite")
    # Stretching each picture to its own extremes would make the pictures of a set incomparable.
    if stored.min() < 0 or stored.max() > white:
        message = f"a picture has values outside 0..{white}, which stand for black and white. Rescale it with --range."
        warnings.warn(message, AnygpuWarning, stacklevel=1)
    levels = stored.astype(np.float32) * np.float32(255) / np.float32(white)
    if tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[stored == image.info["transparency"]] = 255
    notes.append(f"white at {white}")
    return Image.fromarray(levels)
