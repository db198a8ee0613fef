"""Finds the integer products whose operands are bytes, for devices that multiply those several at a time."""

import math

from anygpu.compiler.passes.rewrite import Readers, applies, rewrite
from anygpu.graph import Graph, Node, ir, is_one
from anygpu.graph.dtypes import INT8, INT32, UINT8

# A shorter sum would be mostly padding, and a longer one more steps than a loop may take.
_DEPTHS = range(32, 1 << 20)


def multiply_bytes(graph: Graph) -> Graph:
    if not any(isinstance(node.primitive, ir.Linear) and node.dtype == INT32 for node in graph.live):
        return graph
    return rewrite(graph, _product)


def _product(node: Node, readers: Readers) -> Node | None:
    linear = node.primitive
    if not isinstance(linear, ir.Matmul | ir.Conv) or node.dtype != INT32 or not _are_bytes(weights := node.inputs[1]):
        return None
    is_one_matrix = linear.groups == 1 if isinstance(linear, ir.Conv) else all(map(is_one, weights.shape[:-2]))
    if not is_one_matrix or math.prod(weights.shape[:-1]) not in _DEPTHS or not (found := _centred(node.inputs[0])):
        return None
    return ir.emit(ir.ByteProduct(linear), [found[0], weights, *found[1:]], node.shape, INT32)


def _are_bytes(weights: Node) -> bool:
    """With no scale, and at most a zero point for each column."""
    if not isinstance(packing := weights.primitive, ir.Unpack) or packing.per_word > 1 or set(packing.blocks) != {1}:
        return False
    codes, scale, zero = weights.inputs
    is_by_column = all(map(is_one, zero.shape[:-1])) and (zero.dtype == codes.dtype or ir.scalar_of(zero) == 0)
    return codes.dtype in (INT8, UINT8) and ir.scalar_of(scale) == 1 and is_by_column


def _centred(x: Node) -> list[Node] | None:
    """The operands of a `ByteProduct`, but for the weights, whose data less its zero point is x."""
    if x.primitive.is_layout and not x.is_constant:
        found = _centred(x.inputs[0])
        return found and [ir.emit(x.primitive, found[:1], x.shape, found[0].dtype), *_ranked(found[1:], x)]
    wide, zero = x.inputs if applies(x, "subtract") else (x, ir.constant(0, INT32))
    if not wide.is_a(ir.Cast) or (codes := wide.inputs[0]).dtype not in (INT8, UINT8) or not is_one(zero.size):
        return None
    # A convolution's padding holds the zero point, which must therefore be a code.
    own, possible = _source(zero), range(256) if codes.dtype == UINT8 else range(-128, 128)
    if own.dtype != codes.dtype and ir.scalar_of(own) not in possible:
        return None
    if codes.is_a(ir.DynamicCodes) and not codes.is_constant and _source(codes.inputs[2]) is own:
        data, scale, zero = codes.inputs
        return [data, *_ranked([zero, scale], x)]
    return [codes, *_ranked([zero], x)]


def _ranked(numbers: list[Node], like: Node) -> list[Node]:
    return [ir.reshape(number, (1,) * like.ndim) for number in numbers]


def _source(number: Node) -> Node:
    """Before it was reshaped, or cast to int32."""
    while number.primitive.is_layout or (number.is_a(ir.Cast) and number.dtype == INT32):
        number = number.inputs[0]
    return number
