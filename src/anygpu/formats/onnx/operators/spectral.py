"""Fourier transforms and the mel scale."""

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, INT32, DType
from anygpu.errors import InputError
from anygpu.formats.onnx.operators.operands import at_least_rank, one_size, scalar, widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor
from anygpu.operations.budget import require_table


@operator("DFT", since=20)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    at_least_rank(x, 2)
    along = ops.normal_axis(-2 if axis is None else int(one_size(axis, "axis")), x.ndim)
    if along == x.ndim - 1:
        raise InputError("the last axis holds real and imaginary parts, and cannot be transformed.")
    if onesided and x.shape[-1] != 1 + inverse:
        raise InputError(f"a one-sided transform needs {'complex' if inverse else 'real'} input, not shape {x.shape}.")
    x = ops.moveaxis(x, along, -2)
    usual = 2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]
    length = int(usual if dft_length is None else one_size(dft_length, "dft_length"))
    if inverse and onesided:
        return ops.moveaxis(ops.inverse_real_fft(x, length)[..., None], -2, along)
    return ops.moveaxis(ops.fft(x, length, inverse, onesided), -2, along)


@operator("DFT", since=17)
def dft_of_first_axis(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    return dft(x, dft_length, ops.constant(1) if axis is None else axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    # Exporters leave out the last axis of a real signal.
    signal = signal[..., None] if signal.ndim == 2 else signal
    if signal.ndim != 3 or (window is not None and window.ndim != 1):
        raise InputError(f"needs a signal of (batch, length, 1 or 2), not {signal.shape}, and a window of one axis.")
    usual = signal.shape[1] if window is None else window.shape[0]
    length = int(usual if frame_length is None else one_size(frame_length, "frame_length"))
    step = int(one_size(frame_step, "frame_step"))
    if step < 1 or not 1 <= length <= signal.shape[1] or (window is not None and length != usual):
        raise InputError(f"frames of {length} at steps of {step} do not suit the window, or shape {signal.shape}.")
    starts = ops.iota((signal.shape[1] - length) // step + 1, INT32) * step
    frames = ops.take(widened(signal), starts[:, None] + ops.iota(length, INT32), 1, trusted=True)
    frames = frames if window is None else frames * window[:, None]
    return ops.cast(ops.fft(frames, length, onesided=onesided), signal.dtype)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: DType = FLOAT32,
) -> Tensor:
    """Triangles whose corners are rounded down to bins. That takes double precision, so the host places them."""
    operands = (num_mel_bins, dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz)
    bands, length, rate, *edges = (ops.value_of(scalar(x, "each input")).item() for x in operands)
    if (
        not isinstance(bands, int)
        or not isinstance(length, int)
        or bands < 0
        or min(length, rate) < 1
        or not 0 <= edges[0] <= edges[1]
    ):
        raise InputError(f"{bands} bands from {edges[0]} to {edges[1]} Hz do not suit {length} samples at {rate} Hz.")
    require_table(bands)
    lowest, highest = np.log1p(np.array(edges) / 700)
    mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
    corners = np.floor((length + 1) * 700 * np.expm1(mels) / rate)
    if corners[-1] > length // 2 + 1:
        raise InputError(f"the upper edge of {edges[1]} Hz is beyond half of the sample rate, {rate} Hz.")
    left, peak, right = (ops.constant(corners[first : first + bands], FLOAT32) for first in range(3))
    bins = ops.cast(ops.iota(length // 2 + 1), FLOAT32)[:, None]
    slopes = ops.where(
        bins < peak, (bins - left) / ops.maximum(peak - left, 1), (right - bins) / ops.maximum(right - peak, 1)
    )
    return ops.cast(ops.where(ops.equal(bins, peak), 1, ops.maximum(slopes, 0)), output_datatype)
