"""Decodes weights from the planes of their blocks. graph/primitives/gguf.py has each layout's diagram.

A group is 32 neighbouring values of a row, and a quad is four of those. Each decoder gives a quad's codes as the four
bytes of a word, so that one shift and one mask serve them all.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from anygpu.codegen.inline import choose
from anygpu.codegen.task import Task
from anygpu.graph import Node
from anygpu.graph.expr import Dim, Expr, apply, const, convert, less
from anygpu.graph.primitives.gguf import NON_LINEAR
from anygpu.graph.primitives.packed import FIELDS, GROUP, TILE_ROWS, in_planes, planes_of, values_in_block

QUADS = GROUP // 4
_EACH_BYTE = 0x01010101


class Quad(NamedTuple):
    """A value is (code - zero) * scale + offset. A code has so many `bits`, and may stand for an entry of a `table`."""

    word: Expr
    bits: int
    scale: Expr
    zero: Expr | int = 0
    offset: Expr | None = None
    table: tuple[int, ...] = ()

    def code(self, lane: Dim) -> Expr:
        """Less the zero. Converting is slow, so the bits are put under the exponent that makes them whole."""
        if self.table:
            return Quad(_looked_up(self.table, _bits(self.word, 8 * lane, 4)), 8, self.scale, 128).code(0)
        if not isinstance(lane, int):
            return self._replace(word=_op("right_shift", self.word, 8 * lane)).code(0)
        shift = 16 * (8 * lane + self.bits > 23)
        word, start = _op("right_shift", self.word, shift), 8 * lane - shift
        number = _op("or", _op("and", word, 2**self.bits - 1 << start), 150 - start << 23)
        # A zero point is a small integer, so this sum is exact.
        zero = self.zero if isinstance(self.zero, Expr) else const(self.zero, "f32")
        return apply("subtract", apply("single_of_bits", number), apply("add", const(2.0 ** (23 - start), "f32"), zero))

    def value(self, lane: Dim) -> Expr:
        scaled = apply("multiply", self.code(lane), self.scale)
        return scaled if self.offset is None else apply("add", scaled, self.offset)


class _Block(NamedTuple):
    """One row's block, and the `group` within it. `load` takes a field and a byte of it."""

    load: Callable[[int, Dim], tuple[Expr, Dim]]
    group: Dim

    def word(self, field: int, number: Dim) -> Expr:
        return self.load(field, 4 * number)[0]

    def bytes(self, field: int, start: Dim) -> Expr:
        """The byte at `start` is the lowest. Those above it are there up to the end of its word."""
        word, place = self.load(field, start)
        return _op("right_shift", word, 8 * place)

    def half(self, field: int, start: Dim = 0) -> Expr:
        return apply("half_of_bits", self.bytes(field, start))

    def single(self, field: int) -> Expr:
        return apply("single_of_bits", self.word(field, 0))


