"""A tensor that stays on the GPU between runs."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu.graph.dtypes import Array, DType

if TYPE_CHECKING:
    from anygpu.runtime.gpu import Gpu


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Never changed once it is made, though a plan may append to it in its buffer.

    `stored` is the dtype in the buffer, which an empty tensor lacks.
    """

    gpu: "Gpu"
    buffer: Any
    shape: tuple[int, ...]
    dtype: DType
    stored: DType

    def numpy(self) -> Array:
        if self.buffer is None or 0 in self.shape:
            return np.zeros(self.shape, self.dtype)
        from anygpu.runtime.native import Commands, Copy, Staging

        size = math.prod(self.shape) * self.stored.itemsize
        with self.gpu.reporting():
            staging = Staging(self.gpu, size + -size % 4, upload=False)
            Commands(self.gpu, [Copy(self.buffer, 0, staging.buffer, 0, staging.size)]).submit()
            staging.request()
            return staging.wait()[:size].view(self.stored).reshape(self.shape).astype(self.dtype)
