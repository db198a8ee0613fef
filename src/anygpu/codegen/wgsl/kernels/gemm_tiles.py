"""The tilings that the matrix product can take, and a model of which is fastest for a shape."""

import functools
import math
from dataclasses import dataclass, replace

from anygpu.codegen.target import Target


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A thread holds `rows` by `quads` vectors; a workgroup has `down` by `across` by `slices` threads.

    A thread's vectors are spread over the tile, so that neighbours read and write side by side. With all four
    numbers at 2, thread (y, x) holds the vectors marked yx:

                  tile_quads
                 00 01 | 00 01
        tile_    10 11 | 10 11
        rows     ------+------
                 00 01 | 00 01
                 10 11 | 10 11

    A step covers `unroll` quads of depth in each slice. `stages` is 0 for the direct form, and otherwise the number
    of operand tiles in workgroup memory. There a vector of A holds four steps of depth, or four rows if `turned`,
    which needs fewer registers.
    """

    rows: int
    quads: int
    down: int
    across: int
    slices: int = 1
    unroll: int = 1
    stages: int = 0
    turned: bool = False
    splits: int = 1

    @property
    def staged(self) -> bool:
        return self.stages > 0

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def registers(self) -> int:
        """The operands and the addresses take as many as the sums."""
        return 8 * self.rows * self.quads

    @property
    def tile_rows(self) -> int:
        return self.rows * self.down

    @property
    def tile_quads(self) -> int:
        return self.quads * self.across

    @property
    def step_quads(self) -> int:
        return self.unroll * self.slices

    @property
    def stage_quads(self) -> int:
        return self.step_quads * (self.tile_rows + 4 * self.tile_quads)

    @property
    def bundle(self) -> int:
        """In a turn, a thread reads each operand's vectors in bundles of this many, from one column of the tile."""
        return math.gcd(self.rows, 4 * self.quads)

    @property
    def a_pitch(self) -> int:
        """Padded, so that the threads which copy one row of A reach different banks."""
        return self.down + (self.slices > 1)

    @property
    def a_columns(self) -> int:
        return self.rows // self.bundle * self.slices * self.a_pitch

    @property
    def stage_columns(self) -> int:
        return self.a_columns + 4 * self.tile_quads // self.bundle * self.slices

    @property
    def exchanged_rows(self) -> int:
        """How many of a thread's rows go through workgroup memory at once when the slices are added."""
        room = max(self.stages * self.stage_quads, 1024) // (self.threads * self.quads)
        return max((rows for rows in range(1, self.rows + 1) if self.rows % rows == 0 and rows <= room), default=1)

    @property
    def exchanged_quads(self) -> int:
        return self.threads * self.quads * self.exchanged_rows if self.slices > 1 else 0

    @functools.cached_property
    def shared_shape(self) -> tuple[int, int]:
        """Lines and columns of workgroup memory. A thread's place gives the column, so that lines are literals.

                       |-- a_columns --|--- B's ---|-- the second stage, if any --|
        bundle *       | A, by y       | B, by x   | A            | B             |
        unroll lines   |-------- stage_columns ----|
        """
        if not self.staged:
            return 1, self.exchanged_quads
        lines, columns = self.bundle * self.unroll, self.stages * self.stage_columns
        # The turns of one row of A then start in different banks.
        columns = max(columns + (8 // self.unroll - columns) % 8, math.ceil(self.exchanged_quads / lines))
        return lines, columns

    @property
    def shared_quads(self) -> int:
        return math.prod(self.shared_shape)

    @functools.cached_property
    def name(self) -> str:
        form = ("direct", "staged", "staged twice")[self.stages]
        tile = f"{self.tile_rows}x{4 * self.tile_quads}x{4 * self.step_quads}"
        parts = [f"{form} {tile}", f"{self.rows}x{4 * self.quads} a thread"]
        parts += ["turned"] * self.turned
        parts += [f"{self.slices} slices"] * (self.slices > 1) + [f"{self.splits} splits"] * (self.splits > 1)
        return ", ".join(parts)


# Each earns its place on some layer of benchmarks/candidates.py.
_TILINGS = [
    Tiling(rows=16, quads=2, down=8, across=16, unroll=4, stages=1, turned=True),
    Tiling(rows=8, quads=4, down=16, across=8, unroll=4, stages=1, turned=True),
    Tiling(rows=8, quads=2, down=16, across=8, unroll=4, stages=1, turned=True),
    Tiling(rows=8, quads=2, down=8, across=8, slices=2, unroll=4, stages=1, turned=True),
    Tiling(rows=8, quads=3, down=16, across=2, slices=4, unroll=2, stages=1, turned=True),
    Tiling(rows=8, quads=2, down=16, across=16, unroll=4, stages=2),
    Tiling(rows=6, quads=2, down=16, across=8, unroll=2, stages=2),
    Tiling(rows=8, quads=2, down=8, across=8, slices=4, unroll=2, stages=1),
    Tiling(rows=6, quads=2, down=8, across=16, unroll=4, stages=1),
    Tiling(rows=6, quads=2, down=16, across=8, unroll=4, stages=1),
    Tiling(rows=6, quads=1, down=16, across=8, unroll=4, stages=1),
    Tiling(rows=8, quads=1, down=4, across=16, slices=2, unroll=4, stages=1),
    Tiling(rows=8, quads=1, down=8, across=8, slices=2, unroll=4, stages=1),
    Tiling(rows=4, quads=1, down=8, across=16, unroll=4, stages=1),
    Tiling(rows=4, quads=1, down=8, across=8, slices=2, unroll=4, stages=1),
    Tiling(rows=4, quads=1, down=8, across=8, slices=4, unroll=4, stages=1),
    Tiling(rows=4, quads=1, down=4, across=8, slices=8, unroll=2, stages=1),
    Tiling(rows=4, quads=1, down=32, across=4, unroll=4, stages=1),
    Tiling(rows=4, quads=1, down=16, across=4, slices=4, unroll=2, stages=1),
    Tiling(rows=4, quads=1, down=8, across=4, slices=8, unroll=2, stages=1),
    Tiling(rows=4, quads=1, down=4, across=4, slices=16, unroll=2, stages=1),
    Tiling(rows=2, quads=1, down=128, across=1, unroll=2),
    Tiling(rows=4, quads=1, down=32, across=4, unroll=2),
    Tiling(rows=4, quads=1, down=4, across=8, slices=4, unroll=2),
    Tiling(rows=4, quads=1, down=2, across=8, slices=16, unroll=2),
    Tiling(rows=4, quads=1, down=1, across=8, slices=32, unroll=2),
    Tiling(rows=8, quads=1, down=1, across=8, slices=16, unroll=2),
    Tiling(rows=1, quads=1, down=1, across=8, slices=8, unroll=2),
    Tiling(rows=1, quads=1, down=1, across=8, slices=32, unroll=2),
    Tiling(rows=1, quads=1, down=1, across=2, slices=128, unroll=2),
    Tiling(rows=1, quads=1, down=4, across=1, slices=32, unroll=2),
]
# For FXC: the same tiles of results, with shorter steps. Each still reads 32 bytes of a row at once.
_SHALLOW_TILINGS = [replace(x, unroll=2 if x.slices == 1 else 1) for x in _TILINGS if x.staged]
_SOFTWARE_TILINGS = [
    Tiling(rows=16, quads=4, down=2, across=4),
    Tiling(rows=16, quads=2, down=4, across=2),
    Tiling(rows=8, quads=1, down=8, across=1),
    Tiling(rows=2, quads=2, down=1, across=8),
]

# Some software drivers end a loop after 65,535 turns.
MOST_STEPS = 4096
# Microseconds that splitting must save, since its second launch is also one more shader to compile and to record.
_SPLIT_MARGIN = 1.5
# Where compiling is slow: microseconds that each 16 multiplications in a shader's text must save.
_LENGTH_COST = 0.15
# FXC's time grows with that length times the workgroup memory. A second of it must save 4 microseconds of an H100.
_FXC_COST = 1 / 4096


@dataclass(frozen=True)
class Extent:
    """A product's typical size. `gathers` says that A's addresses take work, as in a convolution."""

    batch: int
    rows: int
    columns: int
    depth: int
    gathers: bool


@functools.lru_cache(1024)
def ranked(extent: Extent, target: Target) -> list[tuple[float, Tiling]]:
    """Every tiling that fits the target and is of use, with its microseconds, likely fastest first."""
    depth = math.ceil(extent.depth / 4)
    options = set()
    for tiling in _TILINGS + _SOFTWARE_TILINGS * target.is_software + _SHALLOW_TILINGS * target.compiles_with_fxc:
        if not tiling.staged:
            tiling = _varied(tiling, 1, min(tiling.unroll, math.ceil(depth / tiling.slices)))
        if tiling.threads > target.workgroup_threads or 16 * tiling.shared_quads > target.workgroup_bytes:
            continue
        if tiling.registers > target.registers and not target.is_software:
            continue
        steps = math.ceil(depth / tiling.step_quads)
        for splits in (1, 2, 3, 4, 6, 8, 16, 64):
            crowded = splits > 1 and _workgroups(extent, tiling) * splits > 8 * target.units and steps <= MOST_STEPS
            if not crowded and (splits == 1 or steps >= 2 * splits) and (steps <= MOST_STEPS * splits or splits == 64):
                options.add(_varied(tiling, splits, tiling.unroll))
    cost = _software_cost if target.is_software else functools.partial(estimate, target=target)

    def rank(tiling: Tiling) -> tuple[float, str]:
        length = (
            _LENGTH_COST
            * target.compiles_slowly
            * (tiling.unroll * tiling.rows * tiling.quads + 5 * (tiling.splits > 1))
        )
        if target.compiles_with_fxc:
            burden = tiling.unroll * tiling.rows * tiling.quads * (tiling.shared_quads + 256)
            length += _FXC_COST * burden / target.width
        return cost(extent, tiling) + length + _SPLIT_MARGIN * (tiling.splits > 1), tiling.name

    return [(estimate(extent, tiling, target), tiling) for tiling in sorted(options, key=rank)]


@functools.cache
def _varied(tiling: Tiling, splits: int, unroll: int) -> Tiling:
    return replace(tiling, splits=splits, unroll=unroll)


def _software_cost(extent: Extent, tiling: Tiling) -> float:
    """Vectors moved in all. Compiling one load takes as long as running it many thousands of times."""
    steps = math.ceil(extent.depth / (4 * tiling.step_quads * tiling.splits))
    reads = tiling.unroll * (tiling.rows + 4 * tiling.quads) + 2 * tiling.stage_quads * tiling.staged / tiling.threads
    writes = 2 * tiling.rows * tiling.quads * (1 + 2 * (tiling.slices > 1 or tiling.splits > 1))
    return (_workgroups(extent, tiling) * tiling.threads * steps + 200_000) * (
        reads + writes / steps
    ) + 200_000 * writes


def _workgroups(extent: Extent, tiling: Tiling) -> int:
    across = math.ceil(extent.columns / (4 * tiling.tile_quads))
    return extent.batch * math.ceil(extent.rows / tiling.tile_rows) * across * tiling.splits


def estimate(extent: Extent, tiling: Tiling, target: Target) -> float:
    """Microseconds on a large GPU: the time to issue every instruction, blended with the time that one wave waits.

    The constants are cycles, fitted to the times that benchmarks/candidates.py measured on an NVIDIA H200.
    """
    steps = math.ceil(extent.depth / (4 * tiling.step_quads * tiling.splits))
    vectors = tiling.rows * tiling.quads
    addressing = 20 * extent.gathers
    issue = 16.0 * tiling.unroll * vectors
    if tiling.staged:
        issue += (2.5 if tiling.turned else 2.95) * tiling.unroll * (tiling.rows + 4 * tiling.quads)
        issue += tiling.stage_quads / tiling.threads * (35 + addressing)
    else:
        # The fewer threads share a load, the more it costs.
        sharing = tiling.across * tiling.down
        issue += tiling.unroll * tiling.rows * (addressing + 25 / sharing + 19 / tiling.across)
        issue += tiling.unroll * 4 * tiling.quads * (18 + 114 / sharing)
    per_unit = math.ceil(_workgroups(extent, tiling) / target.units)
    resident = max(1, 65536 // (tiling.threads * (48 + (6 if tiling.turned else 8) * vectors)))
    busy = per_unit * tiling.threads / 128 * (steps * issue + vectors * (57 if tiling.slices > 1 else 27))
    waiting = math.ceil(per_unit / resident) * steps * (205 + 0.82 * issue)
    joining = 2.1 + 1.45e-6 * extent.batch * extent.rows * extent.columns * tiling.splits / target.bandwidth
    return 2.6 + math.hypot(busy, waiting) / 1750 + joining * (tiling.splits > 1)