class Matrix:
    """The bytes `data`, with all axes but the last as rows."""

    def __init__(self, task: Task, data: Node, layout: str) -> None:
        self.layout, self._task, self._words = layout, task, in_planes(data, layout)
        rows, row_bytes = map(int, self._words.inputs[0].shape)
        self._planes, self._blocks = planes_of(layout, rows, row_bytes), row_bytes // sum(FIELDS[layout])
        self.is_quantised = layout in _DECODERS

    def quad(self, row: Dim, group: Dim, quad: Dim) -> Quad:
        return _DECODERS[self.layout](self._block(row, group), quad)

    def word(self, row: Dim, group: Dim, number: Dim) -> Expr:
        """Of a layout of floats."""
        return self._block(row, group).word(0, number)

    def value(self, row: Dim, column: Dim) -> Expr:
        group, place = column // GROUP, column % GROUP
        if self.is_quantised:
            return self.quad(row, group, place // 4).value(place % 4)
        if self.layout == "f32":
            return apply("single_of_bits", self.word(row, group, place))
        bits = self._block(row, group).bytes(0, 2 * place)
        return (
            apply("half_of_bits", bits)
            if self.layout == "f16"
            else apply("single_of_bits", _op("left_shift", bits, 16))
        )

    def _block(self, row: Dim, group: Dim) -> _Block:
        groups = values_in_block(self.layout) // GROUP
        return _Block(functools.partial(self._load, row, group // groups), group % groups)

    def _load(self, row: Dim, block: Dim, field: int, start: Dim) -> tuple[Expr, Dim]:
        """The word that holds a byte, and the byte's place in it. All loads are whole vectors, to keep those fast."""
        first, units, unit = self._planes[field]
        line = (row // TILE_ROWS * self._blocks + block) * units + start // unit
        within = row % TILE_ROWS * unit + start % unit
        vector, lane = first // 16 + line * (TILE_ROWS * unit // 16) + within // 16, within % 16 // 4
        words = [self._task.load(self._words, (4 * vector + other,)) for other in range(4)]
        return words[lane] if isinstance(lane, int) else choose(lane, words), within % 4


def _word(x: Expr | Dim) -> Expr:
    return const(x, "u32") if isinstance(x, int) else convert(x, "u32")


def _op(name: str, a: Expr | Dim, b: Expr | Dim) -> Expr:
    return _word(a) if name.endswith("shift") and isinstance(b, int) and not b else apply(name, _word(a), _word(b))


def _bits(word: Expr, start: Dim, count: int) -> Expr:
    return _op("and", _op("right_shift", word, start), 2**count - 1)


def _looked_up(table: tuple[int, ...], code: Expr) -> Expr:
    """A word whose lowest byte is one of 16 entries, plus 128."""
    words = [_word(int.from_bytes([x + 128 for x in table[at : at + 4]], "little")) for at in range(0, 16, 4)]
    for bit in (4, 8):
        is_clear = apply("equal", _op("and", code, bit), _word(0))
        words = [apply("where", is_clear, *pair) for pair in zip(words[::2], words[1::2])]
    return _op("right_shift", words[0], _op("multiply", _op("and", code, 3), 8))


def _joined(low: Expr, low_bits: int, high: Expr, high_bits: int) -> Expr:
    """Each byte's low bits from one word, and those above them from another."""
    above = _op("left_shift", _op("and", high, (2**high_bits - 1) * _EACH_BYTE), low_bits)
    return _op("or", _op("and", low, (2**low_bits - 1) * _EACH_BYTE), above)


def _times(number: Expr, factor: Expr, zero: int = 0) -> Expr:
    return apply("multiply", number, convert(apply("subtract", convert(factor, "i32"), const(zero, "i32")), "f32"))


def _nibbles(b: _Block, field: int, quad: Dim, first: Dim = 0) -> Expr:
    return _op("right_shift", b.word(field, first + quad % 4), 4 * (quad // 4))


def _five_bits(b: _Block, quad: Dim) -> Expr:
    # The product moves bit i to byte i.
    return _joined(_nibbles(b, 2, quad), 4, _op("multiply", _bits(b.word(1, 0), 4 * quad, 4), 0x204081), 1)


def _pairs(b: _Block, field: int, quad: Dim) -> Expr:
    return _op("right_shift", b.word(field, 8 * (b.group // 4) + quad), 2 * (b.group % 4))


def _q2_k(b: _Block, quad: Dim) -> Quad:
    factors = b.bytes(0, 2 * b.group + quad // 4)
    scale, offset = _times(b.half(2), _bits(factors, 0, 4)), _times(b.half(2, 2), _bits(factors, 4, 4))
    return Quad(_pairs(b, 1, quad), 2, scale, 0, apply("negative", offset))


def _q3_k(b: _Block, quad: Dim) -> Quad:
    at = 2 * b.group + quad // 4
    low, high = _bits(b.bytes(2, at % 8), 4 * (at // 8), 4), _bits(b.bytes(3, at % 4), 2 * (at // 4), 2)
    word = _joined(_pairs(b, 1, quad), 2, _op("right_shift", b.word(0, quad), b.group), 1)
    return Quad(word, 3, _times(b.half(4), _joined(low, 4, high, 2), 32), 4)


def _with_six_bit_factors(b: _Block, quad: Dim, has_fifth_bit: bool) -> Quad:
    word = _op("right_shift", b.word(1 + has_fifth_bit, 8 * (b.group // 2) + quad), 4 * (b.group % 2))
    if has_fifth_bit:
        word = _joined(word, 4, _op("right_shift", b.word(1, quad), b.group), 1)
    factors = []
    for side in range(2):
        first, nibbles = b.word(0, 1 + side), _op("right_shift", b.word(0, 3), 4 * side)
        four = apply("where", less(b.group, 4), first, _joined(nibbles, 4, _op("right_shift", first, 6), 2))
        factors.append(_times(b.half(0, 2 * side), _bits(four, 8 * (b.group % 4), 6)))
    return Quad(word, 4 + has_fifth_bit, factors[0], 0, apply("negative", factors[1]))


def _q6_k(b: _Block, quad: Dim) -> Quad:
    low = _op("right_shift", b.word(0, 16 * (b.group // 4) + 8 * (b.group % 2) + quad), 4 * (b.group // 2 % 2))
    factor = _op("xor", _bits(b.bytes(2, 2 * b.group + quad // 4), 0, 8), 128)
    return Quad(_joined(low, 4, _pairs(b, 1, quad), 2), 6, _times(b.half(3), factor, 128), 32)


def _iq4_xs(b: _Block, quad: Dim) -> Quad:
    factor = _joined(_bits(b.word(2, 0), 4 * b.group, 4), 4, _bits(b.bytes(1, 0), 2 * b.group, 2), 2)
    return Quad(_nibbles(b, 3, quad, 4 * b.group), 8, _times(b.half(0), factor, 32), table=NON_LINEAR)


_DECODERS: dict[str, Callable[[_Block, Dim], Quad]] = {
    "q4_0": lambda b, quad: Quad(_nibbles(b, 1, quad), 4, b.half(0), 8),
    "q4_1": lambda b, quad: Quad(_nibbles(b, 1, quad), 4, b.half(0), 0, b.half(0, 2)),
    "q5_0": lambda b, quad: Quad(_five_bits(b, quad), 5, b.half(0), 16),
    "q5_1": lambda b, quad: Quad(_five_bits(b, quad), 5, b.half(0), 0, b.half(0, 2)),
    "q8_0": lambda b, quad: Quad(_op("xor", b.word(1, quad), 128 * _EACH_BYTE), 8, b.half(0), 128),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": functools.partial(_with_six_bit_factors, has_fifth_bit=False),
    "q5_k": functools.partial(_with_six_bit_factors, has_fifth_bit=True),
    "q6_k": _q6_k,
    "iq4_nl": lambda b, quad: Quad(_nibbles(b, 1, quad), 8, b.half(0), table=NON_LINEAR),
    "iq4_xs": _iq4_xs,
    "int4_f16_zero": lambda b, quad: Quad(_nibbles(b, 2, quad), 4, b.half(0), b.half(1)),
    "int4_f32": lambda b, quad: Quad(_nibbles(b, 1, quad), 4, b.single(0), 8),
    "int4_f32_zero": lambda b, quad: Quad(_nibbles(b, 2, quad), 4, b.single(0), b.half(1)),
}
