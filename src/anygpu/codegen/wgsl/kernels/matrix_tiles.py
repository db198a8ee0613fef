"""The tilings of the product on matrix units, a model of their times, and the WGSL for matrices."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.codegen.target import MatrixShape, Target
from anygpu.codegen.wgsl import Shader
from anygpu.codegen.wgsl.kernels.gemm_tiles import MOST_STEPS, Extent
from anygpu.graph.expr import Dim


class Matrices:
    """Matrices in arrays of `vec4u`. Starts and pitches count those vectors."""

    def __init__(self, shape: MatrixShape, shader: Shader) -> None:
        self._shape, self._shader = shape, shader
        self.result = f"subgroup_matrix_result<f32, {shape.columns}, {shape.rows}>"

    def left(self, array: str, start: Dim, pitch: int) -> str:
        kind = f"subgroup_matrix_left<f16, {self._shape.depth}, {self._shape.rows}>"
        return self.load(array, start, pitch, kind)

    def right(self, array: str, start: Dim, pitch: int, is_transposed: bool = False) -> str:
        kind = f"subgroup_matrix_right<f16, {self._shape.columns}, {self._shape.depth}>"
        return self.load(array, start, pitch, kind, "col_major" if is_transposed else "row_major")

    def load(self, array: str, start: Dim, pitch: int, kind: str, order: str = "row_major") -> str:
        return f"subgroupMatrixLoad<{kind}, {order}>(&{array}, u32({self._shader.text(start)}), {pitch}u)"

    def store(self, array: str, start: Dim, pitch: int, matrix: str) -> None:
        place = f"&{array}, u32({self._shader.text(start)})"
        self._shader.line(f"subgroupMatrixStore<row_major>({place}, {matrix}, {pitch}u);")

    def add_product(self, total: str, left: str, right: str) -> None:
        self._shader.line(f"{total} = subgroupMatrixMultiplyAccumulate({left}, {right}, {total});")


@dataclass(frozen=True, kw_only=True)
class MatrixTiling:
    """A subgroup holds `rows` by `columns` matrices; a workgroup has `down` by `across` by `slices` subgroups.

    A step covers `unroll` matrices of depth in each slice. Every pitch is odd, so that lines start in different banks.

        workgroup memory:  | A: tile_rows lines of a_pitch | B: step lines of b_pitch |
                           0                            b_start
        and afterwards:    | a row of matrices from each subgroup, in lines of sum_pitch |

    With a `run`, B lies like A, with a line for each column, and a thread copies so many values of it at once.
    """

    shape: MatrixShape
    rows: int
    columns: int
    down: int
    across: int
    unroll: int
    slices: int = 1
    splits: int = 1
    run: int = 0

    @property
    def subgroups(self) -> int:
        return self.down * self.across * self.slices

    @property
    def threads(self) -> int:
        return self.subgroups * self.shape.threads

    @property
    def tile_rows(self) -> int:
        return self.down * self.rows * self.shape.rows

    @property
    def tile_columns(self) -> int:
        return self.across * self.columns * self.shape.columns

    @property
    def step(self) -> int:
        return self.slices * self.unroll * self.shape.depth

    @property
    def a_pitch(self) -> int:
        return self.step // 8 | 1

    @property
    def b_pitch(self) -> int:
        return self.tile_columns // 8 | 1

    @property
    def b_start(self) -> int:
        return self.tile_rows * self.a_pitch

    @property
    def sum_pitch(self) -> int:
        return self.tile_columns // 4 | 1

    @property
    def shared_vectors(self) -> int:
        sums = self.slices * self.down * self.shape.rows * self.sum_pitch
        return max(self.b_start + (self.tile_columns * self.a_pitch if self.run else self.step * self.b_pitch), sums)

    @property
    def name(self) -> str:
        parts = [f"matrix units {self.tile_rows}x{self.tile_columns}x{self.step}"]
        parts += [f"{self.rows * self.shape.rows}x{self.columns * self.shape.columns} a subgroup"]
        parts += [f"{self.slices} slices"] * (self.slices > 1) + [f"{self.splits} splits"] * (self.splits > 1)
        return ", ".join(parts)


class Efforts(NamedTuple):
    """The time of loading a vector of each operand, beside that of copying one, and the epilogue's bytes an element."""

    a: float
    b: float
    result_bytes: int


