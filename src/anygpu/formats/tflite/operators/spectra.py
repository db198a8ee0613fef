"""Fourier transforms. A complex tensor is held with a leading axis of its real and imaginary parts."""

from anygpu import operations as ops
from anygpu.formats.tflite.operators.operands import integers
from anygpu.formats.tflite.registry import operator
from anygpu.operations import Tensor


@operator("RFFT2D", on_complex=True)
def rfft2d(x: Tensor, lengths: Tensor) -> Tensor:
    height, width = integers(ops.reshape(lengths, (2,)))
    z = ops.fft(x[..., :height, :, None], width, onesided=True)
    if height != 1:
        z = ops.moveaxis(ops.fft(ops.moveaxis(z, -3, -2), height), -2, -3)
    return ops.moveaxis(z, -1, 0)


@operator("REAL", on_complex=True)
def real_part(z: Tensor) -> Tensor:
    return z[0]


@operator("IMAG", on_complex=True)
def imaginary_part(z: Tensor) -> Tensor:
    return z[1]


@operator("COMPLEX_ABS", on_complex=True)
def complex_abs(z: Tensor) -> Tensor:
    return ops.elementwise("sqrt", z[0] * z[0] + z[1] * z[1])
