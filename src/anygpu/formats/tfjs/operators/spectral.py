"""Complex numbers and Fourier transforms."""

from anygpu import operations as ops
from anygpu.formats.tfjs.operators.arithmetic import as_complex
from anygpu.formats.tfjs.operators.operands import as_float, integer
from anygpu.formats.tfjs.registry import operator
from anygpu.formats.tfjs.values import Complex
from anygpu.operations import Tensor


@operator("Complex")
def make_complex(real: Tensor, imag: Tensor) -> Complex:
    shape = ops.broadcast_shapes(real.shape, imag.shape)
    return Complex(ops.broadcast_to(real, shape), ops.broadcast_to(imag, shape))


@operator("Real")
def real_part(x: Tensor | Complex) -> Tensor:
    return as_complex(x).real


@operator("Imag")
def imaginary_part(x: Tensor | Complex) -> Tensor:
    return as_complex(x).imag


@operator("ComplexAbs")
def magnitude(x: Tensor | Complex) -> Tensor:
    x = as_complex(x)
    return ops.elementwise("sqrt", x.real * x.real + x.imag * x.imag)


def _signal(x: Complex) -> Tensor:
    return ops.stack([x.real, x.imag], -1)


def _complex(z: Tensor) -> Complex:
    return Complex(z[..., 0], z[..., 1])


@operator("FFT")
def fft(x: Complex) -> Complex:
    return _complex(ops.fft(_signal(x), int(x.real.shape[-1])))


@operator("IFFT")
def inverse_fft(x: Complex) -> Complex:
    return _complex(ops.fft(_signal(x), int(x.real.shape[-1]), inverse=True))


@operator("RFFT")
def real_fft(x: Tensor, fft_length: Tensor | None = None) -> Complex:
    length = int(x.shape[-1]) if fft_length is None else integer(fft_length)
    return _complex(ops.fft(as_float(x)[..., None], length, onesided=True))


@operator("IRFFT")
def inverse_real_fft(x: Complex, fft_length: Tensor | None = None) -> Tensor:
    length = 2 * (int(x.real.shape[-1]) - 1) if fft_length is None else integer(fft_length)
    return ops.inverse_real_fft(_signal(x), length)
