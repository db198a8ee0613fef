"""Reads colour of over 8 bits a channel, which Pillow would cut to 8."""

import re
from typing import TYPE_CHECKING

import numpy as np

from anygpu.graph.dtypes import Array

if TYPE_CHECKING:
    from PIL.Image import Image

WHITE = 65535

_PNG_BITS_AT, _SGI_BYTES_AT = 24, 3
_TIFF_BITS, _TIFF_PLANAR, _TIFF_EXTRA_SAMPLES = 258, 284, 338
_SEPARATE_PLANES, _PREMULTIPLIED = 2, (1,)


def deep_colour(image: "Image", data: bytes) -> Array | None:
    """RGB or RGBA of shape (height, width, channels), from 0 to `WHITE`. None where Pillow keeps every bit."""
    if image.mode.startswith(("I", "F")) or not _is_deep(image, data):
        return None
    if image.format not in ("PNG", "TIFF") or image.mode == "CMYK":
        raise ValueError("it has over 8 bits a channel, which would be cut to 8. Save it as a PNG or TIFF file, in RGB")
    import imagecodecs

    tags = getattr(image, "tag_v2", {})
    stored = imagecodecs.png_decode(data) if image.format == "PNG" else imagecodecs.tiff_decode(data, image.tell())
    levels = (np.moveaxis(stored, 0, -1) if tags.get(_TIFF_PLANAR) == _SEPARATE_PLANES else stored).astype(np.float32)
    if levels.shape[-1] == 2:
        return levels[..., [0, 0, 0, 1]]
    if tags.get(_TIFF_EXTRA_SAMPLES) == _PREMULTIPLIED:
        levels[..., :3] = np.minimum(levels[..., :3] * (WHITE / np.maximum(levels[..., 3:], 1)), WHITE)
    return levels


def _is_deep(image: "Image", data: bytes) -> bool:
    match image.format:
        case "PNG":
            return data[_PNG_BITS_AT] > 8
        case "TIFF":
            return bool(max(getattr(image, "tag_v2", {}).get(_TIFF_BITS, (1,))) > 8)
        case "SGI":
            return data[_SGI_BYTES_AT] > 1
        case "PPM" if image.mode != "1":
            # The header's words are the kind, the width, the height and white.
            return int(re.sub(rb"#[^\r\n]*", b"", data[: 1 << 16]).split(maxsplit=4)[3]) > 255
        case "AVIF" | "JPEG2000":
            import imagecodecs

            decode = imagecodecs.avif_decode if image.format == "AVIF" else imagecodecs.jpeg2k_decode
            return decode(data).itemsize > 1
    return False
