"""Finds the groups that are alike, as a model's layers are, and the numbers in which they differ."""

import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu.codegen.arguments import Argument, Arguments
from anygpu.codegen.inline import is_literal
from anygpu.codegen.task import Group, stored_dtype
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32, INT32, INT32_MAX, Kind
from anygpu.graph.expr import Dim, Expr, Int, Shape, as_expr, intern, is_fixed, offset_variable, variable
from anygpu.graph.expr.index import factored, high

# A driver makes slightly better code of literals, so this many variants of a kernel each keep their own shader.
MOST_VARIANTS = 8
_SCALAR_DTYPES = (FLOAT32, FLOAT16, INT32)


class Form(NamedTuple):
    """Groups with equal keys get the same shaders, but for their `numbers`. Their `nodes` correspond one to one.

    A number is the bits of a scalar operand, or the coefficient of a slice's start or of a place in a concatenation.
    Its spot is the node, or None for that place, with the operand's place or the axis.
    """

    key: Hashable
    nodes: list[Node]
    numbers: tuple[int, ...]
    spots: list[tuple[Node | None, int]]


def form_of(group: Group) -> Form:
    """The key has all that a kernel can see of a group, and nothing of the values of the tensors that it loads."""
    computed, halved, inlined = group.computed, group.halved, group.inlined
    nodes = list(dict.fromkeys([group.root, *group.followers, *group.destinations]))
    places = dict(zip(nodes, range(len(nodes))))
    parts, numbers, spots = list[object](), list[int](), list[tuple[Node | None, int]]()

    def position(node: Node | None, starts: Shape) -> Hashable:
        pairs = list(map(factored, starts))
        numbers.extend(coefficient for coefficient, _ in pairs)
        spots.extend((node, axis) for axis in range(len(starts)))
        return _plain(tuple(rest for _, rest in pairs))

    for node in nodes:
        primitive, shape = node.primitive, _plain(node.shape)
        kind: type = type(primitive)
        if not (node in computed or kind is ir.Unpack or (not node.inputs and is_literal(node))):
            parts.append((node.is_constant and kind, shape, node.dtype, stored_dtype(node), node in halved))
            continue
        operands: list[Hashable] = []
        for place, x in enumerate(node.inputs):
            if kind is ir.Elementwise and (bits := _bits(x)) is not None:
                numbers.append(bits)
                spots.append((node, place))
                operands.append(x.dtype.char)
                continue
            operands.append(number := places.setdefault(x, len(nodes)))
            if number == len(nodes):
                nodes.append(x)
        if isinstance(primitive, ir.Slice):
            settings: Hashable = position(node, primitive.starts), primitive.steps
        else:
            settings = (
                primitive.function if isinstance(primitive, ir.Elementwise) else _plain((*vars(primitive).values(),))
            )
        parts.append((kind, shape, node.dtype, node.is_constant, node in halved, node in inlined, settings, *operands))
    slices = [watch.part for watch in group.watches]
    watched = tuple(x and _plain((x.shape, x.inputs[0].shape, *vars(x.primitive).values())) for x in slices)
    offsets = group.offsets and position(None, group.offsets)
    ending = len(group.epilogue), places[group.destination], stored_dtype(group.destination), offsets
    branches = tuple(
        (places[result], places[x], stored_dtype(x), _plain(starts), len(halved.get(x, ())))
        for result, _, x, starts in group.branches
    )
    key = tuple(parts), watched, group.is_heavy, group.may_round, ending, branches
    return Form(key, nodes, tuple(numbers), spots)


def _bits(x: Node) -> int | None:
    """A scalar constant as an int32, if it fits one."""
    if not isinstance(x.primitive, ir.Constant) or x.primitive.value.size != 1 or x.dtype not in _SCALAR_DTYPES:
        return None
    value = x.primitive.value.item()
    return int(value if isinstance(value, int) else struct.unpack("i", struct.pack("f", value))[0])


def _plain(value: Any) -> Hashable:
    """Comparing symbolic sizes would record guards, and floats would take 0 for -0."""
    if isinstance(value, tuple):
        return value if is_fixed(value) else tuple(map(_plain, value))
    if isinstance(value, np.ndarray):
        return _plain(tuple(value.flat)) if value.dtype == object else value.tobytes()
    if isinstance(value, Expr):
        return "expr", value.serial
    return repr(value) if value is None or isinstance(value, int | float | str) else ("id", id(value))


class Family:
    """The groups of one key. Where they have many variants, the numbers that differ become arguments."""

    def __init__(self, first: Form) -> None:
        self._first, self._members, self._variants = first, 0, set[tuple[int, ...]]()
        self._varying: set[int] = set()
        self._divisors = list(first.numbers)
        # For each number that is an argument, what it is given in multiples of. That keeps vectors aligned.
        self.units: tuple[tuple[int, int], ...] = ()

    def add(self, form: Form) -> None:
        self._members += 1
        if form.numbers in self._variants:
            return
        self._variants.add(form.numbers)
        self._varying.update(i for i, (a, b) in enumerate(zip(form.numbers, self._first.numbers)) if a != b)
        self._divisors = list(map(math.gcd, self._divisors, form.numbers))
        if len(self._variants) > MOST_VARIANTS:
            self.units = tuple(
                (i, 1 if _is_scalar(form.spots[i][0]) else self._divisors[i]) for i in sorted(self._varying)
            )

    @property
    def shares_checks(self) -> bool:
        return self._members > MOST_VARIANTS

    def variant(self, form: Form) -> Hashable:
        """Members for which this is equal get the same shaders. Numbers that are no arguments are the same in all."""
        return self.units or form.numbers, bool(self.units)

    def values(self, form: Form) -> dict[str | int, int]:
        return {_name(i): form.numbers[i] // unit for i, unit in self.units}

    def arguments(self, form: Form, group: Group) -> Arguments:
        operands, starts, offsets = dict[Node, dict[int, Expr]](), dict[Node, dict[int, Dim]](), dict[int, Dim]()
        for i, unit in self.units:
            node, place = form.spots[i]
            if node is None:
                assert group.offsets is not None
                offsets[place] = _position(i, unit, group.offsets, group.destination.shape, place)
            elif isinstance(node.primitive, ir.Slice):
                start = _position(i, unit, node.primitive.starts, node.inputs[0].shape, place)
                starts.setdefault(node, {})[place] = start
            else:
                kind: Kind = "i32" if node.inputs[place].dtype == INT32 else "f32"
                bits = as_expr(offset_variable(_name(i)))
                operands.setdefault(node, {})[place] = intern("call", kind, (bits,), f"bitcast<{kind}>")
        return Arguments(operands, starts, offsets, self.shares_checks)


def _is_scalar(spot: Node | None) -> bool:
    return spot is not None and spot.is_a(ir.Elementwise)


def _name(number: int) -> Argument:
    return Argument(f"argument {number}")


def _position(number: int, unit: int, own: Sequence[Dim], shape: Shape, axis: int) -> Dim:
    _, rest = factored(own[axis])
    limit = INT32_MAX if isinstance(rest, Int) else min(high(shape[axis]) // unit + 1, INT32_MAX)
    return variable(_name(number), limit) * unit * rest
