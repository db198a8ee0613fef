"""Tiny random models that PyTorch exported with open sizes. tests/make_open_models.py writes them."""

import lzma
from pathlib import Path

import numpy as np
import pytest
from onnx_models import floats, integers, run_onnxruntime
from plans import plans_for

import anygpu

pytestmark = pytest.mark.slow

FILES = {path.name.split(".")[0]: path for path in (Path(__file__).parents[1] / "stored" / "open_sizes").iterdir()}
SIZES = [(1, 32, 40), (2, 48, 36), (1, 37, 45), (3, 16, 16), (1, 64, 64), (2, 33, 71), (1, 50, 18), (1, 24, 96)]
SIZES += [(2, 41, 40), (1, 63, 30)]


def feeds_of(name, batch, first, second):
    if name.startswith("wav2vec2"):
        return {"sound": floats(batch, 9 * first + second)}
    if name.startswith("t5"):
        source, target = integers(0, 16, batch, first), integers(0, 16, batch, second)
        return {"input_ids": source, "attention_mask": np.int64(source > 1), "decoder_input_ids": target}
    return {"image": floats(batch, 3, first, second)}


def check(name, sizes):
    model = lzma.decompress(FILES[name].read_bytes())
    with anygpu.load(model, "webgpu") as loaded:
        for feeds in (feeds_of(name, *size) for size in sizes):
            (got,), (wanted,) = loaded.run(feeds).values(), run_onnxruntime(model, feeds)
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * np.abs(wanted).max())
        return loaded.statistics(feeds).plans


@pytest.mark.parametrize("name", sorted(FILES))
def test_ten_sizes_take_two_plans(name):
    model = lzma.decompress(FILES[name].read_bytes())
    assert len(plans_for(model, [feeds_of(name, *size) for size in SIZES])) == 2


@pytest.mark.parametrize("name", ["dinov2-dynamo", "unet-traced"])
def test_results_at_ten_sizes(name):
    assert check(name, SIZES) <= 3
