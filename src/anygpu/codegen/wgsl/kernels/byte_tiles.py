"""The tilings of the product of bytes, and a model of their times."""

import functools
import math
from dataclasses import dataclass, replace

from anygpu.codegen.target import MatrixShape, Target
from anygpu.codegen.wgsl.kernels.gemm_tiles import Extent

# A step is whole blocks of this many bytes, which are four vectors.
BLOCK = 64
# With packed dot products, one thread takes the place of a subgroup, and multiplies a vector by four others.
DOTS = MatrixShape("i8", rows=1, columns=4, depth=16, threads=1)


@dataclass(frozen=True, kw_only=True)
class ByteTiling:
    """A worker, which is a subgroup or a thread, holds `rows` by `columns` sums of its `shape`.

    A workgroup has `down` by `across` by `slices` workers, and covers `step` bytes of depth at a time. Both operands
    have a line of those for each row or column. Every pitch is odd, so that lines start in different banks.

        workgroup memory:  | A: tile_rows lines of pitch | B: tile_columns lines of pitch |
        and afterwards:    | for each slice, the sums of some rows, in lines of sum_pitch |
    """

    shape: MatrixShape
    rows: int
    columns: int
    down: int
    across: int
    slices: int = 1
    step: int

    @property
    def workers(self) -> int:
        return self.down * self.across * self.slices

    @property
    def threads(self) -> int:
        return self.workers * self.shape.threads

    @property
    def tile_rows(self) -> int:
        return self.down * self.rows * self.shape.rows

    @property
    def tile_columns(self) -> int:
        return self.across * self.columns * self.shape.columns

    @property
    def turns(self) -> int:
        return self.step // (self.slices * self.shape.depth)

    @property
    def pitch(self) -> int:
        return self.step // 16 | 1

    @property
    def sum_pitch(self) -> int:
        return self.tile_columns // 4 | 1

    @property
    def operand_vectors(self) -> int:
        return (self.tile_rows + self.tile_columns) * self.pitch

    @property
    def exchanged_rows(self) -> int:
        """How many of a worker's rows of sums go through workgroup memory at once."""
        room = max(self.operand_vectors, 1280) // self._sum_vectors
        return max(rows for rows in range(1, self.rows + 1) if self.rows % rows == 0 and rows <= max(room, 1))

    @property
    def shared_vectors(self) -> int:
        return max(self.operand_vectors, self.exchanged_rows * self._sum_vectors)

    @property
    def _sum_vectors(self) -> int:
        return self.slices * self.down * self.shape.rows * self.sum_pitch

    @property
    def name(self) -> str:
        form, worker = ("dot products", "thread") if self.shape is DOTS else ("matrix units", "subgroup")
        parts = [f"{form} {self.tile_rows}x{self.tile_columns}x{self.step}"]
        parts += [f"{self.rows * self.shape.rows}x{self.columns * self.shape.columns} a {worker}"]
        return ", ".join(parts + [f"{self.slices} slices"] * (self.slices > 1))


def _tilings(target: Target) -> list[ByteTiling]:
    """Each with its deepest step."""
    dots = functools.partial(ByteTiling, shape=DOTS, columns=1)
    found = [
        dots(rows=1, down=1, across=4, slices=32, step=2048),
        dots(rows=1, down=1, across=8, slices=8, step=1024),
        dots(rows=4, down=1, across=4, slices=32, step=1536),
        dots(rows=4, down=2, across=8, slices=8, step=768),
        dots(rows=4, down=4, across=8, slices=8, step=768),
        dots(rows=4, down=4, across=16, slices=4, step=384),
        dots(rows=4, down=8, across=8, slices=4, step=384),
        dots(rows=4, down=8, across=16, slices=2, step=192),
        dots(rows=4, down=16, across=16, step=128),
        dots(rows=4, down=32, across=4, step=64),
        dots(rows=4, down=16, across=8, step=64),
        dots(rows=8, columns=2, down=8, across=16, step=64),
        dots(rows=8, columns=2, down=16, across=16, step=64),
    ]
    found += [dots(rows=8, columns=2, down=4, across=4, step=64)] * target.is_software
    if (shape := target.matrix_shape("i8")) is not None and BLOCK % shape.depth == 0:
        matrices = functools.partial(ByteTiling, shape=shape)
        found += [
            matrices(rows=1, columns=1, down=1, across=2, slices=4, step=24 * shape.depth),
            matrices(rows=1, columns=1, down=1, across=4, slices=2, step=16 * shape.depth),
            matrices(rows=1, columns=1, down=1, across=6, step=12 * shape.depth),
            matrices(rows=1, columns=1, down=2, across=2, slices=2, step=16 * shape.depth),
            matrices(rows=2, columns=1, down=1, across=4, slices=2, step=12 * shape.depth),
            matrices(rows=2, columns=2, down=4, across=1, step=2 * shape.depth),
            matrices(rows=2, columns=2, down=2, across=2, step=4 * shape.depth),
            matrices(rows=2, columns=2, down=1, across=4, step=4 * shape.depth),
            matrices(rows=2, columns=2, down=2, across=4, step=4 * shape.depth),
            matrices(rows=4, columns=2, down=1, across=8, step=2 * shape.depth),
            matrices(rows=4, columns=2, down=2, across=4, step=2 * shape.depth),
        ]
    return found


