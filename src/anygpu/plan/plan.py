"""A compiled model: a short program in plain data, which any runtime can replay."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple, TypeAlias

from anygpu.plan.sizes import Size, resolve
from anygpu.plan.template import ShaderTemplate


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
class Work:
    """What a dispatch does. It is `part[0]` of the `part[1]` that its kernel has.

    `principal` is the source node that most of it is for. `bytes` counts each tensor once. `unfused` says why a light
    kernel is not part of a neighbour. Its `flops` take about `slowness` times as long as at a GPU's best rate.
    """

    operator: str
    principal: str
    inputs: tuple[tuple[Size, ...], ...]
    outputs: tuple[tuple[Size, ...], ...]
    flops: Size
    bytes: Size
    part: tuple[int, int]
    unfused: str
    slowness: int = 1


class Feature(StrEnum):
    """What a shader may need beyond core WebGPU, by the name under which a device is asked for it."""

    F16 = "shader-f16"
    SUBGROUPS = "subgroups"
    MATRICES = "chromium-experimental-subgroup-matrix"


class Layout(NamedTuple):
    """How many buffers a shader binds."""

    reads: int
    writes: int
    has_uniform: bool


@dataclass(frozen=True)
class Dispatch:
    """Binds `reads`, then `writes`, then a uniform with the values of `symbols` if any. A number stands for itself."""

    shader: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    symbols: tuple[str | int, ...]
    workgroups: Size
    kernel: str
    sources: tuple[str, ...]
    work: Work
    features: tuple[Feature, ...] = field(default=(), kw_only=True)
    # Only for a runtime that cannot estimate for itself. See `pacing.paced`.
    microseconds: Size | None = field(default=None, kw_only=True)

    @property
    def main_source_first(self) -> list[str]:
        return sorted(self.sources, key=lambda name: name != self.work.principal)

    @property
    def layout(self) -> Layout:
        return Layout(len(self.reads), len(self.writes), bool(self.symbols))


@dataclass(frozen=True)
class Check:
    """Check i sets word 2i of the status buffer when it meets a bad index, and leaves the index in word 2i + 1.

    With no `size`, it looks for a float64 beyond float32's range instead.
    """

    source: str
    size: Size | None

    def complaint(self, index: int, symbols: Mapping[str, int]) -> str:
        if self.size is None:
            return f"{self.source} gave a float64 value beyond float32's range, which ends near 3.4e38."
        # A 64-bit index is reported as the nearest that fits.
        beyond = {2**31 - 1: " or more", 1 - 2**31: " or less"}.get(index, "")
        return f"{self.source} got index {index}{beyond}, but its axis has {resolve(self.size, symbols)} entries."


@dataclass(frozen=True)
class RangeCheck:
    """Whether values that were rounded to float16 fitted it. If not, the named `products` must keep float32.

    Its first word is set by a value that is too large, or if it `is_lower` by a tiny one. Then the second word is set
    by one that is not tiny, and the check passes after all. `kinds` name the layers that are like the products.
    """

    products: tuple[str, ...]
    kinds: tuple[str, ...]
    is_lower: bool


@dataclass(frozen=True)
class Guard:
    size: Size
    relation: Literal["zero", "nonzero", "nonnegative"]
    # The model's node that needed it.
    source: str = field(default="", compare=False)

    def holds(self, symbols: Mapping[str, int]) -> bool:
        value = resolve(self.size, symbols)
        return value >= 0 if self.relation == "nonnegative" else (value == 0) == (self.relation == "zero")


@dataclass(frozen=True)
class Copy:
    source: int
    destination: int
    bytes: Size


@dataclass(frozen=True)
class Read:
    """Reads 32-bit words back. Each binds the symbol in `expected`, or must equal the number there.

    `source` is the node that needs them, as it is in a branch and a loop.
    """

    buffer: int
    expected: tuple[Size, ...] = ()
    guards: tuple[Guard, ...] = ()
    source: str = ""

    def bind(self, words: Sequence[int], symbols: dict[str, int]) -> bool:
        """Add to the symbols, and say whether the plan still holds."""
        return _unify(self.expected, words, symbols) and all(guard.holds(symbols) for guard in self.guards)


@dataclass(frozen=True)
class If:
    """`condition` is a buffer, whose first word is read back."""

    condition: int
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]
    source: str


@dataclass(frozen=True)
class Loop:
    """Runs the body so many `trips`. If a `condition` is given instead, that buffer's first word is read back.

    The word says how many trips to make before it is read again, and 0 ends the loop.
    """

    condition: int | None
    body: tuple["Step", ...]
    source: str
    # Whether its trips have a bound before the first.
    is_counted: bool = False
    trips: Size | None = None
    # Made after each trip, each to the place after the last trip's. Only a loop with `trips` has any.
    stacks: tuple[Copy, ...] = ()


Step: TypeAlias = Dispatch | Copy | Read | If | Loop


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    guards: tuple[Guard, ...]
    buffers: tuple[Buffer, ...]
    shaders: tuple[str, ...]
    steps: tuple[Step, ...]
    checks: tuple[Check | RangeCheck, ...]
    # What each shader was made from. Those of WebGL have none.
    templates: tuple[ShaderTemplate | None, ...] = ()

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int] | None:
        """The symbols' values for inputs of these shapes, or None if the plan does not hold for them."""
        if shapes.keys() != {port.name for port in self.inputs}:
            return None
        symbols: dict[str, int] = {}
        if not all(_unify(port.shape, shapes[port.name], symbols) for port in self.inputs):
            return None
        # In the order of tracing, so that a divisor is known to be positive before it is used.
        return symbols if all(guard.holds(symbols) for guard in self.guards) else None

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether a run may find that it needs another plan, with fewer tensors in float16."""
        return any(isinstance(check, RangeCheck) for check in self.checks)

    def bytes(self, role: str, symbols: Mapping[str, int]) -> int:
        return sum(resolve(buffer.bytes, symbols) for buffer in self.buffers if buffer.role == role)

    def all_steps(self) -> list[Step]:
        """With those inside branches and loops."""
        found = list(self.steps)
        for step in found:
            found += step.then + step.otherwise if isinstance(step, If) else step.body if isinstance(step, Loop) else ()
        return found

    @property
    def read_backs(self) -> int:
        """The steps that wait for the GPU in the middle of a run."""
        steps = self.all_steps()
        return sum(isinstance(x, Read | If) or (isinstance(x, Loop) and x.condition is not None) for x in steps)

    def dispatches(self) -> list[Dispatch]:
        return [step for step in self.all_steps() if isinstance(step, Dispatch)]


def _unify(sizes: Sequence[Size], given: Sequence[int], symbols: dict[str, int]) -> bool:
    """A symbol is at least 1, and has one value throughout."""
    return len(sizes) == len(given) and all(
        (symbols.setdefault(size, max(value, 1)) if isinstance(size, str) else size) == value
        for size, value in zip(sizes, given)
    )
