"""Between integer codes and the values that they stand for: (code - zero) * scale.

A scale and a zero point have the rank of the codes. Along each axis they have one entry, or one for each block.
Dequantised weights are a constant like any other, until passes/pack.py finds that their reader can take the codes.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT32, INT8, INT32, UINT8, UINT32, DType, bits_of, format_of, is_float, is_signed
from anygpu.graph.expr import Shape, ceil_div
from anygpu.graph.node import Box, Node, Primitive, Slicing
from anygpu.graph.primitives.boxes import alike, clipped
from anygpu.graph.primitives.constants import Constant, constant
from anygpu.graph.primitives.elementwise import cast, clip, elementwise
from anygpu.graph.primitives.emit import emit
from anygpu.graph.primitives.joins import pad, stack
from anygpu.graph.primitives.views import broadcast_to, expand_dims, reshape, slice_axis, with_rank
from anygpu.graph.shapes import is_one

__all__ = ["Dequantise", "FromCodes", "Unpack"]

# The largest float32 that an int32 can hold.
_LARGEST_CODE = 2**31 - 128


class FromCodes(Primitive):
    """The operands are the codes, which lie `per_word` in an element, the scale and the zero point."""

    blocks: tuple[int, ...]
    per_word: int

    folds_by_shard = True

    def shard(self, node: Node, box: Box) -> Slicing:
        """A shard starts with a block, a word and a vector, and its codes end with one."""
        units = (*self.blocks[:-1], math.lcm(self.blocks[-1], self.per_word, 4))
        rounded = [range(span.start // unit * unit, -(-span.stop // unit) * unit) for span, unit in zip(box, units)]

        def part(x: Node, shares: Sequence[int]) -> Box:
            spans = zip(rounded, shares, x.shape)
            return tuple(clipped(span.start // share, span.stop // share, size) for span, share, size in spans)

        ones, (codes, *factors) = (1,) * node.ndim, node.inputs
        needs = [part(codes, (*ones[1:], self.per_word)), *(part(x, self.blocks) for x in factors)]
        return alike(node, part(node, ones), needs)


class Dequantise(FromCodes):
    bits: int

    def decompose(self, node: Node, codes: Node, scale: Node, zero: Node) -> Node:
        return _values(codes, scale, zero, self.blocks, node.dtype)


class Unpack(FromCodes):
    """A weight that is never stored: each load computes it from the codes."""

    def decompose(self, node: Node, codes: Node, scale: Node, zero: Node) -> Node:
        if (per_word := self.per_word) > 1:
            bits = 32 // per_word
            half = 2 ** (bits - 1) if is_signed(codes.dtype) else 0
            codes = (cast(fields(cast(codes, UINT32), bits), INT8) ^ half) - half
        return _values(codes, scale, zero, self.blocks, node.dtype)[..., : node.shape[-1]]


@dataclass(frozen=True)
class Quantised:
    """`bits` is how many each code needs, which may be fewer than its dtype has."""

    codes: Node
    scale: Node
    zero: Node
    blocks: tuple[int, ...]
    bits: int


def quantised(
    codes: Node,
    scale: Node | None = None,
    zero: Node | None = None,
    blocks: Sequence[int] | None = None,
    bits: int | None = None,
) -> Quantised:
    """Without `blocks`, the scale and the zero point broadcast as in NumPy."""
    blocks = tuple(blocks or (1,) * codes.ndim)
    scale, zero = constant(1, FLOAT32) if scale is None else scale, constant(0, INT32) if zero is None else zero
    scale, zero = (_fitted(_collapsed(plain(x)), codes.shape, blocks) for x in (scale, zero))
    integers = not is_float(codes.dtype)
    return Quantised(plain(codes) if integers else codes, scale, zero, blocks, bits or bits_of(codes.dtype))


def dequantise(x: Quantised, dtype: DType = FLOAT32) -> Node:
    inputs = (x.codes, x.scale, x.zero)
    if all(part.is_constant for part in inputs):
        return emit(Dequantise(x.blocks, per_word=1, bits=x.bits), inputs, x.codes.shape, dtype)
    return _values(*inputs, x.blocks, dtype)


def unpacked_in_loads(x: Quantised, dtype: DType) -> Node:
    """Weights that are never stored as `dtype`. Their rows are padded to whole vectors and whole words."""
    per_word = 32 // x.bits if x.bits < 8 and x.codes.dtype.kind in "iu" else 1
    width = int(x.codes.shape[-1])
    width += -width % max(4, per_word)
    codes = _lengthened(x.codes, width)
    scale, zero = (p if is_one(p.shape[-1]) else _lengthened(p, -(-width // x.blocks[-1])) for p in (x.scale, x.zero))
    if per_word > 1:
        parts = [cast(codes[..., i::per_word], UINT32) & (2**x.bits - 1) for i in range(per_word)]
        words = functools.reduce(operator.or_, (part * 2 ** (i * x.bits) for i, part in enumerate(parts)))
        codes = cast(words, INT32) if is_signed(codes.dtype) else words
    return emit(Unpack(blocks=x.blocks, per_word=per_word), (codes, scale, zero), x.codes.shape, dtype)


def quotient(a: Node, b: Node) -> Node:
    """In float32, so that a value halfway between two codes is seen to be."""
    return cast(a, FLOAT32) / cast(b, FLOAT32)


def to_codes(steps: Node, zero: Node | None, dtype: DType) -> Node:
    """Round half to even, add the zero point, and saturate to an integer dtype."""
    steps = elementwise("round", steps)
    if zero is not None:
        steps += cast(_collapsed(plain(zero)), FLOAT32)
    count = 2 ** bits_of(dtype)
    low = -count // 2 if is_signed(dtype) else 0
    return cast(clip(steps, float(low), float(min(low + count - 1, _LARGEST_CODE))), dtype)


def spread(x: Node, shape: Shape, blocks: Sequence[int]) -> Node:
    """A scale or a zero point with each entry repeated over its block, so that it broadcasts to `shape`."""
    return _repeated(_fitted(x, shape, blocks), shape, blocks)


def fields(words: Node, bits: int) -> Node:
    """Split the unsigned words along the last axis into uint8 codes, lowest bits first."""
    count = bits_of(words.dtype) // bits
    if count == 1:
        return words
    parts = [cast(elementwise("right_shift", words, i * bits) & (2**bits - 1), UINT8) for i in range(count)]
    return reshape(stack(parts, -1), (*words.shape[:-1], words.shape[-1] * count))


def plain(x: Node) -> Node:
    """The same values in one of NumPy's own dtypes."""
    form = format_of(x.dtype)
    return x if form is None else cast(x, {"f": FLOAT32, "i": INT8, "u": UINT8}[form.kind])


