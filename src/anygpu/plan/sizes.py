"""Sizes as plain data: an integer, a symbol's name, or (operation, operand, ...)."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from anygpu.graph.expr import Dim, Expr, remembered
from anygpu.graph.expr.index import OPERATIONS

Size: TypeAlias = int | str | tuple[Any, ...]


@remembered
def to_size(value: Dim | Expr) -> Size:
    if not isinstance(value, Expr):
        return int(value)
    if value.op == "const":
        return int(value.payload)
    if value.op == "symbol":
        return str(value.payload.name)
    return (value.op, *map(to_size, value.args))


# A dispatch of more workgroups than one dimension allows is laid out in rows of this many.
GRID_WIDTH = 32768


def resolve(size: Size, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return symbols[size]
    return OPERATIONS[size[0]](*(resolve(operand, symbols) for operand in size[1:]))


class Resolved(dict[Size, int]):
    """Each size's value in one run, worked out once. Symbols may be added meanwhile, but not changed."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols

    def __missing__(self, size: Size) -> int:
        if isinstance(size, tuple):
            self[size] = OPERATIONS[size[0]](*map(self.__getitem__, size[1:]))
        else:
            self[size] = resolve(size, self.symbols)
        return self[size]


def grid(workgroups: int) -> tuple[int, int]:
    return (workgroups, 1) if workgroups <= GRID_WIDTH else (GRID_WIDTH, -(-workgroups // GRID_WIDTH))
