"""TFLite's element types, and its ways of storing a tensor."""

import math

import numpy as np

from anygpu.errors import ModelError, quoted
from anygpu.frontends.tflite.structure import Declaration, Sparsity
from anygpu.graph.dtypes import FLOAT32, INT8, INT64, UINT8, Array, DType

_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
# The types that inputs and outputs may have.
DTYPES: dict[str, DType] = {name: np.dtype(name) for name in _PLAIN.split()}
# Those of inner tensors too. A complex one has a leading axis of its two parts, and a resource is its name's bytes.
HELD_AS: dict[str, DType] = DTYPES | {"int4": INT8, "complex64": FLOAT32, "resource": UINT8}


def read_array(tensor: Declaration, data: Array) -> Array:
    """A stored tensor, dense and read-only."""
    subject = f"tensor {quoted(tensor.name)}"
    offsets = None if tensor.sparsity is None else _offsets(tensor.sparsity, tensor.shape, subject)
    count = math.prod(tensor.shape) if offsets is None else offsets.size
    stored = np.dtype(np.complex64) if tensor.type == "complex64" else HELD_AS[tensor.type]
    needed = (count + 1) // 2 if tensor.type == "int4" else count * stored.itemsize
    if data.size != needed:
        raise ModelError(f"{subject} holds {data.size:,} bytes, but its shape {tensor.shape} needs {needed:,}.")
    if tensor.type == "int4":
        values = (np.stack([data << 4, data], -1).view(INT8) >> 4).reshape(-1)[:count]
    else:
        values = np.require(data.view(stored), requirements="A")
    if offsets is not None:
        dense = np.zeros(math.prod(tensor.shape), stored)
        dense[offsets] = values
        values = dense
    array = values.reshape(tensor.shape)
    if tensor.type == "complex64":
        array = np.stack([array.real, array.imag])
    array.flags.writeable = False
    return array


def _offsets(sparsity: Sparsity, shape: tuple[int, ...], subject: str) -> Array:
    """Where in the dense tensor each stored value goes. Levels past the rank step within a block."""
    misfit = ModelError(f"sparse {subject} has indices that do not fit its shape {shape}.")
    order, rank = list(sparsity.order), len(shape)
    if sorted(order) != list(range(rank + len(sparsity.blocked_axes))) or len(sparsity.levels) != len(order):
        raise misfit
    extents = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(sparsity.blocked_axes, rank):
        size = sparsity.levels[order.index(block)].size
        if not 0 <= axis < rank or size < 1 or extents[axis] % size:
            raise misfit
        extents.append(size)
        strides.append(strides[axis])
        extents[axis], strides[axis] = extents[axis] // size, strides[axis] * size
    offsets: Array = np.zeros(1, INT64)
    for axis, level in zip(order, sparsity.levels):
        if level.segments is None or level.indices is None:
            if level.size != extents[axis]:
                raise misfit
            offsets = (offsets[:, None] + np.arange(level.size) * strides[axis]).reshape(-1)
            continue
        counts = np.diff(level.segments)
        inside = ((level.indices >= 0) & (level.indices < extents[axis])).all()
        if not inside or counts.size != offsets.size or (counts < 0).any() or counts.sum() != level.indices.size:
            raise misfit
        offsets = np.repeat(offsets, counts) + level.indices * strides[axis]
    return offsets
