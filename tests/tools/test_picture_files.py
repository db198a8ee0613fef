"""Pictures with several frames, or with more than 8 bits a channel."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from command_line import ORANGE, assert_fails, fitted, save_identity
from command_line import command as command
from onnx import TensorProto
from PIL import Image

from examples.pretrained import read_photo

FRAMES = [Image.new("RGB", (8, 8), colour) for colour in (ORANGE, "blue", "red", "green")]
LEVELS = np.random.default_rng(0).integers(1, 65536, (5, 6, 4), dtype=np.uint16)
RGB = LEVELS[..., :3].copy()


def tiff(levels, **options):
    return imagecodecs.tiff_encode(np.ascontiguousarray(levels), **{"photometric": "rgb", **options})


def with_chunk(png, chunk):
    """It goes after the header."""
    return png[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


def read(command, data, channels=3, options="", element=TensorProto.FLOAT):
    Path("picture").write_bytes(data)
    save_identity(["h", "w", channels], element)
    return fitted(command, f"picture --layout hwc {options}")[0]


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif"])
def test_several_frames_are_refused(command, suffix):
    Path("in").mkdir()
    FRAMES[0].save(f"in/many.{suffix}", save_all=True, append_images=FRAMES[1:])
    FRAMES[0].save(f"in/one.{suffix}", save_all=True)
    save_identity([1, 3, 8, 8])
    assert_fails(command(f"run identity.onnx in/many.{suffix} -d numpy"), "it has 4 ", "Save each")
    outcome = command("batch identity.onnx in -o out -d numpy")
    assert outcome.status == 1 and "it has 4 " in outcome.err
    assert [path.name for path in Path("out").glob("*.npz")] == [f"one.{suffix}.npz"]


def test_a_phone_s_photo_is_one_picture_and_a_stereo_pair_is_two(command):
    FRAMES[0].save("phone.jpg", "MPO", save_all=True, append_images=FRAMES[1:2], quality=100)
    data = Path("phone.jpg").read_bytes()
    np.testing.assert_allclose(read(command, data, options="--range 0,255")[0, 0], ORANGE, atol=1)
    with Image.open("phone.jpg") as image:
        second = image.mpinfo[0xB002][1]
    place = struct.pack("<LL", second["Size"], second["DataOffset"])
    Path("stereo.mpo").write_bytes(data.replace(bytes(4) + place, struct.pack("<L", 0x020002) + place))
    assert_fails(command("run identity.onnx stereo.mpo -d numpy"), "2 frames")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("preview_first", [False, True])
def test_a_tiff_s_preview_is_no_page(command, dtype, preview_first):
    full = RGB.astype(dtype)
    pages = [(full, 0), (full[:2, :2], 1)]
    (first, first_kind), (second, second_kind) = pages[::-1] if preview_first else pages
    data = tiff(second, subfiletype=second_kind, appendto=tiff(first, subfiletype=first_kind))
    np.testing.assert_allclose(read(command, data), full / np.iinfo(dtype).max, atol=1e-6)


DEEP = {
    "png": imagecodecs.png_encode(RGB),
    "png with a gamma": with_chunk(imagecodecs.png_encode(RGB), b"gAMA" + struct.pack(">I", 100000)),
    "tiff": tiff(RGB),
    "big-endian tiff": tiff(RGB.copy(), byteorder=">"),
    "compressed tiff": tiff(RGB, compression="lzw", predictor=True),
    "tiff in planes": tiff(RGB.transpose(2, 0, 1), planarconfig="separate"),
    "tiff in tiles": tiff(RGB, tile=(16, 16)),
}


@pytest.mark.parametrize("name", DEEP)
def test_every_bit_of_deep_colour_arrives(command, name):
    np.testing.assert_allclose(read(command, DEEP[name]), RGB / 65535, atol=1e-6)
    assert read(command, DEEP[name], element=TensorProto.UINT16).tolist() == RGB.tolist()


@pytest.mark.parametrize("data", [imagecodecs.png_encode(LEVELS), tiff(LEVELS, extrasample=2)], ids=["png", "tiff"])
def test_deep_alpha_is_kept_or_laid_on_white(command, data):
    colour, alpha = RGB / 65535, LEVELS[..., 3:] / 65535
    on_white = colour * alpha + 1 - alpha
    np.testing.assert_allclose(read(command, data, 4), LEVELS / 65535, atol=1e-6)
    np.testing.assert_allclose(read(command, data), on_white, atol=1e-6)
    np.testing.assert_allclose(read(command, data, 1)[..., 0], on_white @ [0.299, 0.587, 0.114], atol=1e-6)


def test_other_kinds_of_deep_transparency(command):
    keyed = with_chunk(DEEP["png"], b"tRNS" + RGB[0, 0].astype(">u2").tobytes())
    assert read(command, keyed, 4)[0, :2, 3].tolist() == [0, 1]
    grey = imagecodecs.png_encode(LEVELS[..., 2:].copy())
    np.testing.assert_allclose(read(command, grey, 4), LEVELS[..., [2, 2, 2, 3]] / 65535, atol=1e-6)
    premultiplied = tiff(np.full((5, 6, 4), [1000, 2000, 3000, 4000], np.uint16), extrasample=1)
    np.testing.assert_allclose(read(command, premultiplied, 4)[0, 0, :3], [0.25, 0.5, 0.75], atol=1e-6)


def test_deep_colour_is_resized_in_full_and_transparent_pixels_do_not_bleed(command):
    pair = imagecodecs.png_encode(np.uint16([[[1000, 2000, 3000, 65535], [60000, 60000, 60000, 0]]]))
    resized = read(command, pair, 4, "--size 1x1 --range 0,65535")
    np.testing.assert_allclose(resized, [[[1000, 2000, 3000, 32767.5]]], rtol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_is_turned_as_other_pictures_are(command, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    shallow, deep = (
        read(command, with_chunk(imagecodecs.png_encode(levels), b"eXIf" + exif.tobytes()[6:]))
        for levels in (RGB.astype(np.uint8), RGB % 256 * 257)
    )
    np.testing.assert_allclose(deep, shallow, atol=1e-6)


def test_unsigned_32_bit_grey_does_not_turn_negative(command):
    data = tiff(np.full((2, 2), 2**31, np.uint32), photometric="minisblack")
    np.testing.assert_allclose(read(command, data, 1, "--range 0,65535"), 2**31, rtol=1e-6)


REFUSED = {
    "ppm": (b"P6\n# 255\n6 5\n65535\n" + RGB.astype(">u2").tobytes(), "over 8 bits"),
    "jpeg 2000": (imagecodecs.jpeg2k_encode(RGB), "over 8 bits"),
    "avif": (imagecodecs.avif_encode(RGB >> 6, bitspersample=10), "over 8 bits"),
    "cmyk": (tiff(LEVELS, photometric="separated"), "over 8 bits"),
    "infrared band": (tiff(LEVELS.astype(np.uint8), extrasample=0), "4 channels"),
    "signed bytes": (tiff(np.int8([[-5, 5]]), photometric="minisblack"), "signed"),
    "ImageJ stack": (tiff(RGB, description="ImageJ=1.54f\nimages=5\nslices=5\n"), "5 pages"),
    "cut png": (DEEP["png"][:-60], "cannot read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_lose_data_is_refused(command, name):
    data, cause = REFUSED[name]
    Path("picture").write_bytes(data)
    save_identity(["h", "w", 3])
    assert_fails(command("run identity.onnx picture -d numpy"), cause)


@pytest.mark.parametrize("suffix", ["ppm", "pbm", "sgi", "jp2"])
def test_those_formats_are_read_in_8_bits(command, suffix):
    Image.new("1" if suffix == "pbm" else "RGB", (8, 8), "white").save(f"white.{suffix}")
    assert (read(command, Path(f"white.{suffix}").read_bytes()) == 1).all()


def test_the_examples_read_deep_grey_without_clipping(tmp_path):
    Image.fromarray(np.full((2, 3), 51 * 257, np.uint16)).save(tmp_path / "grey.png")
    assert np.asarray(read_photo(tmp_path / "grey.png")).tolist() == [[[51] * 3] * 3] * 2
