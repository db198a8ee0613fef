"""Quantising to bytes by a tensor's own range, and products of bytes."""

from anygpu.graph.dtypes import FLOAT32, INT32, UINT8
from anygpu.graph.expr import Dim, product
from anygpu.graph.node import Accepts, Node, Primitive
from anygpu.graph.primitives.constants import constant
from anygpu.graph.primitives.elementwise import Pointwise, cast, equal, maximum, where
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.products import Linear
from anygpu.graph.primitives.quantised import quotient, to_codes
from anygpu.graph.primitives.reductions import reduce
from anygpu.graph.primitives.views import full, reshape, with_rank

__all__ = ["ByteProduct", "DynamicCodes", "DynamicScale", "Peaks", "quantise_dynamically"]


class Peaks(Primitive):
    """How far a float32 tensor reaches above zero, and how far below. Both are NaN if any element is."""

    is_arithmetic = True

    def decompose(self, node: Node, x: Node) -> Node:
        return maximum(reduce("max", reshape(x, (1, x.size)) * constant([[1], [-1]], FLOAT32), 1), 0)

    def flops(self, node: Node) -> Dim:
        return 2 * node.inputs[0].size


class DynamicScale(Primitive):
    """The scale and the zero point that spread a tensor's peaks over a byte. With no range, the scale is 1."""

    is_light = is_arithmetic = True
    title, prominence, light_cost = "Elementwise", 6, 2

    def decompose(self, node: Node, peaks: Node) -> Node:
        above, below = peaks[:1], peaks[1:]
        span = above + below
        scale = where(equal(span, 0), 1, quotient(span, constant(255, FLOAT32)))
        return where(constant([True, False]), scale, to_codes(quotient(below, scale), None, UINT8))


class DynamicCodes(Pointwise):
    """The operands are a tensor, and the scale and the zero point that come from its own peaks."""

    is_arithmetic = may_jump = True
    title, prominence, light_cost = "Elementwise", 6, 2

    def decompose(self, node: Node, x: Node, scale: Node, zero: Node) -> Node:
        return to_codes(quotient(x, scale), zero, UINT8)


def quantise_dynamically(x: Node) -> tuple[Node, Node, Node]:
    """The uint8 codes of a float32 tensor, their scale and their zero point."""
    peaks = full((2,), 0, FLOAT32) if x.size == 0 else emit(Peaks(), [x], (2,), FLOAT32)
    both = emit(DynamicScale(), [peaks], (2,), FLOAT32)
    scale, zero = both[0], cast(both[1], UINT8)
    return emit(DynamicCodes(), [x, with_rank(scale, x.ndim), with_rank(zero, x.ndim)], x.shape, UINT8), scale, zero


class ByteProduct(Primitive):
    """The int32 matmul or convolution `linear`, of bytes less their one zero point and of weights that are bytes.

    The operands are the data, the weights and the zero point. With a scale after those, the data is float32, and
    stands for its `DynamicCodes`.
    """

    linear: Linear

    is_arithmetic = is_product = may_overflow = stores_once = True

    def decompose(self, node: Node, x: Node, weights: Node, zero: Node, scale: Node | None = None) -> Node:
        codes = x if scale is None else emit(DynamicCodes(), [x, scale, zero], x.shape, UINT8)
        return emit(self.linear, [cast(codes, INT32) - cast(zero, INT32), weights], node.shape, INT32)

    def accepts(self, node: Node, place: int) -> Accepts:
        return Accepts.VIEWS if place < 2 else Accepts.ANYTHING

    def flops(self, node: Node) -> Dim:
        return 2 * node.size * product(node.inputs[1].shape[:-1])
