"""Fourier transforms. A complex tensor is held with a leading axis of its real and imaginary parts."""

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, Array
from anygpu.formats.tflite.operators.operands import integers
from anygpu.formats.tflite.registry import operator
from anygpu.operations import Tensor


def _waves(rows: int, columns: int, period: int) -> Array:
    """The real and imaginary parts of a corner of the transform's matrix."""
    angles = np.outer(np.arange(rows), np.arange(columns)) % period * (-2 * np.pi / period)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(FLOAT32)


@operator("RFFT2D", on_complex=True)
def rfft2d(x: Tensor, lengths: Tensor) -> Tensor:
    """As two matrix products, which suit a GPU at the sizes of audio frames."""
    height, width = integers(lengths)
    x = x[..., :height, :width]
    real, imaginary = (ops.matmul(x, ops.constant(part)) for part in _waves(int(x.shape[-1]), width // 2 + 1, width))
    if height == 1:
        return ops.stack([real, imaginary])
    cosines, sines = map(ops.constant, _waves(height, int(x.shape[-2]), height))
    return ops.stack(
        [
            ops.matmul(cosines, real) - ops.matmul(sines, imaginary),
            ops.matmul(cosines, imaginary) + ops.matmul(sines, real),
        ]
    )


@operator("REAL", on_complex=True)
def real_part(z: Tensor) -> Tensor:
    return z[0]


@operator("IMAG", on_complex=True)
def imaginary_part(z: Tensor) -> Tensor:
    return z[1]


@operator("COMPLEX_ABS", on_complex=True)
def complex_abs(z: Tensor) -> Tensor:
    return ops.elementwise("sqrt", z[0] * z[0] + z[1] * z[1])
