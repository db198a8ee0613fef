"""Keeps large float32 weights in float16. Matrix units take them so, and other kernels widen them."""

import bisect
import itertools

import numpy as np

from anygpu.compiler.passes.rewrite import Readers, applies, rewrite
from anygpu.graph import Graph, Node, attribute, ir, is_one
from anygpu.graph.dtypes import FLOAT16, FLOAT32, Array
from anygpu.graph.precision import Precision

# A GPU may flush float16's subnormals, below 6e-5, to zero. That must be small beside the largest value.
_LOWEST_PEAK, _HIGHEST_PEAK = 2.0**-6, 65504
_SMALLEST_WEIGHT = 256
_SPARED_SHARE = 0.04
# Smaller tables and addends tend to be coordinates, such as anchors, for which three digits are too few.
_SMALLEST_TABLE = 1 << 17


def halve_weights(graph: Graph, precision: Precision, spares: bool = True) -> Graph:
    """Unless it `spares` them, even the smallest weights are halved, as matrix units need."""
    if precision.weights != FLOAT16:
        return graph
    halved = _worth_halving(graph, spares or precision.alike)
    peaks = {weights: _peaks(weights, tuple(range(weights.ndim - 1))) for weights in halved}
    peaks = {weights: found for weights, found in peaks.items() if np.isfinite(found).all()}
    # Layers of one shape are treated alike, so that they go on sharing a shader: fetching another takes microseconds.
    scaled = {weights.shape for weights, found in peaks.items() if not _in_range(found[found > 0])}

    def product(node: Node, readers: Readers) -> Node | None:
        """Output channels are brought into range by powers of two, which the epilogue undoes."""
        if not node.is_a(ir.Linear) or node.inputs[1] not in peaks:
            return None
        x, weights = node.inputs
        if weights.shape not in scaled:
            return ir.rebuild(node, [x, _halved(weights)])
        scales = np.ldexp(np.float32(1), np.clip(np.frexp(peaks[weights])[1] - 8, -100, 120))
        return ir.rebuild(node, [x, _halved(weights * (1 / scales))]) * ir.constant(scales)

    return rewrite(graph, product, _table)


def _worth_halving(graph: Graph, spares: bool) -> list[Node]:
    """Widening slows a shallow product, so the smallest weights, which would save little, are left alone."""
    operands = dict.fromkeys(x.inputs[1] for x in graph.nodes() if x.is_a(ir.Linear) and not x.is_constant)
    # Depthwise filters, which have one input, would only be widened again.
    weights = [x for x in operands if _is_weight(x, _SMALLEST_TABLE if is_one(x.shape[-2]) else _SMALLEST_WEIGHT)]
    sizes = sorted(int(x.size) for x in weights)
    spared = bisect.bisect_right(list(itertools.accumulate(sizes)), spares * _SPARED_SHARE * sum(sizes))
    return [x for x in weights if x.size >= sizes[spared]]


def _table(node: Node, readers: Readers) -> Node | None:
    """Embeddings, whether they are looked up or added."""
    for place in (0,) if node.is_a(ir.Gather) else (0, 1) if applies(node, "add") else ():
        if _is_weight(table := node.inputs[place], _SMALLEST_TABLE) and _in_range(_peaks(table, None)):
            return ir.rebuild(node, [_halved(x) if x is table else x for x in node.inputs])
    return None


def _is_weight(x: Node, smallest: int) -> bool:
    return x.is_constant and not x.is_a(ir.Unpack) and x.dtype == FLOAT32 and x.size >= smallest


def _peaks(x: Node, axes: tuple[int, ...] | None) -> Array:
    return np.asarray(np.abs(ir.value_of(x)).max(axes))


def _in_range(peaks: Array) -> bool:
    return bool(((peaks >= _LOWEST_PEAK) & (peaks <= _HIGHEST_PEAK)).all())


def _halved(x: Node) -> Node:
    attribute([half := ir.cast(x, FLOAT16)], ())
    return half