def _tilings(shape: MatrixShape, is_software: bool) -> list[MatrixTiling]:
    tiling = functools.partial(MatrixTiling, shape=shape)
    # A software adapter takes minutes to compile dozens of products.
    small = [
        tiling(rows=2, columns=2, down=2, across=2, unroll=2),
        tiling(rows=1, columns=2, down=2, across=1, unroll=2, slices=2),
        tiling(rows=2, columns=1, down=4, across=1, unroll=2),
    ]
    large = [
        tiling(rows=4, columns=4, down=2, across=2, unroll=2),
        tiling(rows=4, columns=2, down=2, across=4, unroll=4),
        tiling(rows=3, columns=4, down=2, across=2, unroll=2),
        tiling(rows=3, columns=3, down=2, across=2, unroll=2),
        tiling(rows=3, columns=3, down=2, across=2, unroll=2, slices=2),
        tiling(rows=2, columns=4, down=2, across=2, unroll=2),
        tiling(rows=2, columns=4, down=2, across=2, unroll=2, slices=2),
        tiling(rows=4, columns=2, down=2, across=2, unroll=2),
        tiling(rows=2, columns=2, down=4, across=1, unroll=2),
        tiling(rows=2, columns=2, down=2, across=2, unroll=4),
        tiling(rows=2, columns=2, down=2, across=2, unroll=4, slices=2),
        tiling(rows=2, columns=2, down=1, across=2, unroll=4, slices=2),
        tiling(rows=2, columns=2, down=1, across=1, unroll=2, slices=4),
        tiling(rows=1, columns=2, down=1, across=2, unroll=4, slices=2),
    ]
    return small if is_software else large + small


@functools.lru_cache(1024)
def ranked_matrices(extent: Extent, efforts: Efforts, target: Target, run: int = 0) -> list[tuple[float, MatrixTiling]]:
    """Every tiling that fits the target and is of use, with its microseconds."""
    options = []
    for tiling in _tilings(shape, target.is_software) if (shape := target.matrix_shape()) else ():
        if run:
            tiling = replace(tiling, run=run, unroll=tiling.unroll * run // math.gcd(run, tiling.step))
        if tiling.threads > target.workgroup_threads or 16 * tiling.shared_vectors > target.workgroup_bytes:
            continue
        if 2 * tiling.tile_rows * tiling.tile_columns * tiling.slices > target.registers * tiling.threads:
            continue
        steps = math.ceil(extent.depth / tiling.step)
        for splits in (1, 2, 3, 4, 6, 8, 16, 64):
            split = replace(tiling, splits=splits)
            is_crowded = _workgroups(extent, split) > 4 * target.units and steps <= MOST_STEPS
            if (splits == 1 or (steps >= 2 * splits and not is_crowded)) and steps <= MOST_STEPS * splits:
                options.append((estimate(extent, efforts, split, target), split))
    if target.is_software and shape and min(extent.rows, extent.columns, extent.depth) >= 2 * shape.depth:
        # Time says nothing here, and such an adapter is where results on matrix units are checked.
        return [(tiling.splits * 1e-3, tiling) for _, tiling in options]
    return options


def _workgroups(extent: Extent, tiling: MatrixTiling) -> int:
    tiles = math.ceil(extent.rows / tiling.tile_rows) * math.ceil(extent.columns / tiling.tile_columns)
    return extent.batch * tiles * tiling.splits


def estimate(extent: Extent, efforts: Efforts, tiling: MatrixTiling, target: Target) -> float:
    """Microseconds on a large GPU: the time that its units are busy, blended with the time that one wave waits.

    The constants are fitted to times on an NVIDIA H100.
    """
    steps, area = math.ceil(extent.depth / (tiling.step * tiling.splits)), tiling.tile_rows * tiling.tile_columns
    copied = tiling.tile_rows * (efforts.a + 0.16 * extent.gathers) + tiling.tile_columns * efforts.b
    work = tiling.step * (area * 3.9e-7 + copied * 3.65e-5)
    storing = area * (tiling.slices * 8.8e-5 + (4 if tiling.splits > 1 else efforts.result_bytes) * 2.8e-5)
    share = _workgroups(extent, tiling) / target.units
    busy = (0.92 * math.ceil(share) + 0.08 * max(share, 1)) * (steps * work + storing)
    staged = (tiling.tile_rows + tiling.tile_columns) * tiling.step // 2
    registers = 64 + (area * tiling.slices + staged) // tiling.threads
    resident = max(1, min(65536 // (tiling.threads * registers), 6144 // tiling.shared_vectors))
    wave = 0.69 + 0.26 * steps + (0.5 * steps * work + 1.27 * storing) * 128 / tiling.threads
    waiting = math.ceil(math.ceil(share) / resident) * wave
    joining = 2.4 + tiling.splits * (0.03 + 3.7e-7 * extent.batch * extent.rows * extent.columns / target.bandwidth)
    return 2.6 + math.cbrt(busy**3 + waiting**3) + joining * (tiling.splits > 1)
