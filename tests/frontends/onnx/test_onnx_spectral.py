"""Fourier transforms, against NumPy's in double precision and against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import Stored, check_operator, floats, run_onnxruntime, run_operator, single_operator
from plans import plan_of

import anygpu


def assert_close(got, wanted):
    """Rounding errors spread over all bins, so they are measured against the largest."""
    if np.iscomplexobj(wanted):
        wanted = np.stack([wanted.real, wanted.imag], -1)
    assert (got.dtype, got.shape) == (np.float32, wanted.shape)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * abs(wanted).max())


# Direct; factorised; a prime; and a factor that is a long prime.
@pytest.mark.parametrize(("given", "length"), [(1, 1), (9, 14), (40, 33), (1000, 1155), (521, 521), (1042, 1042)])
def test_every_kind_of_transform(given, length):
    x = floats(2, given, 3, 2)
    z = (x[..., 0] + 1j * x[..., 1]).astype(np.complex128)
    for operand, attributes, wanted in [
        (x, {}, np.fft.fft(z, length, 1)),
        (x, {"inverse": 1}, np.fft.ifft(z, length, 1)),
        (x[..., :1], {"onesided": 1}, np.fft.rfft(z.real, length, 1)),
        (x, {"onesided": 1, "inverse": 1}, np.fft.irfft(z, length, 1)[..., None]),
    ]:
        assert_close(run_operator("webgpu", "DFT", operand, length, Stored(1), **attributes)[0], wanted)


@pytest.mark.parametrize("opset", [17, 20])
def test_the_default_axis(opset, device):
    check_operator(device, "DFT", floats(2, 4, 8, 1), opset=opset)


def test_a_long_transform_takes_memory_in_proportion():
    x = floats(1, 48000, 1)
    assert max(buffer.bytes for buffer in plan_of(*single_operator("DFT", x)).buffers) <= 8 * x.nbytes
    assert_close(run_operator("webgpu", "DFT", x)[0], np.fft.fft(x[..., 0].astype(np.float64)))


@pytest.mark.parametrize(("window", "length", "onesided"), [(floats(32), None, 1), (None, 16, 0)])
def test_stft(window, length, onesided, device):
    operands = floats(2, 101, 1), 7, window, length
    (wanted,) = run_onnxruntime(*single_operator("STFT", *operands, onesided=onesided))
    assert_close(run_operator(device, "STFT", *operands, onesided=onesided)[0], wanted)


@pytest.mark.parametrize("operands", [(80, 400, 16000, 0.0, 8000.0), (13, 511, 22050, 125.5, 7600.0)])
def test_mel_weight_matrix(operands, device):
    check_operator(device, "MelWeightMatrix", *operands)


def test_a_frame_longer_than_the_signal_is_an_error():
    with pytest.raises(anygpu.Error, match="frames of 16"):
        run_operator("numpy", "STFT", floats(1, 9, 1), 2, None, 16)
