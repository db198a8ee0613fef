"""Large files of weights stay on disk, and pass to the GPU one weight at a time."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_models import floats, model_proto, node

import anygpu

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


def test_a_file_that_is_truncated_later_is_an_error(saved, device):
    path, x, _ = saved
    model = anygpu.load(path, device=device)
    os.truncate(path.with_name("weights.bin"), 100)
    with pytest.raises(anygpu.ModelError, match=r"weights\.bin.* has changed since its model was loaded"):
        model(x)


def test_a_file_that_is_replaced_later_still_serves(saved, device):
    path, x, y = saved
    model = anygpu.load(path, device=device)
    path.with_name("other.bin").write_bytes(b"other")
    path.with_name("other.bin").replace(path.with_name("weights.bin"))
    np.testing.assert_allclose(model(x), y, atol=1e-4)
