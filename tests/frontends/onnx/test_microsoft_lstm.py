"""DynamicQuantizeLSTM against ONNX Runtime."""

import numpy as np
import pytest
from microsoft_models import microsoft_operator
from onnx_models import Stored, assert_same, check_model, floats, integers, run, run_onnxruntime, single_operator

from anygpu import ModelError

UNITS, FEATURES, BATCH = 16, 12, 3


def weights(sides, rows, dtype, by_column):
    """Codes of 7 bits, since ONNX Runtime's sums of larger ones saturate on some processors."""
    codes = integers(0, 128, sides, rows, 4 * UNITS) - (64 if dtype == np.int8 else 0)
    shape = (sides, 4 * UNITS) if by_column else (sides,)
    scale = (1 + np.abs(floats(*shape, seed=rows))) / 400
    return codes.astype(dtype), scale, np.full(shape, 0 if dtype == np.int8 else 61, dtype)


def operands(times, direction, dtype, by_column, lengths=None):
    sides = 1 + (direction == "bidirectional")
    (w, *of_w), (r, *of_r) = (weights(sides, rows, dtype, by_column) for rows in (FEATURES, UNITS))
    state = [np.tanh(floats(sides, BATCH, UNITS)), floats(sides, BATCH, UNITS, seed=1)]
    bias, peepholes = Stored(floats(sides, 8 * UNITS) / 4), Stored(floats(sides, 3 * UNITS) / 4)
    x = floats(times, BATCH, FEATURES)
    return [x, Stored(w), Stored(r), bias, lengths, *state, peepholes, *map(Stored, (*of_w, *of_r))]


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_one_step(device, direction, dtype, by_column):
    attributes = {"hidden_size": UNITS, "direction": direction, "outputs": 3, "clip": 2.0}
    inputs = operands(1, direction, dtype, by_column)
    check_model(*microsoft_operator("DynamicQuantizeLSTM", *inputs, **attributes), device)


@pytest.mark.parametrize(("direction", "lengths"), [("reverse", None), ("bidirectional", np.int32([40, 7, 22]))])
def test_a_sequence(device, direction, lengths):
    attributes = {"hidden_size": UNITS, "direction": direction, "outputs": 3}
    x, w, r, bias, lengths, _, cell, peepholes, *scales = operands(40, direction, np.int8, True, lengths)
    rest = [bias, lengths, None, cell, peepholes]
    model, feeds = microsoft_operator("DynamicQuantizeLSTM", x, w, r, *rest, *scales, **attributes)
    results = run(model, feeds, device)

    codes, scale, zero = run_onnxruntime(*single_operator("DynamicQuantizeLinear", x, outputs=3))
    plain = [Stored((q.value * s.value[:, None]).swapaxes(1, 2)) for q, s in zip((w, r), scales[::2])]
    lstm = single_operator("LSTM", (codes.astype(np.float32) - zero) * scale, *plain, *rest, **attributes)
    assert_same(results, run_onnxruntime(*lstm))
    # ONNX Runtime also rounds the outputs that it feeds back, in steps of up to 2 / 255.
    for got, wanted in zip(results, run_onnxruntime(model, feeds)):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2 / 255)


def test_scales_must_fit_the_weights():
    inputs = operands(1, "forward", np.int8, False)
    inputs[8] = Stored(floats(1, 5))
    with pytest.raises(ModelError, match=r"W has shape .* its scale and zero point \(1, 5\)"):
        run(*microsoft_operator("DynamicQuantizeLSTM", *inputs, hidden_size=UNITS), "webgpu")
