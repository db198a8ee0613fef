"""Traces a source for one run's inputs, deciding which of their sizes are symbolic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from anygpu.compiler import Signature
from anygpu.errors import InputError
from anygpu.frontends import Source
from anygpu.graph import Graph, Node, ir
from anygpu.graph.dtypes import Array, DType
from anygpu.graph.expr import Dim, Guards, Int, symbol
from anygpu.graph.graph import current_source
from anygpu.graph.ir import Pin
from anygpu.runtime import DeviceArray
from anygpu.support import stopwatch

# Kernels for a symbolic length are chosen as if it were at least this: short runs are quick on any of them.
_TYPICAL_LENGTH = 128

# An input's name, and one of its axes.
Axis: TypeAlias = tuple[str, int]


class Open(NamedTuple):
    """The symbol that an axis gets, and the size that kernels are chosen for."""

    symbol: str
    typical: int
    is_declared: bool = False


@dataclass(frozen=True)
class Example:
    """An input. Its value is unknown when a model is compiled ahead of its first run.

    `stored` is its dtype on the GPU, if that is not the usual one.
    """

    shape: tuple[int, ...]
    dtype: DType
    value: Array | DeviceArray | None = None
    stored: DType | None = None


@dataclass(frozen=True)
class Trace:
    """`pinned` holds the inputs whose values the graph was specialised on."""

    graph: Graph
    signature: Signature
    inputs: dict[str, Node]
    pinned: dict[str, bytes]
    typical: dict[str, int]


def _pin(value: Array | DeviceArray | None, reads: ir.Reads, pinning: bool) -> Pin:
    if isinstance(value, DeviceArray):
        return Pin(None, download=value.numpy, reads=reads)
    return Pin(value, reads=reads) if pinning or value is None else Pin(None, download=lambda: value, reads=reads)


def examples_of(feeds: Mapping[str, Array | DeviceArray]) -> dict[str, Example]:
    return {name: Example(array.shape, array.dtype, array) for name, array in feeds.items()}


def history_of(
    axis: Axis, examples: Mapping[str, Example], earlier: Sequence[Mapping[str, tuple[int, ...]]]
) -> tuple[int, ...]:
    name, shape = axis[0], examples[axis[0]].shape
    before = [shapes[name] for shapes in earlier if name in shapes and len(shapes[name]) == len(shape)]
    return tuple(seen[axis[1]] for seen in (*before, shape))


def typical_size(size: int, axis: int) -> int:
    return max(size, _TYPICAL_LENGTH if axis else 1)


def named_axes(
    source: Source, examples: Mapping[str, Example], earlier: Sequence[Mapping[str, tuple[int, ...]]]
) -> dict[Axis, Open]:
    """Once one size of a batch of sequences has changed, any other that the file names is likely to change too.

    Pictures are left to their history: their files name channels and sides that seldom change.
    """
    histories: dict[str, dict[Axis, tuple[int, ...]]] = {}
    for info in source.inputs:
        if info.is_tensor and info.shape and len(info.shape) == 2 and info.name in examples:
            for axis, name in enumerate(info.shape):
                if isinstance(name, str) and name != "?":
                    histories.setdefault(name, {})[info.name, axis] = history_of((info.name, axis), examples, earlier)
    if all(len(set(history)) == 1 for axes in histories.values() for history in axes.values()):
        return {}
    opened: dict[Axis, Open] = {}
    symbols: dict[tuple[int, tuple[int, ...]], Open] = {}
    for name, axes in histories.items():
        # A file may give one name to sizes that differ, and two names to one size.
        (_, first), history = next(iter(axes.items()))
        typical = typical_size(history[-1], first) if len(set(history)) > 1 else history[-1]
        own = symbols.setdefault((first, history), Open(f"m{len(symbols)}", typical))
        for info in source.inputs:
            for axis, size in enumerate(info.shape or () if info.is_tensor and info.name in examples else ()):
                if size == name and history_of((info.name, axis), examples, earlier) == history:
                    opened[info.name, axis] = own
    # Any other axis that has always had one of these changing sizes has it still.
    changing = {history: own for (_, history), own in reversed(symbols.items()) if len(set(history)) > 1}
    for name, example in examples.items():
        for axis in range(len(example.shape)):
            if own_too := changing.get(history_of((name, axis), examples, earlier)):
                opened.setdefault((name, axis), own_too)
    return opened


def new_guards() -> Guards:
    return Guards(asker=current_source.get)


def trace(
    source: Source,
    examples: Mapping[str, Example],
    outputs: Sequence[str],
    earlier: Sequence[Mapping[str, tuple[int, ...]]] = (),
    observed: Sequence[Array] = (),
    pinning: bool = True,
    typical_lengths: Mapping[str, int] | None = None,
    opened: Mapping[Axis, Open] | None = None,
    guards: Guards | None = None,
) -> Trace:
    """The `opened` axes get their symbols. So does any other whose size differs in the `earlier` shapes.

    Of the latter, those that have always agreed share a symbol.
    `observed` is what an earlier plan read back in this run, up to the value that it did not hold for.
    Without `pinning`, a small input that decides a shape is read back like any other tensor.
    `typical_lengths` has the least size of an input's axis 1 that kernels are chosen for.
    """
    stopwatch.mark(stopwatch.TRACING)
    guards = guards or new_guards()
    symbols: dict[tuple[int, ...] | str, Int] = {}

    def size_of(name: str, axis: int) -> Dim:
        size, history = examples[name].shape[axis], history_of((name, axis), examples, earlier)
        if size and opened and (own := opened.get((name, axis))):
            return symbols.setdefault(own.symbol, symbol(own.symbol, size, own.typical, guards, own.is_declared))
        if len(set(history)) == 1 or size == 0:
            return size
        if history not in symbols:
            asked = typical_lengths.get(name, 1) if typical_lengths and axis == 1 else 1
            symbols[history] = symbol(f"n{len(symbols)}", size, max(typical_size(size, axis), asked), guards)
        return symbols[history]

    shapes = {name: tuple(size_of(name, axis) for axis in range(len(e.shape))) for name, e in examples.items()}
    reads = ir.Reads(guards, observed)
    pins = {name: _pin(example.value, reads, pinning) for name, example in examples.items()}
    stored = {name: e.stored for name, e in examples.items() if e.stored is not None}
    stored |= {name: e.value.stored for name, e in examples.items() if isinstance(e.value, DeviceArray)}
    inputs = {
        name: ir.placeholder(name, shapes[name], example.dtype, pins[name], stored.get(name))
        for name, example in examples.items()
    }
    for placeholder in inputs.values():
        placeholder.sources = ()
    results = source.trace(inputs)
    pinned = {name: pin.value.tobytes() for name, pin in pins.items() if pin.used and pin.value is not None}
    for pin in pins.values():
        # The graph outlives this run, and must not keep the caller's arrays.
        pin.value = pin.download = pin.reads = None
    return Trace(
        Graph({name: results[name] for name in (*outputs, *source.state)}),
        Signature(
            {name: (shapes[name], example.dtype) for name, example in examples.items()}, guards, reads.taken, stored
        ),
        inputs,
        pinned,
        {size.payload.name: size.payload.typical for size in symbols.values()},
    )


def synthetic_trace(
    source: Source, examples: Mapping[str, Example], outputs: Sequence[str], opened: Mapping[Axis, Open], guards: Guards
) -> Trace:
    """A trace ahead of any run. Inputs with no value are taken as ones, and what they decide is read back."""
    ones = {name: np.broadcast_to(np.ones((), x.dtype), x.shape) for name, x in examples.items() if x.value is None}
    filled = {**examples, **{name: replace(examples[name], value=value) for name, value in ones.items()}}
    try:
        return trace(source, filled, outputs, pinning=False, opened=opened, guards=guards)
    except InputError:
        # If the ones are to blame, and not the sizes, this raises an error that asks for the values.
        trace(source, examples, outputs, opened=opened)
        raise