def _collapsed(x: Node) -> Node:
    """One number, if all are the same: it then needs no buffer."""
    if (
        not isinstance(x.primitive, Constant)
        or not (values := x.primitive.value).size
        or (values != values.flat[0]).any()
    ):
        return x
    return constant(values.flat[0])


def _fitted(x: Node, shape: Shape, blocks: Sequence[int]) -> Node:
    x = reshape(x, ()) if is_one(x.size) else x
    counts = tuple(ceil_div(size, block) for size, block in zip(shape, blocks))
    if x.ndim > len(shape) or any(not is_one(own) and own != count for own, count in zip(x.shape[::-1], counts[::-1])):
        raise InputError(f"a scale or zero point has shape {x.shape}, but data of shape {shape} needs {counts}.")
    return with_rank(x, len(shape))


def _repeated(x: Node, shape: Shape, blocks: Sequence[int]) -> Node:
    for axis, (size, block) in enumerate(zip(shape, blocks)):
        if not is_one(x.shape[axis]):
            before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
            x = broadcast_to(expand_dims(x, axis + 1), (*before, block, *after))
            x = slice_axis(reshape(x, (*before[:-1], before[-1] * block, *after)), axis, 0, size)
    return x


def _lengthened(x: Node, length: int) -> Node:
    return pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])], "edge")


def _values(codes: Node, scale: Node, zero: Node, blocks: Sequence[int], dtype: DType) -> Node:
    working = FLOAT32 if is_float(dtype) else INT32
    if math.prod(blocks) > 1:
        scale, zero = (_repeated(x, codes.shape, blocks) for x in (scale, zero))
    return cast((cast(codes, working) - cast(zero, working)) * cast(scale, working), dtype)
