"""Decodes a picture, upright, in one of a few modes that keep all that it shows."""

import contextlib
import re
import warnings
from dataclasses import dataclass
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from anygpu.errors import AnygpuWarning
from anygpu.graph.dtypes import Array
from anygpu.tools.cli.pictures.deep_colour import WHITE, deep_colour

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow recognises these, but decodes them only through another program, or not at all.
_FOREIGN_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_TIFF_SUBFILE, _TIFF_BITS, _TIFF_PHOTOMETRIC = 254, 258, 262
_TIFF_DESCRIPTION, _TIFF_SAMPLES, _TIFF_SAMPLE_FORMAT = 270, 277, 339
_PREVIEW_BIT, _WHITE_IS_ZERO, _UNSIGNED = 1, 0, (1,)
_ORIENTATION, _MPO_ENTRIES = 0x0112, 0xB002


@dataclass(frozen=True)
class Picture:
    """`image` is in mode L, RGB or RGBA. With over 8 bits, it is float32 of shape (height, width, 1, 3 or 4).

    In each, white is 255. `white` is what stood for it in the file.
    """

    image: "Image | Array"
    notes: tuple[str, ...] = ()
    white: int = 255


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
    _choose_frame(image)
    _require_whole_tiff(image)
    if (colour := deep_colour(image, data)) is not None:
        return Picture(_upright(colour, image) * np.float32(255) / np.float32(WHITE), (f"white at {WHITE}",), WHITE)
    image.load()
    # Cameras write EXIF that Pillow cannot read, or cannot write back once it has turned the picture.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return _deep_grey(image)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return Picture(image if image.mode == mode else image.convert(mode))


def _choose_frame(image: "Image") -> None:
    """Go to the file's one picture. Previews, gain maps and layers are no pictures of their own."""
    count = getattr(image, "n_frames", 1)
    if count <= 1 or image.format == "PSD":
        return
    frames = list(range(count))
    if image.format == "MPO":
        # Stereo pairs and panoramas are marked so.
        entries = getattr(image, "mpinfo", {})[_MPO_ENTRIES]
        frames = [at for at in frames if not at or entries[at]["Attribute"]["MPType"].startswith("Multi-Frame")]
    elif image.format == "TIFF":
        frames = [at for at in frames if not _is_preview(image, at)] or frames
    if len(frames) > 1:
        raise _several(len(frames), "pages" if image.format == "TIFF" else "frames")
    image.seek(frames[0])


def _is_preview(image: "Image", page: int) -> bool:
    image.seek(page)
    return bool(getattr(image, "tag_v2", {}).get(_TIFF_SUBFILE, 0) & _PREVIEW_BIT)


def _require_whole_tiff(image: "Image") -> None:
    """Pillow reads some scientific files in part, or wrongly, with no error."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(_TIFF_SAMPLES, 1) > len(image.getbands()):
        raise ValueError(f"it has {tags[_TIFF_SAMPLES]} channels, not all of them colour or alpha. Save it as .npy")
    if image.mode == "L" and tags.get(_TIFF_SAMPLE_FORMAT, _UNSIGNED) != _UNSIGNED:
        raise ValueError("its pixels are signed bytes. Save it as .npy")
    # ImageJ gives a large stack the header of a single page.
    stack = re.match(r"ImageJ=.*\nimages=(\d+)", str(tags.get(_TIFF_DESCRIPTION)))
    if stack and int(stack[1]) > 1:
        raise _several(int(stack[1]), "pages")


def _several(count: int, parts: str) -> ValueError:
    return ValueError(f"it has {count:,} {parts}, and one file is one picture. Save each as a file of its own")


def _upright(levels: Array, image: "Image") -> Array:
    """Turn the levels as the image's EXIF says."""
    orientation = 1
    with contextlib.suppress(Exception):
        orientation = int(image.getexif().get(_ORIENTATION, 1))
    levels = levels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else levels
    return levels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _deep_grey(image: "Image") -> Picture:
    """Pillow's own conversions would clip these at 255."""
    tags = getattr(image, "tag_v2", {})
    white = 1 if image.mode == "F" else 4095 if tags.get(_TIFF_BITS) == (12,) else WHITE
    stored = np.asarray(image)
    if tags.get(_TIFF_BITS) == (32,) and tags.get(_TIFF_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        # Pillow has only signed integers of this size.
        stored = stored.view(np.uint32)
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
    return Picture(levels[..., None], (f"white at {white}",), white)
