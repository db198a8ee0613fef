"""The storage layer of WebGL: how a tensor lies in a texture, whose texels are four 32-bit words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.codegen.formats import decoder, field
from anygpu.codegen.storage import Storage
from anygpu.graph.dtypes import FLOAT16, bits_of, format_of, is_wide, kind_of
from anygpu.graph.expr import Dim, Expr, Shape, as_expr, ceil_div, convert, intern, product, ravel

# What every WebGL 2 grants: texels a side, and render targets at once.
WIDEST, LAYERS = 2048, 4


@dataclass(frozen=True, eq=False)
class Layout:
    """Flat, or else with each row of the last axis in whole texels. Rows then take turns among the `layers`.

    A 64-bit tensor is flat, and its `shape` ends in one more axis, for the two words.
    """

    shape: Shape
    is_flat: bool = True
    layers: int = 1
    is_weight: bool = False

    @property
    def folded(self) -> Shape:
        """The tensor as (outer, rows, columns)."""
        if self.is_flat:
            return 1, 1, product(self.shape)
        return product(self.shape[:-2]), *((1, *self.shape)[-2:])

    @property
    def grid(self) -> Shape:
        """A layer's texels, likewise."""
        outer, rows, columns = self.folded
        return outer, ceil_div(rows, self.layers), ceil_div(columns, 4)

    @property
    def texels(self) -> Dim:
        return product(self.grid)

    @property
    def width(self) -> int:
        """Fragments run in blocks, so a strip of one row would leave most idle."""
        if self.is_weight or not isinstance(self.texels, int):
            return WIDEST
        return min(WIDEST, 1 << math.isqrt(self.texels - 1).bit_length())

    def place(self, index: Sequence[Dim]) -> tuple[Dim, Dim]:
        """An element's layer, and its number there."""
        if self.is_flat:
            return 0, ravel(index, self.shape)
        (row, column), (_, rows, quads) = (0, *index)[-2:], self.grid
        line = ravel(index[:-2], self.shape[:-2]) * rows + row // self.layers
        return row % self.layers, line * quads * 4 + column


@dataclass(frozen=True, eq=False)
class Texture(Storage):
    layout: Layout

    def load(self, index: Sequence[Dim]) -> Expr:
        """An index out of range gives some value, and does no harm."""
        if is_wide(self.stored):
            return intern("call", self.word, [self._word(*self.layout.place((*index, k))) for k in range(2)], "vec2u")
        layer, number = self.layout.place(index)
        word = self._word(layer, number // self.per_word)
        if self.stored == FLOAT16:
            return intern("half", "f32", (word, as_expr(number % self.per_word)))
        value = intern("call", "f32", (word,), "uintBitsToFloat") if self.word == "f32" else convert(word, self.word)
        if self.per_word > 1:
            value = field(value, as_expr(number % self.per_word * (32 // self.per_word)), bits_of(self.stored))
        if (form := format_of(self.stored)) is not None and form.kind == "f":
            function, arguments = decoder(form)
            value = intern("call", "f32", (convert(value, "u32"), *arguments), function)
        return convert(value, kind_of(self.dtype))

    def _word(self, layer: Dim, place: Dim) -> Expr:
        texel = intern("texel", "u32", map(as_expr, (place // 4, layer)), self)
        return intern("lane", "u32", (texel, as_expr(place % 4)))
