"""Traces a source for one run's inputs, deciding which of their sizes are symbolic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anygpu.compiler import Signature
from anygpu.frontends import Source
from anygpu.graph import Graph, Node, ir
from anygpu.graph.dtypes import Array, DType
from anygpu.graph.expr import Dim, Guards, Int, symbol
from anygpu.graph.ir import Pin
from anygpu.runtime import DeviceArray
from anygpu.support import stopwatch

# Kernels for a symbolic length are chosen as if it were at least this: short runs are quick on any of them.
_TYPICAL_LENGTH = 128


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


def trace(
    source: Source,
    examples: Mapping[str, Example],
    outputs: Sequence[str],
    earlier: Sequence[Mapping[str, tuple[int, ...]]] = (),
    observed: Sequence[Array] = (),
    pinning: bool = True,
    typical_lengths: Mapping[str, int] | None = None,
) -> Trace:
    """A size that differs in the `earlier` shapes becomes a symbol. Sizes that have always agreed share one.

    `observed` is what an earlier plan read back in this run, up to the value that it did not hold for.
    Without `pinning`, a small input that decides a shape is read back like any other tensor.
    `typical_lengths` has the least size of an input's axis 1 that kernels are chosen for.
    """
    stopwatch.mark(stopwatch.TRACING)
    guards = Guards()
    symbols: dict[tuple[int, ...], Int] = {}

    def size_of(name: str, axis: int) -> Dim:
        shape = examples[name].shape
        before = [shapes[name] for shapes in earlier if name in shapes and len(shapes[name]) == len(shape)]
        history = tuple(seen[axis] for seen in (*before, shape))
        if len(set(history)) == 1 or shape[axis] == 0:
            return shape[axis]
        if history not in symbols:
            asked = typical_lengths.get(name, 1) if typical_lengths and axis == 1 else 1
            typical = max(shape[axis], _TYPICAL_LENGTH if axis else 1, asked)
            symbols[history] = symbol(f"n{len(symbols)}", shape[axis], typical, guards)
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
