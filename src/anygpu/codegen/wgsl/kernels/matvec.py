"""Products with very few rows, whose time goes on reading the weights once.

A thread multiplies eight steps of depth at a time, in one expression, so that packed weights come in wide loads and a
block's scale is read once. The threads that share some columns add their sums by subgroup operations.
"""

import functools
import math
from dataclasses import dataclass

from anygpu.codegen.inline import guarded
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader, Write
from anygpu.codegen.wgsl.kernels.gemm import Lowered, Product
from anygpu.codegen.wgsl.kernels.gemm_tiles import MOST_STEPS, Extent
from anygpu.codegen.wgsl.kernels.registry import Candidate
from anygpu.codegen.wgsl.kernels.teams import Team
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, Expr, Shape, added, apply, ceil_div, clamp_index, divisible, less
from anygpu.plan import Feature

_MOST_ROWS, _CHUNK = 4, 8
# Threads along the columns, and along the depth.
_WORKGROUPS = ((2, 64), (2, 128), (4, 32), (4, 64), (8, 16), (8, 32))


@dataclass(frozen=True)
class _Tiling:
    """A thread holds `rows` by `quads` vectors, and a workgroup has `across` by `slices` threads."""

    rows: int
    quads: int
    across: int
    slices: int

    @property
    def columns(self) -> int:
        return 4 * self.quads * self.across


def matrix_vector(lowered: Lowered, weights: Node, target: Target) -> list[Candidate]:
    extent = lowered.extent
    if Feature.SUBGROUPS not in target.features or (rows := extent.rows) > _MOST_ROWS:
        return []
    codes, per_word = (weights.inputs[0], ir.Unpack.of(weights).per_word) if weights.is_a(ir.Unpack) else (weights, 1)
    # A word of narrow codes holds eight columns or more.
    quads = 2 if per_word > 1 and divisible(lowered.size[2], 8) else 1

    def build(tiling: _Tiling, task: Task) -> list[Launch]:
        return [_launch(lowered.describe(task), tiling, Team(tiling.slices, tiling.across, target.subgroup_sizes))]

    found = []
    for across, slices in _WORKGROUPS:
        threads, tiling = across * slices, _Tiling(rows, quads, across, slices)
        fits = threads <= target.workgroup_threads and 16 * threads * rows * quads <= target.workgroup_bytes
        if fits and extent.depth <= MOST_STEPS * _CHUNK * slices:
            name = f"matrix by vector: {rows}x{tiling.columns}, {slices} slices"
            cost = _estimate(extent, tiling, codes.dtype.itemsize / per_word, target)
            found.append(Candidate(name, functools.partial(build, tiling), cost))
    return sorted(found, key=lambda candidate: candidate.cost)


def _estimate(extent: Extent, tiling: _Tiling, weight_bytes: float, target: Target) -> float:
    """Microseconds on a large GPU: the time that its units are busy, blended with the time that one wave waits."""
    steps = math.ceil(extent.depth / (_CHUNK * tiling.slices))
    per_unit = math.ceil(extent.batch * math.ceil(extent.columns / tiling.columns) / target.units)
    weights = steps * _CHUNK * tiling.slices * tiling.columns
    busy = per_unit * weights * max(weight_bytes * 4e-5 / target.balance, 1.5e-5 + 5e-6 * tiling.rows)
    waiting = math.ceil(per_unit * tiling.across * tiling.slices / 1024) * (0.45 * steps + 0.3)
    return 2.6 + math.hypot(busy, waiting)


def _launch(product: Product, tiling: _Tiling, team: Team) -> Launch:
    width = 4 * tiling.quads
    strips, chunks = ceil_div(product.columns, width), ceil_div(product.depth, _CHUNK)
    grid = {
        "batch": product.batch,
        "tile_y": ceil_div(product.rows, tiling.rows),
        "tile_x": ceil_div(strips, tiling.across),
    }
    shader = Shader(tiling.across * tiling.slices, product.batch * grid["tile_y"] * grid["tile_x"], Feature.SUBGROUPS)

    def terms(quad: int, batch: Dim, row: Dim, chunk: Dim, strip: Dim) -> list[Expr]:
        def term(column: Dim, k: Shape) -> Expr:
            return apply("multiply", product.a(batch, row, k[0]), product.b(batch, k[0], column))

        columns, depths = range(4 * quad, 4 * quad + 4), [_CHUNK * chunk + k for k in range(_CHUNK)]
        return [
            added(guarded(functools.partial(term, width * strip + column), [k], [product.depth]) for k in depths)
            for column in columns
        ]

    def store(batch: Dim, row: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
        return [
            product.write(batch, row, clamp_index(column, product.columns), value, less(column, product.columns))
            for column, value in zip((4 * quad + lane for lane in range(4)), lanes)
        ]

    limits = {"batch": product.batch, "row": product.rows}
    for j in range(tiling.quads):
        shader.loader(f"terms{j}", {**limits, "chunk": chunks, "strip": strips}, functools.partial(terms, j))
    shader.storer("store", {**limits, "quad": strips * tiling.quads}, store, product.kind)

    sums = {(i, j): f"sum{i}_{j}" for i in range(tiling.rows) for j in range(tiling.quads)}
    rows, vector = shader.text(product.rows), f"vec4<{product.kind}>"
    shader.split("group", grid)
    team.number_threads(shader)
    shader.split("place", {"part": tiling.slices, "x": tiling.across})
    shader.line(f"let row = tile_y * {tiling.rows};", f"let own = tile_x * {tiling.across} + x;")
    shader.line(f"let strip = min(own, {shader.text(strips - 1)});", *(f"var {x} = {vector}();" for x in sums.values()))
    with shader.loop("chunk", chunks, "part", tiling.slices):
        for (i, j), name in sums.items():
            shader.line(f"{name} += terms{j}(batch, min(row + {i}, {rows} - 1), chunk, strip);")
    team.join(shader, list(sums.values()), vector, "{} + {}".format)
    for part, ((i, j), name) in enumerate(sums.items()):
        with shader.when(f"part == {part} && own == strip && row + {i} < {rows}"):
            shader.line(f"store(batch, row + {i}, strip * {tiling.quads} + {j}, {name});")
    return shader.finish()
