"""A compiled model: a short program in plain data, which any runtime can replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from anygpu.plan.sizes import Size, resolve

# A dispatch of more workgroups than one dimension allows is laid out in rows of this many.
GRID_WIDTH = 32768


@dataclass(frozen=True)
class Buffer:
    """`name` is a weight's key, which is the same in every plan of a model; otherwise it serves for messages."""

    role: Literal["input", "weight", "activation", "status"]
    name: str
    bytes: Size


@dataclass(frozen=True)
class Port:
    """An input or an output. `stored` is the dtype in the buffer; an empty tensor has no buffer."""

    name: str
    dtype: str
    stored: str
    shape: tuple[Size, ...]
    buffer: int | None


@dataclass(frozen=True)
class Dispatch:
    """Binds `reads`, then `writes`, then a uniform with the values of `symbols` if there are any."""

    shader: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    symbols: tuple[str, ...]
    workgroups: Size
    kernel: str
    sources: tuple[str, ...]


@dataclass(frozen=True)
class IndexCheck:
    """Check i sets word 2i of the status buffer when it meets a bad index, and leaves the index in word 2i + 1."""

    source: str
    size: Size


@dataclass(frozen=True)
class Guard:
    size: Size
    relation: Literal["zero", "nonzero", "nonnegative"]

    def holds(self, symbols: Mapping[str, int]) -> bool:
        value = resolve(self.size, symbols)
        return value >= 0 if self.relation == "nonnegative" else (value == 0) == (self.relation == "zero")


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    guards: tuple[Guard, ...]
    buffers: tuple[Buffer, ...]
    shaders: tuple[str, ...]
    steps: tuple[Dispatch, ...]
    checks: tuple[IndexCheck, ...]

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int] | None:
        """The symbols' values for inputs of these shapes, or None if the plan does not hold for them."""
        if shapes.keys() != {port.name for port in self.inputs}:
            return None
        symbols: dict[str, int] = {}
        for port in self.inputs:
            if len(port.shape) != len(shapes[port.name]):
                return None
            for size, given in zip(port.shape, shapes[port.name]):
                if (symbols.setdefault(size, max(given, 1)) if isinstance(size, str) else size) != given:
                    return None
        # In the order of tracing, so that a divisor is known to be positive before it is used.
        return symbols if all(guard.holds(symbols) for guard in self.guards) else None

    def bytes(self, role: str, symbols: Mapping[str, int]) -> int:
        return sum(resolve(buffer.bytes, symbols) for buffer in self.buffers if buffer.role == role)


def grid(workgroups: int) -> tuple[int, int]:
    return (workgroups, 1) if workgroups <= GRID_WIDTH else (GRID_WIDTH, -(-workgroups // GRID_WIDTH))