@functools.lru_cache(1024)
def ranked_bytes(extent: Extent, target: Target) -> list[tuple[float, ByteTiling]]:
    """Every tiling that fits the target, with its microseconds, likely fastest first."""
    options = set()
    for deepest in _tilings(target):
        unit = math.lcm(BLOCK, deepest.slices * deepest.shape.depth)
        units = math.ceil(extent.depth / unit)
        # Steps are made equal, and as deep as memory allows. There is a word for each row's sum too.
        for most in range(max(deepest.step // unit, 1), 0, -1):
            tiling = replace(deepest, step=unit * math.ceil(units / math.ceil(units / most)))
            fits = 16 * tiling.shared_vectors + 4 * tiling.tile_rows <= target.workgroup_bytes
            sums = tiling.tile_rows * tiling.tile_columns * tiling.slices // tiling.threads
            if fits and tiling.threads <= target.workgroup_threads and 2 * sums <= target.registers:
                options.add((estimate(extent, tiling, target.units), tiling))
                break
    if target.is_software:
        return sorted(options, key=lambda option: (_software_cost(extent, option[1]), option[1].name))
    return sorted(options, key=lambda option: (option[0], option[1].name))


def _workgroups(extent: Extent, tiling: ByteTiling) -> int:
    return math.ceil(extent.rows / tiling.tile_rows) * math.ceil(extent.columns / tiling.tile_columns)


def _software_cost(extent: Extent, tiling: ByteTiling) -> float:
    """Vectors moved in all, and as many again as compiling each load is worth. Emulated matrices are the slowest."""
    copied = (8 * tiling.tile_rows + 2 * tiling.tile_columns) * tiling.step / 16 / tiling.threads
    reads = copied + tiling.turns * (tiling.rows + 4 * tiling.columns + 4 * tiling.rows * tiling.columns)
    runs = _workgroups(extent, tiling) * tiling.threads * math.ceil(extent.depth / tiling.step)
    return (runs + 200_000) * reads if tiling.shape is DOTS else math.inf


def estimate(extent: Extent, tiling: ByteTiling, units: int) -> float:
    """Microseconds on a large GPU: the time that its units are busy, blended with the time that one wave waits."""
    steps, per_unit = math.ceil(extent.depth / tiling.step), math.ceil(_workgroups(extent, tiling) / units)
    area, is_dots = tiling.tile_rows * tiling.tile_columns, tiling.shape is DOTS
    a, b = tiling.tile_rows * tiling.step, tiling.tile_columns * tiling.step
    registers = 48 + (area * tiling.slices + a + b // 4) // tiling.threads
    resident = max(1, min(65536 // (tiling.threads * registers), 6144 // tiling.shared_vectors))
    read = a * tiling.across + b * tiling.down
    multiplying = area * tiling.step * 2.6e-6 + read * 2e-6 if is_dots else area * tiling.step * 3e-7 + read * 5e-6
    work = multiplying + a * 7e-5 * (1 + 0.5 * extent.gathers) + b * (2e-5 if is_dots else 1.5e-5)
    busy = per_unit * (steps * work + area * (1.5e-4 + tiling.slices * 4e-5))
    rounds = tiling.rows // tiling.exchanged_rows
    waiting = math.ceil(per_unit / resident) * (steps * (0.4 + work * max(1, 192 / tiling.threads)) + 0.5 * rounds)
    # Measured: matrix units in slices take this much longer for each step after the first.
    stalls = 3.5 * (steps - 1) * (tiling.slices > 1 and not is_dots)
    return 2.6 + math.cbrt(busy**3 + waiting**3) + stalls
