"""Puts an array on the GPU, where it stays."""

import numpy as np

from anygpu.errors import UnsupportedError, quoted
from anygpu.graph.dtypes import Array, packed
from anygpu.runtime import DeviceArray
from anygpu.runtime.gpu import Gpu


def upload(gpu: Gpu, array: Array, name: str) -> DeviceArray:
    stored = packed(array.dtype)
    if (size := array.size * stored.itemsize) > (limit := gpu.description.limits["max-buffer-size"]):
        raise UnsupportedError(
            f"{quoted(name)} takes {size:,} bytes, but a tensor that stays on {gpu.description} has {limit:,} at most."
        )
    buffer = gpu.upload(np.asarray(array, stored, order="C"), size + -size % 4) if size else None
    return DeviceArray(gpu, buffer, array.shape, array.dtype, stored)
