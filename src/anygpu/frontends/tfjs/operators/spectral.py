"""Complex numbers and Fourier transforms."""

from anygpu.frontends.common import integer
from anygpu.frontends.tfjs.operators.arithmetic import as_complex
from anygpu.frontends.tfjs.operators.operands import as_float
from anygpu.frontends.tfjs.registry import operator
from anygpu.frontends.tfjs.values import Complex
from anygpu.graph import Node, ir


@operator("Complex")
def make_complex(real: Node, imag: Node) -> Complex:
    shape = ir.broadcast_shapes(real.shape, imag.shape)
    return Complex(ir.broadcast_to(real, shape), ir.broadcast_to(imag, shape))


@operator("Real")
def real_part(x: Node | Complex) -> Node:
    return as_complex(x).real


@operator("Imag")
def imaginary_part(x: Node | Complex) -> Node:
    return as_complex(x).imag


@operator("ComplexAbs")
def magnitude(x: Node | Complex) -> Node:
    x = as_complex(x)
    return ir.elementwise("sqrt", x.real * x.real + x.imag * x.imag)


def _signal(x: Complex) -> Node:
    return ir.stack([x.real, x.imag], -1)


def _complex(z: Node) -> Complex:
    return Complex(z[..., 0], z[..., 1])


@operator("FFT")
def fft(x: Complex) -> Complex:
    return _complex(ir.fft(_signal(x), int(x.real.shape[-1])))


@operator("IFFT")
def inverse_fft(x: Complex) -> Complex:
    return _complex(ir.fft(_signal(x), int(x.real.shape[-1]), inverse=True))


@operator("RFFT")
def real_fft(x: Node, fft_length: Node | None = None) -> Complex:
    length = int(x.shape[-1]) if fft_length is None else integer(fft_length)
    return _complex(ir.fft(as_float(x)[..., None], length, onesided=True))


@operator("IRFFT")
def inverse_real_fft(x: Complex, fft_length: Node | None = None) -> Node:
    length = 2 * (int(x.real.shape[-1]) - 1) if fft_length is None else integer(fft_length)
    return ir.inverse_real_fft(_signal(x), length)
