"""Puts an array on the GPU, where it stays."""

from typing import TYPE_CHECKING

from anygpu.dtypes import Array, packed, saturate
from anygpu.errors import UnsupportedError, quoted
from anygpu.feeds import require_range
from anygpu.runtime import Resident

if TYPE_CHECKING:
    from anygpu.runtime.gpu import Gpu


def upload(gpu: "Gpu", array: Array, name: str) -> Resident:
    require_32_bits(name, array)
    stored = packed(array.dtype)
    if (size := array.size * stored.itemsize) > (limit := gpu.description.limits["max-buffer-size"]):
        raise UnsupportedError(
            f"{quoted(name)} takes {size:,} bytes, but a tensor that stays on {gpu.description} has {limit:,} at most."
        )
    buffer = gpu.upload(saturate(array, stored), size + -size % 4) if size else None
    return Resident(gpu, buffer, array.shape, array.dtype, stored)


def require_32_bits(name: str, array: Array) -> None:
    if array.dtype.itemsize > 4 and array.dtype.kind in "iu":
        require_range(name, array, packed(array.dtype), ", the widest integer of a GPU")
