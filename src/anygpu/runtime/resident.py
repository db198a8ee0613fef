"""A tensor that stays on the GPU between runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu.dtypes import Array, DType

if TYPE_CHECKING:
    from anygpu.runtime.gpu import Gpu


@dataclass(frozen=True, eq=False)
class Resident:
    """Never changed once it is made, though a plan may append to it in its buffer.

    `stored` is the dtype in the buffer, which an empty tensor lacks.
    """

    gpu: "Gpu"
    buffer: Any
    shape: tuple[int, ...]
    dtype: DType
    stored: DType

    def numpy(self) -> Array:
        if self.buffer is None:
            return np.zeros(self.shape, self.dtype)
        with self.gpu.session():
            raw = self.gpu.device.queue.read_buffer(self.buffer)
        return np.frombuffer(raw, self.stored, int(np.prod(self.shape))).reshape(self.shape).astype(self.dtype)
