"""Large files of weights stay on disk, and pass to the GPU one weight at a time."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_models import floats, model_proto, node

import anygpu
from anygpu.frontends import disk

LAYERS, WIDTH = 8, 1024
WEIGHT_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture
def saved(tmp_path):
    """A model's path, an input and the right output."""
    weights = {f"w{i}": floats(WIDTH, WIDTH, seed=i) / 32 for i in range(LAYERS)}
    steps = [node("Gemm", f"x{i} w{i}", f"x{i + 1}", transB=i % 2) for i in range(LAYERS)]
    proto = model_proto(steps, {"x0": (np.float32, ["rows", WIDTH])}, [f"x{LAYERS}"], weights)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    x = y = floats(2, WIDTH)
    for i, w in enumerate(weights.values()):
        y = y @ (w.T if i % 2 else w)
    return tmp_path / "model.onnx", x, y


@pytest.fixture(params=dict.fromkeys([disk.HOLDS_FILES, False]), ids=lambda holds: "held" if holds else "as on Windows")
def holds_files(request, monkeypatch):
    monkeypatch.setattr(disk, "HOLDS_FILES", request.param)
    return request.param


def test_the_host_holds_one_weight_at_a_time(saved):
    path, x, y = saved
    anygpu.load(path, device="webgpu")(x)
    tracemalloc.start()
    try:
        result = anygpu.load(path, device="webgpu")(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(result, y, atol=1e-4)
    assert peak < 3 * WEIGHT_BYTES


def test_a_file_that_is_truncated_later_is_an_error(saved, device, holds_files):
    path, x, _ = saved
    model = anygpu.load(path, device=device)
    os.truncate(path.with_name("weights.bin"), 100)
    with pytest.raises(anygpu.ModelError, match=r"weights\.bin.* has changed since its model was loaded"):
        model(x)


def replace_by_zeros(weights):
    """With the same size and time."""
    (other := weights.with_name("other.bin")).write_bytes(bytes((status := weights.stat()).st_size))
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(weights)


@pytest.mark.parametrize("change", [replace_by_zeros, os.unlink])
def test_a_file_that_is_replaced_before_it_is_read_still_serves_if_it_is_held(saved, device, holds_files, change):
    path, x, y = saved
    model = anygpu.load(path, device=device)
    change(path.with_name("weights.bin"))
    if holds_files:
        np.testing.assert_allclose(model(x), y, atol=1e-4)
    else:
        with pytest.raises(anygpu.ModelError, match=r"weights\.bin.* has changed since its model was loaded"):
            model(x)


def test_a_model_that_has_its_weights_goes_on_at_other_sizes_once_their_file_is_replaced(saved, holds_files):
    path, x, y = saved
    model = anygpu.load(path, device="webgpu")
    model(x)
    replace_by_zeros(path.with_name("weights.bin"))
    np.testing.assert_allclose(model(np.tile(x, (3, 1))), np.tile(y, (3, 1)), atol=1e-4)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_file_that_is_truncated_during_an_upload_or_a_fold_is_an_error(saved, monkeypatch, precision):
    path, x, _ = saved
    model, read = anygpu.load(path, device="webgpu", precision=precision), disk.OpenFile._read_into

    def read_half_and_truncate(self, file, buffer, offset):
        count = read(self, file, buffer[: len(buffer) // 2], offset)
        os.truncate(path.with_name("weights.bin"), 100)
        return count

    monkeypatch.setattr(disk.OpenFile, "_read_into", read_half_and_truncate)
    with pytest.raises(anygpu.ModelError, match="has changed since its model was loaded"):
        model(x)


def test_only_the_rows_of_a_slice_are_read(tmp_path, monkeypatch):
    w = floats(4096, WIDTH)
    steps = [node("Transpose", "w", "t"), node("Slice", "t starts ends", "y")]
    proto = model_proto(steps, {}, ["y"], {"w": w, "starts": [5, 100], "ends": [900, 120]})
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    counts, read = [], disk.OpenFile._read_into
    monkeypatch.setattr(disk.OpenFile, "_read_into", lambda *given: counts.append(read(*given)) or counts[-1])
    np.testing.assert_array_equal(anygpu.load(tmp_path / "model.onnx", "numpy")(), w.T[5:900, 100:120])
    assert counts == [20 * 4 * WIDTH]
