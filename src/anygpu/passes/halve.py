"""Keeps large float32 weights in float16. Shaders widen them as they load, so all arithmetic stays float32."""

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import FLOAT16, FLOAT32, Array
from anygpu.ir import Graph, attribute
from anygpu.operations import Tensor
from anygpu.passes.rewrite import Readers, applies, rewrite

# A GPU may flush float16's subnormals, below 6e-5, to zero. That must be small beside the largest value.
_LOWEST_PEAK, _HIGHEST_PEAK = 2.0**-6, 65504
_SMALLEST_WEIGHT = 256
# Smaller tables and addends tend to be coordinates, such as anchors, for which three digits are too few.
_SMALLEST_TABLE = 1 << 17


def halve_weights(graph: Graph[Tensor]) -> Graph[Tensor]:
    return rewrite(graph, _product, _table)


def _product(node: Tensor, readers: Readers) -> Tensor | None:
    """An output channel whose weights are out of range is scaled by a power of two, which the epilogue undoes."""
    if node.op not in ("matmul", "conv", "conv_transpose") or not _is_weight(node.inputs[1], _SMALLEST_WEIGHT):
        return None
    x, weights = node.inputs
    peaks = _peaks(weights, tuple(range(weights.ndim - 1)))
    if not np.isfinite(peaks).all():
        return None
    if _in_range(peaks[peaks > 0]):
        return ops.rebuild(node, [x, _halved(weights)])
    scales = np.ldexp(np.float32(1), np.clip(np.frexp(peaks)[1] - 8, -100, 120))
    return ops.rebuild(node, [x, _halved(weights * (1 / scales))]) * ops.constant(scales)


def _table(node: Tensor, readers: Readers) -> Tensor | None:
    """Embeddings, whether they are looked up or added."""
    for place in (0,) if node.op == "gather" else (0, 1) if applies(node, "add") else ():
        if _is_weight(table := node.inputs[place], _SMALLEST_TABLE) and _in_range(_peaks(table, None)):
            return ops.rebuild(node, [_halved(x) if x is table else x for x in node.inputs])
    return None


def _is_weight(x: Tensor, smallest: int) -> bool:
    return x.is_constant and x.op != "unpack" and x.dtype == FLOAT32 and x.size >= smallest


def _peaks(x: Tensor, axes: tuple[int, ...] | None) -> Array:
    return np.asarray(np.abs(ops.value_of(x)).max(axes))


def _in_range(peaks: Array) -> bool:
    return bool(((peaks >= _LOWEST_PEAK) & (peaks <= _HIGHEST_PEAK)).all())


def _halved(x: Tensor) -> Tensor:
    attribute([half := ops.cast(x, FLOAT16)], ())
    return half
