"""Pictures and arrays as users have them."""

import struct
import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from command_line import HEADER, ORANGE, assert_fails, fitted, save_identity
from command_line import command as command
from onnx import TensorProto
from PIL import Image

import anygpu
from anygpu import ops

GREY = (0.2,) * 3
TINT = np.divide(ORANGE, 255)


def filled(mode, colour, **saving):
    return lambda name: Image.new(mode, (2, 2), colour).save(name, **saving)


def deep(value, dtype, **saving):
    return lambda name: Image.fromarray(np.full((2, 2), value, dtype)).save(name, **saving)


def paletted(**saving):
    picture = Image.new("P", (2, 2), 1)
    picture.putpalette([0, 0, 0, *ORANGE])
    return lambda name: picture.save(name, **saving)


def png(width, height, depth, kind, rows):
    """Pillow writes neither 16-bit colour nor a size that its pixels do not fill."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0), b"IDAT" + zlib.compress(rows)]
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in [*chunks, b"IEND"])
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_png(kind, *levels):
    row = b"\0" + np.array(2 * levels, ">u2").tobytes()
    return lambda name: Path(name).write_bytes(png(2, 2, 16, kind, 2 * row))


def deep_tiff(photometric, *levels):
    pixels = np.array(4 * levels, "<u2").tobytes()
    tags = {256: 2, 257: 2, 258: 16, 259: 1, 262: photometric, 273: 8, 277: len(levels), 278: 2, 279: len(pixels)}
    table = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in tags)
    return lambda name: Path(name).write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + table + bytes(4)
    )


PICTURES = {
    "bits.png": (filled("1", 1), 1),
    "grey.PNG": (filled("L", 51), GREY),
    "grey alpha.png": (filled("LA", (0, 204)), GREY),
    "grey key.png": (filled("L", 0, transparency=0), 1),
    "palette.gif": (paletted(), TINT),
    "palette key.gif": (paletted(transparency=1), 1),
    "palette alpha.png": (paletted(transparency=bytes([255, 85])), (2 + TINT) / 3),
    "alpha.webp": (filled("RGBA", (0, 0, 0, 204), lossless=True), GREY),
    "colour key.png": (filled("RGB", ORANGE, transparency=ORANGE), 1),
    "cmyk.tif": (filled("CMYK", (0, 153, 255, 0)), TINT),
    "cmyk.JPG": (filled("CMYK", (0, 153, 255, 0), quality=100), TINT),
    "16.png": (deep(1000, np.uint16), 1000 / 65535),
    "16 key.png": (deep(1000, np.uint16, transparency=1000), 1),
    "16.pgm": (deep(1000, np.uint16), 1000 / 65535),
    "16 big-endian.tif": (deep(1000, ">u2"), 1000 / 65535),
    "16 negative.tif": (deep_tiff(0, 1000), 1 - 1000 / 65535),
    "16 colour.tif": (deep_tiff(2, 65535, 102 * 257, 0), TINT),
    "16 colour.png": (deep_png(2, 65535, 102 * 257, 0), TINT),
    "16 grey alpha.png": (deep_png(4, 0, 204 * 257), GREY),
    "32.tif": (deep(40000, np.int32), 40000 / 65535),
    "float.tif": (deep(0.123, np.float32), 0.123),
    "bad exif.jpg": (filled("L", 51, exif=b"Exif\0\0II*\0\xff\xff"), GREY),
    "déjà vu/misnamed.npy": (filled("RGB", ORANGE, format="BMP"), TINT),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_keeps_its_colour(command, name):
    save, expected = PICTURES[name]
    path = Path("in", name)
    path.parent.mkdir(parents=True)
    save(path)
    save_identity([3, 5, 3])
    assert command("run identity.onnx -d numpy -o y.npy --layout hwc", str(path)).status == 0
    np.testing.assert_allclose(np.load("y.npy"), np.broadcast_to(expected, (3, 5, 3)), atol=1e-6)
    for channels in (1, 4):
        save_identity([1, channels, 2, 2], TensorProto.UINT8)
        assert command(f"batch identity.onnx in -o {channels} -d numpy --json").json["written"] == 1


def test_four_channels_keep_alpha(command):
    save_identity([1, 2, 2, 4], TensorProto.UINT8)
    for name, pixel in (("palette alpha.png", [*ORANGE, 85]), ("32.tif", [156, 156, 156, 255])):
        PICTURES[name][0](path := f"picture{Path(name).suffix}")
        assert fitted(command, path)[0][0, 0, 0].tolist() == pixel


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_turns_a_picture_upright(command, suffix):
    save_identity(["h", "w"], TensorProto.UINT8)
    stored = np.arange(6, dtype=np.uint8).reshape(2, 3)
    turns = [stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    for orientation, upright in enumerate([*turns, stored.T, turns[3].T, turns[2].T, turns[1].T], 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(stored).save(f"turned.{suffix}", exif=exif, lossless=True)
        assert fitted(command, f"turned.{suffix}")[0].tolist() == upright.tolist()


@pytest.mark.filterwarnings("default::anygpu.AnygpuWarning")
def test_floats_past_white_are_kept_with_a_warning(command):
    save_identity([2, 2])
    deep(200, np.float32)("bright.tif")
    outcome = command("run identity.onnx bright.tif -d numpy --json")
    assert outcome.json["outputs"][0]["max"] == 200 and "outside 0..1" in outcome.err


@pytest.mark.parametrize("line", ["run", "bench", "profile", "verify", "tune", "export -o site"])
def test_every_command_refuses_damage_and_bombs(command, line):
    save_identity([1, 3, 64, "w"])
    Image.effect_noise((64, 64), 50).save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-500])
    Path("bomb.png").write_bytes(png(60000, 60000, 1, 0, b""))
    Image.new("L", (60000, 1)).save("thread.png")
    deep(np.nan, np.float32)("nan.tif")
    with zipfile.ZipFile("bomb.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.filelist[0].file_size = 1 << 30
    causes = {
        "cut.jpg": "truncated",
        "bomb.png": "bomb",
        "thread.png": "pixels",
        "nan.tif": "NaN",
        "bomb.npz": "unpack",
    }
    for name, cause in causes.items():
        assert_fails(command(f"{line} identity.onnx {name} -d webgpu"), cause)


X = np.arange(6, dtype=np.float32).reshape(2, 3)


class TorchLike:
    """The part of `torch.Tensor` that matters here, with its refusals."""

    def __init__(self, array, dtype=None, requires_grad=False, device="cpu"):
        self.array, self.requires_grad, self.device = array, requires_grad, device
        self.dtype = dtype or f"torch.{array.dtype}"

    def detach(self):
        return TorchLike(self.array, self.dtype, False, self.device)

    def cpu(self):
        if self.device == "meta":
            raise NotImplementedError("no data")
        return TorchLike(self.array, self.dtype, self.requires_grad)

    def float(self):
        return TorchLike(self.array.astype(np.float32), None, self.requires_grad, self.device)

    def numpy(self, force=False):
        if self.requires_grad and not force:
            raise RuntimeError("requires grad")
        if self.dtype == "torch.bfloat16" or (self.device != "cpu" and not force):
            raise TypeError("not for NumPy")
        return self.array

    def __array__(self, dtype=None, copy=None):
        return self.numpy()


ARRAYS = {
    "Fortran order": np.asfortranarray(X),
    "big-endian": X.astype(">f4"),
    "big-endian float64 in Fortran order": np.asfortranarray(X.astype(">f8")),
    "read-only and unaligned": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
    "backwards": X[::-1, ::-1].copy()[::-1, ::-1],
    "torch, not contiguous": TorchLike(np.asfortranarray(X)),
    "torch with gradients": TorchLike(X, requires_grad=True),
    "torch bfloat16 on a card": TorchLike(X, "torch.bfloat16", device="cuda"),
    "list of torch rows": [TorchLike(row, requires_grad=True) for row in X],
}


def loaded(text, device):
    return anygpu.load(onnx.parser.parse_model(HEADER + text).SerializeToString(), device)


@pytest.mark.parametrize("name", ARRAYS)
def test_any_array_is_taken_everywhere(device, name):
    given, expected = ARRAYS[name], (-X).tolist()
    with loaded("negate (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }", device) as model:
        assert model.run({"x": given})["y"].tolist() == expected
        assert [result["y"].tolist() for result in model.map([{"x": given}])] == [expected]
    held = anygpu.tensor(given, device)
    assert (-held).tolist() == expected
    assert ops.concat([held, given]).tolist() == 2 * X.tolist()
    assert anygpu.jit(lambda x: -anygpu.tensor(x), device=device)(given).tolist() == expected


def test_torch_tensors_as_indices_and_for_bfloat16_inputs(device):
    assert anygpu.tensor(X, device)[TorchLike(np.array([1]), device="cuda")].tolist() == [[3, 4, 5]]
    with loaded("widen (bfloat16[2, 3] x) => (float[2, 3] y) { y = Cast<to = 1>(x) }", device) as model:
        assert model(TorchLike(X.astype(ml_dtypes.bfloat16))).tolist() == X.tolist()
        with pytest.raises(anygpu.InputError, match="no data"):
            model(TorchLike(X, device="meta"))


def test_files_of_any_order_are_read(command, device):
    np.save("fortran é.NPY.npy", np.asfortranarray(X.astype(">f8")))
    Path("fortran é.NPY.npy").rename("fortran é.NPY")
    np.savez_compressed("big.npz", b=np.ones((2, 3), ">f4"))
    assert command(f"run two.onnx -d {device} --outputs difference -o Y.NPY big.npz", "fortran é.NPY").status == 0
    assert np.load("Y.NPY").tolist() == (X - 1).tolist()
