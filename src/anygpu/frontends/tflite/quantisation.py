"""Between a quantised tensor's integers and the float32 values that operators compute on."""

import numpy as np

from anygpu.frontends.tflite.structure import Declaration, Quantisation
from anygpu.frontends.tflite.weights import HELD_AS
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, Array
from anygpu.graph.primitives import quantised


def dequantise(x: Node, tensor: Declaration) -> Node:
    if tensor.quantisation is None:
        return x
    scales, zero_points = _parameters(tensor.quantisation, x.ndim)
    bits = 4 if tensor.type == "int4" else None
    return quantised.dequantise(quantised.quantised(x, ir.constant(scales), ir.constant(zero_points), bits=bits))


def requantise(x: Node, tensor: Declaration) -> Node:
    """Bring a result to the type that the file gives it."""
    dtype = HELD_AS[tensor.type]
    if tensor.quantisation is None:
        return ir.cast(x, dtype)
    scales, zero_points = _parameters(tensor.quantisation, x.ndim)
    steps = ir.elementwise("round", ir.cast(x, FLOAT32) / scales) + zero_points
    low, high = (-8, 7) if tensor.type == "int4" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # The second bound is the largest float32 that an int32 can hold.
    return ir.cast(ir.clip(steps, float(low), float(min(high, 2**31 - 128))), dtype)


def zeros(tensor: Declaration) -> Array:
    """What a variable tensor holds before the first run."""
    zero = 0 if tensor.quantisation is None else tensor.quantisation.zero_points[0]
    return np.full(tensor.shape, zero, HELD_AS[tensor.type])


def _parameters(quantisation: Quantisation, rank: int) -> list[Array]:
    along_axis = (-1,) + (1,) * (rank - quantisation.axis - 1)
    return [
        values.astype(FLOAT32).reshape(along_axis if values.size > 1 else ())
        for values in (quantisation.scales, quantisation.zero_points)
    ]
