"""Fourier transforms and the mel scale."""

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import at_least_rank, one_size, scalar, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_table
from anygpu.graph.dtypes import FLOAT32, INT32, DType


@operator("DFT", since=20)
def dft(
    x: Node,
    dft_length: Node | None = None,
    axis: Node | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Node:
    at_least_rank(x, 2)
    along = ir.normal_axis(-2 if axis is None else int(one_size(axis, "axis")), x.ndim)
    if along == x.ndim - 1:
        raise InputError("the last axis holds real and imaginary parts, and cannot be transformed.")
    if onesided and x.shape[-1] != 1 + inverse:
        raise InputError(f"a one-sided transform needs {'complex' if inverse else 'real'} input, not shape {x.shape}.")
    x = ir.moveaxis(x, along, -2)
    usual = 2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]
    length = int(usual if dft_length is None else one_size(dft_length, "dft_length"))
    if inverse and onesided:
        return ir.moveaxis(ir.inverse_real_fft(x, length)[..., None], -2, along)
    return ir.moveaxis(ir.fft(x, length, inverse, onesided), -2, along)


@operator("DFT", since=17)
def dft_of_first_axis(
    x: Node,
    dft_length: Node | None = None,
    axis: Node | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Node:
    return dft(x, dft_length, ir.constant(1) if axis is None else axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(
    signal: Node,
    frame_step: Node,
    window: Node | None = None,
    frame_length: Node | None = None,
    *,
    onesided: bool = True,
) -> Node:
    # Exporters leave out the last axis of a real signal.
    signal = signal[..., None] if signal.ndim == 2 else signal
    if signal.ndim != 3 or (window is not None and window.ndim != 1):
        raise InputError(f"needs a signal of (batch, length, 1 or 2), not {signal.shape}, and a window of one axis.")
    usual = signal.shape[1] if window is None else window.shape[0]
    length = int(usual if frame_length is None else one_size(frame_length, "frame_length"))
    step = int(one_size(frame_step, "frame_step"))
    if step < 1 or not 1 <= length <= signal.shape[1] or (window is not None and length != usual):
        raise InputError(f"frames of {length} at steps of {step} do not suit the window, or shape {signal.shape}.")
    starts = ir.iota((signal.shape[1] - length) // step + 1, INT32) * step
    frames = ir.take(widened(signal), starts[:, None] + ir.iota(length, INT32), 1, trusted=True)
    frames = frames if window is None else frames * window[:, None]
    return ir.cast(ir.fft(frames, length, onesided=onesided), signal.dtype)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Node,
    dft_length: Node,
    sample_rate: Node,
    lower_edge_hertz: Node,
    upper_edge_hertz: Node,
    *,
    output_datatype: DType = FLOAT32,
) -> Node:
    """Triangles whose corners are rounded down to bins. That takes double precision, so the host places them."""
    operands = (num_mel_bins, dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz)
    bands, length, rate, *edges = (ir.value_of(scalar(x, "each input")).item() for x in operands)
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
    left, peak, right = (ir.constant(corners[first : first + bands], FLOAT32) for first in range(3))
    bins = ir.cast(ir.iota(length // 2 + 1), FLOAT32)[:, None]
    slopes = ir.where(
        bins < peak, (bins - left) / ir.maximum(peak - left, 1), (right - bins) / ir.maximum(right - peak, 1)
    )
    return ir.cast(ir.where(ir.equal(bins, peak), 1, ir.maximum(slopes, 0)), output_datatype)
