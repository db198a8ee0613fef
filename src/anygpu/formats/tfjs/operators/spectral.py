"""Complex numbers and Fourier transforms. A transform is a matrix product, which suits the lengths of audio frames."""

import functools

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32
from anygpu.errors import InputError, UnsupportedError
from anygpu.formats.tfjs.operators.arithmetic import as_complex
from anygpu.formats.tfjs.operators.operands import as_float, integer
from anygpu.formats.tfjs.registry import operator
from anygpu.formats.tfjs.values import Complex
from anygpu.operations import Tensor

# Each of a transform's two matrices then takes 64 MB.
_LONGEST = 4096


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


@functools.lru_cache(maxsize=4)
def _waves(length: int) -> tuple[Tensor, Tensor]:
    """The cosine and sine of 2 pi j k / length."""
    if length < 1:
        raise InputError(f"a Fourier transform cannot have length {length}.")
    if length > _LONGEST:
        raise UnsupportedError(f"a Fourier transform of length {length} is longer than the supported {_LONGEST}.")
    angles = np.outer(np.arange(length), np.arange(length)) % length * (2 * np.pi / length)
    return ops.constant(np.cos(angles), FLOAT32), ops.constant(np.sin(angles), FLOAT32)


def _fitted(x: Tensor, length: int) -> Tensor:
    return ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])


@operator("FFT")
def fft(x: Complex) -> Complex:
    cos, sin = _waves(int(x.real.shape[-1]))
    return Complex(ops.matmul(x.real, cos) + ops.matmul(x.imag, sin), ops.matmul(x.imag, cos) - ops.matmul(x.real, sin))


@operator("IFFT")
def inverse_fft(x: Complex) -> Complex:
    swapped, length = fft(Complex(x.imag, x.real)), int(x.real.shape[-1])
    return Complex(swapped.imag / length, swapped.real / length)


@operator("RFFT")
def real_fft(x: Tensor, fft_length: Tensor | None = None) -> Complex:
    length = int(x.shape[-1]) if fft_length is None else integer(fft_length)
    cos, sin = (wave[:, : length // 2 + 1] for wave in _waves(length))
    x = _fitted(as_float(x), length)
    return Complex(ops.matmul(x, cos), -ops.matmul(x, sin))


@operator("IRFFT")
def inverse_real_fft(x: Complex, fft_length: Tensor | None = None) -> Tensor:
    length = 2 * (int(x.real.shape[-1]) - 1) if fft_length is None else integer(fft_length)
    bins = length // 2 + 1
    cos, sin = (wave[:bins] for wave in _waves(length))
    # A bin stands for its mirror image too, unless it is its own.
    shares = ops.constant(np.where(2 * np.arange(bins) % length, 2, 1)[:, None] / length, FLOAT32)
    return ops.matmul(_fitted(x.real, bins), cos * shares) - ops.matmul(_fitted(x.imag, bins), sin * shares)
