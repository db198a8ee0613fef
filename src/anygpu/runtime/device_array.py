"""A tensor that stays on the GPU between runs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from anygpu.errors import UnsupportedError, quoted
from anygpu.graph.dtypes import Array, DType, packed
from anygpu.runtime.drivers.base import Buffer
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.staging import download


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Never changed once it is made, though a plan may append to it in its buffer.

    `stored` is the dtype in the buffer, which an empty tensor lacks.
    """

    gpu: Gpu
    buffer: Buffer | None
    shape: tuple[int, ...]
    dtype: DType
    stored: DType

    def shortened(self, length: int) -> "DeviceArray":
        """The start of axis 1, where axis 0 has size 1, in the same buffer."""
        return replace(self, shape=(1, length, *self.shape[2:]))

    def numpy(self) -> Array:
        if self.buffer is None or 0 in self.shape:
            return np.zeros(self.shape, self.dtype)
        data = download(self.gpu, self.buffer, math.prod(self.shape) * self.stored.itemsize)
        return data.view(self.stored).reshape(self.shape).astype(self.dtype, copy=False)


def upload(gpu: Gpu, array: Array, name: str) -> DeviceArray:
    stored = packed(array.dtype)
    if (size := array.size * stored.itemsize) > (limit := gpu.description.limits["max-buffer-size"]):
        raise UnsupportedError(
            f"{quoted(name)} takes {size:,} bytes, but a tensor that stays on {gpu.description} has {limit:,} at most."
        )
    buffer = gpu.upload(np.asarray(array, stored, order="C"), size + -size % 4) if size else None
    return DeviceArray(gpu, buffer, array.shape, array.dtype, stored)
