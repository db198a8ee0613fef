"""Fourier transforms. A complex tensor is held with a leading axis of its real and imaginary parts."""

from anygpu.frontends.common import integers
from anygpu.frontends.tflite.registry import operator
from anygpu.graph import Node, ir


@operator("RFFT2D", on_complex=True)
def rfft2d(x: Node, lengths: Node) -> Node:
    height, width = integers(ir.reshape(lengths, (2,)))
    z = ir.fft(x[..., :height, :, None], width, onesided=True)
    if height != 1:
        z = ir.moveaxis(ir.fft(ir.moveaxis(z, -3, -2), height), -2, -3)
    return ir.moveaxis(z, -1, 0)


@operator("REAL", on_complex=True)
def real_part(z: Node) -> Node:
    return z[0]


@operator("IMAG", on_complex=True)
def imaginary_part(z: Node) -> Node:
    return z[1]


@operator("COMPLEX_ABS", on_complex=True)
def complex_abs(z: Node) -> Node:
    return ir.elementwise("sqrt", z[0] * z[0] + z[1] * z[1])
