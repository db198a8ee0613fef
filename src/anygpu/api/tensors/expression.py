"""What stands behind a public tensor: its data, or the call that will compute it.

A call records a function on graph nodes, and not the nodes that it makes. So an expression is cheap to compare with
an earlier one, and an engine can trace it again for other sizes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from anygpu.errors import InputError
from anygpu.graph import Node, attribute, ir, tracing
from anygpu.graph.dtypes import Array, DType
from anygpu.runtime import Device
from anygpu.runtime.engine import DeviceArray

Data: TypeAlias = Array | DeviceArray
Layout: TypeAlias = tuple[tuple[int, ...], DType]


@dataclass(frozen=True)
class Operation:
    """A function on graph nodes, with its other arguments. `text` compares those, since 1 == 1.0 == True."""

    name: str
    function: Callable[..., Node | Sequence[Node]]
    text: str
    options: Mapping[str, Any] = field(compare=False)

    def build(self, operands: Sequence[Node]) -> list[Node]:
        try:
            with tracing(self.name):
                made = self.function(*operands, **self.options)
        except InputError as error:
            if str(error).startswith(self.name):
                raise
            raise InputError(f"{self.name}: {error}") from None
        results = [made] if isinstance(made, Node) else list(made)
        attribute(results, [self.name])
        return results


@dataclass(eq=False)
class Call:
    """`pending` is at least the number of calls that have to run for this one to be done."""

    operation: Operation
    operands: tuple[Value, ...]
    pending: int
    results: list[weakref.ref[Value]] = field(default_factory=list)


@dataclass(eq=False)
class Value:
    """Has `data`, or is result `position` of `call`. With no device, it goes to whichever one first needs it."""

    shape: tuple[int, ...]
    dtype: DType
    device: Device | None = None
    data: Data | None = None
    call: Call | None = None
    position: int = 0
    # It depends on the arguments of a jit function, and so never has data.
    traced: bool = False
    # Its shape depends on data too, and so is only an example.
    varies: bool = False
    # For an argument of a jit function: what was passed while recording.
    example: Value | None = None
    # For a Python float among those arguments: the same as an angle, at its full precision.
    angle: Value | None = None


def value_of(data: Data, device: Device | None = None) -> Value:
    return Value(data.shape, data.dtype, device, data)


def record(operation: Operation, operands: Sequence[Value], layouts: Sequence[Layout] | None = None) -> list[Value]:
    """The results of a call that has yet to run. Operands that do not fit are refused now."""
    traced, varies = any(x.traced for x in operands), any(x.varies for x in operands)
    device = None if traced else shared_device(operation.name, operands)
    if layouts is None:
        layouts = _layouts(operation, tuple((x.shape, x.dtype) for x in operands))
    call = Call(operation, tuple(operands), 0 if traced else 1 + sum(x.call.pending for x in operands if x.call))
    results = [
        Value(shape, dtype, device, None, call, position, traced, varies)
        for position, (shape, dtype) in enumerate(layouts)
    ]
    call.results = [weakref.ref(result) for result in results]
    return results


def shared_device(name: str, values: Iterable[Value]) -> Device | None:
    found = None
    for device in (value.device for value in values if value.device is not None):
        if found is not None and device is not found and device != found:
            raise InputError(f"{name}: the tensors are on {found} and on {device}. Move one with tensor.to(device).")
        found = device
    return found


def ordered(roots: Iterable[Value]) -> tuple[list[Value], list[Call]]:
    """The values that the roots start from, and the calls between, each after those that it reads."""
    leaves: dict[Value, None] = {}
    calls: dict[Call, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, finished = stack.pop()
        if (call := value.call) is None:
            leaves[value] = None
        elif finished:
            calls[call] = None
        elif call not in calls:
            stack += [(value, True), *((operand, False) for operand in reversed(call.operands))]
    return list(leaves), list(calls)


@functools.lru_cache(4096)
def _layouts(operation: Operation, operands: tuple[Layout, ...]) -> tuple[Layout, ...]:
    stand_ins = [ir.placeholder("operand", shape, dtype, ir.Pin(None)) for shape, dtype in operands]
    return tuple((tuple(map(int, result.shape)), result.dtype) for result in operation.build(stand_ins))


@dataclass(frozen=True)
class Leaf:
    """Where a program finds a value: in an input, in one `element` of an input, or in a constant."""

    name: Hashable
    dtype: DType
    rank: int
    element: int | None = None
    constant: Node | None = field(default=None, compare=False)

    def build(self, inputs: Mapping[Any, Node]) -> Node:
        if self.constant is not None:
            return self.constant
        whole = inputs[self.name]
        return whole if self.element is None else ir.cast(whole[self.element], self.dtype)
