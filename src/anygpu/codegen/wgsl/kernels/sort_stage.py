"""What the stages of top-k share. Each turns rows of (key, index) pairs into rows that still hold the best k.

A larger key is better, and then a lower index, so no two real pairs tie. Every key is a possible value, so padding is
marked by its index.
"""

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader, Write, literal
from anygpu.graph.dtypes import INT32_MAX, INT32_MIN
from anygpu.graph.expr import Dim, Expr, apply, clamp_index, const, less

# Gives (key, index) at a place in a row; and takes them, on a condition.
Read = Callable[[Dim, Dim], tuple[Expr, Expr]]
Store = Callable[[Dim, Dim, Expr, Expr, Expr], list[Write]]

_PAIRS = f"""const padding = vec2i({literal(INT32_MIN, "i32")}, {INT32_MAX});

fn better(a: vec2i, b: vec2i) -> bool {{
    return (a.x > b.x) | ((a.x == b.x) & (a.y < b.y));
}}"""


@dataclass(frozen=True)
class Problem:
    """`rows` is the typical number, which only estimates use."""

    rows: int
    k: int
    target: Target

    def left(self, length: int, chunk: int) -> int:
        """A row's length once each chunk is cut to its best k."""
        return length // chunk * min(chunk, self.k) + min(length % chunk, self.k)

    def estimate(self, workgroups: int, threads: int, waiting: float, instructions: float) -> float:
        """Microseconds for a launch, roughly, from a workgroup's latency and its threads' instructions in all."""
        if self.target.is_software:
            return 30 + workgroups * instructions / 2000
        queued = -(-workgroups // self.target.units)
        waves = max(1, queued * max(threads, 64) / 1536)
        return 3 + waves * waiting + queued * instructions / 130_000


@dataclass(frozen=True)
class Flow:
    """A stage's input, of `length` pairs a row, and its output, of `left`."""

    task: Task
    rows: Dim
    k: int
    length: int
    left: int
    read: Read
    store: Store

    def loader(self, shader: Shader, places: int) -> None:
        """Define `load(row, place).xy`, which is padding past the row's end."""

        def load(row: Dim, place: Dim) -> list[Expr]:
            pair, exists = self.read(row, clamp_index(place, self.length)), less(place, self.length)
            fills = const(INT32_MIN, "i32"), const(INT32_MAX, "i32")
            return [apply("where", exists, real, fill) for real, fill in zip(pair, fills)] * 2

        shader.declare(_PAIRS)
        shader.loader("load", {"row": self.rows, "place": places}, load)

    def storer(self, shader: Shader, places: int) -> None:
        """Define `store(row, place, pair.xyxy)`, which does nothing past the row's end."""

        def store(row: Dim, place: Dim, lanes: list[Expr]) -> list[Write]:
            return self.store(row, clamp_index(place, self.left), lanes[0], lanes[1], less(place, self.left))

        shader.storer("store", {"row": self.rows, "place": places}, store, "i32")


@dataclass(frozen=True)
class Stage:
    """It leaves `left` pairs a row, in sorted runs of `run`, of which the last may be short."""

    name: str
    left: int
    run: int
    microseconds: float
    build: Callable[[Flow], list[Launch]]
