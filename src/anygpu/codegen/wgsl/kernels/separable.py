"""A depthwise convolution and the 1 by 1 convolution after it, as one product whose A is computed as it is loaded.

An element of A takes a load for each tap. So a workgroup has few rows and many columns. Its threads first share out
those rows of A, which then wait in workgroup memory. B is read straight from the cache.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.codegen.target import Target
from anygpu.codegen.task import Group, Task
from anygpu.codegen.wgsl import Launch
from anygpu.codegen.wgsl.kernels.gemm import Kernel, in_splits
from anygpu.codegen.wgsl.kernels.gemm_tiles import Tiling
from anygpu.codegen.wgsl.kernels.products import implicit_gemm
from anygpu.codegen.wgsl.kernels.registry import Candidate
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import kind_of
from anygpu.graph.expr import product, typical

# All taps are unrolled.
_MOST_TAPS = 25
_DEEPEST = 4096
# More would leave room for fewer workgroups at once.
_MOST_BYTES = 16 << 10


@dataclass(frozen=True, kw_only=True)
class HeldTiling(Tiling):
    """Workgroup memory holds A for `held` steps at once."""

    held: int = 1

    @property
    def held_quads(self) -> int:
        return self.held * self.step_quads

    @property
    def pitch(self) -> int:
        """Odd, so that rows start in different banks."""
        return self.held_quads | 1

    @functools.cached_property
    def shared_shape(self) -> tuple[int, int]:
        return 1, max(self.tile_rows * self.pitch, self.exchanged_quads)

    @functools.cached_property
    def name(self) -> str:
        return super().name.removeprefix("direct ")


class _Layer(NamedTuple):
    rows: int
    columns: int
    depth: int
    taps: int


# Each is the fastest, or nearly, on some layer of benchmarks/candidates.py.
_TILINGS = [
    HeldTiling(rows=8, quads=2, down=1, across=32, slices=4, unroll=2),
    HeldTiling(rows=8, quads=1, down=8, across=8, slices=4, unroll=2),
    HeldTiling(rows=4, quads=2, down=8, across=16, unroll=2),
    HeldTiling(rows=4, quads=1, down=32, across=4, unroll=2),
    HeldTiling(rows=4, quads=1, down=4, across=8, slices=4),
    HeldTiling(rows=4, quads=1, down=2, across=16, slices=4, unroll=2),
    HeldTiling(rows=4, quads=1, down=2, across=8, slices=8),
    HeldTiling(rows=4, quads=1, down=1, across=32, slices=8, unroll=2),
    HeldTiling(rows=4, quads=1, down=1, across=32, slices=4, unroll=2),
    HeldTiling(rows=4, quads=1, down=1, across=16, slices=16, unroll=2),
    HeldTiling(rows=4, quads=1, down=1, across=16, slices=8),
    HeldTiling(rows=4, quads=1, down=1, across=8, slices=32, unroll=2),
    HeldTiling(rows=2, quads=2, down=32, across=4, unroll=2),
    HeldTiling(rows=2, quads=2, down=1, across=8, slices=32, unroll=2),
    HeldTiling(rows=2, quads=2, down=1, across=8, slices=16),
    HeldTiling(rows=1, quads=1, down=16, across=8),
]


def can_join(depthwise: Node, pointwise: Node) -> bool:
    if not (depthwise.is_a(ir.Conv) and pointwise.is_a(ir.Conv)) or kind_of(depthwise.dtype) != "f32":
        return False
    *taps, inputs, channels = map(int, depthwise.inputs[1].shape)
    *window, depth, _ = map(int, pointwise.inputs[1].shape)
    is_depthwise = inputs == 1 and ir.Conv.of(depthwise).groups == channels and math.prod(taps) <= _MOST_TAPS
    is_pointwise = math.prod(window) == 1 and ir.Conv.of(pointwise).groups == 1 and kind_of(pointwise.dtype) == "f32"
    return is_depthwise and is_pointwise and depth == channels <= _DEEPEST and depth % 4 == 0


def separable(group: Group, target: Target) -> list[Candidate]:
    assert group.depthwise is not None
    node, (*taps, _, depth) = group.root, group.depthwise.inputs[1].shape

    def build(tiling: HeldTiling, task: Task) -> list[Launch]:
        described = implicit_gemm(node, 4).describe(task)
        return in_splits(task, described, 1, lambda write: _Kernel(described, tiling, write).launch())

    layer = _Layer(typical(product(node.shape[:-1])), int(node.shape[-1]), int(depth), int(product(taps)))
    return [Candidate(f"separable: {x.name}", functools.partial(build, x), cost) for cost, x in _ranked(layer, target)]


class _Kernel(Kernel):
    tiling: HeldTiling

    def launch(self) -> Launch:
        self.steps += -self.steps % self.tiling.held
        return super().launch()

    def direct(self) -> None:
        shader, tiling = self.shader, self.tiling
        with shader.loop("first", self.steps * tiling.step_quads, step=tiling.held_quads):
            with shader.shared_out("item", tiling.tile_rows * tiling.held_quads):
                shader.split("item", {"m": tiling.tile_rows, "k": tiling.held_quads})
                shader.line(f"tile[0][m * {tiling.pitch} + k] = load_a(batch, row + m, first + k);")
            shader.barrier()
            with shader.loop("k", tiling.held_quads, step=tiling.step_quads):
                shader.line(f"let a_at = y * {tiling.pitch} + k + part;", "let b_at = 4 * (first + k + part);")
                self.accumulate(
                    lambda turn, i: f"tile[0][a_at + {i * tiling.down * tiling.pitch + turn * tiling.slices}]",
                    lambda turn, lane, j: (
                        f"load_b(batch, b_at + {4 * turn * tiling.slices + lane}, quad + x + {j * tiling.across})"
                    ),
                )
            if tiling.slices > 1 or self.steps > tiling.held:
                shader.barrier()


@functools.lru_cache(1024)
def _ranked(layer: _Layer, target: Target) -> list[tuple[float, HeldTiling]]:
    """Each tiling that fits the target, with its microseconds, likely fastest first."""
    options, room = [], min(target.workgroup_bytes, _MOST_BYTES) // 16
    for tiling in _TILINGS:
        fits = tiling.threads <= target.workgroup_threads and tiling.registers <= target.registers
        if fits and tiling.exchanged_quads <= room and (most := (room // tiling.tile_rows - 1) // tiling.step_quads):
            steps = math.ceil(layer.depth / (4 * tiling.step_quads))
            fitted = replace(tiling, held=math.ceil(steps / math.ceil(steps / most)))
            options.append((_estimate(layer, fitted, target), fitted))
    return sorted(options, key=lambda option: (option[0], option[1].name))


def _estimate(layer: _Layer, tiling: HeldTiling, target: Target) -> float:
    """As for the plain product. The constants are cycles, fitted to an NVIDIA H200, and typically 13% off."""
    fills = math.ceil(layer.depth / (4 * tiling.held_quads))
    steps, vectors = fills * tiling.held, tiling.rows * tiling.quads
    share = tiling.tile_rows * tiling.held_quads / tiling.threads
    exchanges = tiling.rows // tiling.exchanged_rows * (tiling.slices > 1)
    # Short rows of A are read in pieces, and so cost more.
    filling = fills * share * layer.taps * (38 + 88 / tiling.held_quads)
    issue = tiling.unroll * (16 * vectors + 5.9 * tiling.rows + 4 * tiling.quads * (11.8 + 5 / tiling.down))
    workgroups = math.ceil(layer.rows / tiling.tile_rows) * math.ceil(layer.columns / (4 * tiling.tile_quads))
    per_unit = math.ceil(workgroups / target.units)
    resident = max(1, 65536 // (tiling.threads * (64 + 8 * vectors)))
    busy = per_unit * tiling.threads / 128 * (filling + steps * issue + 28 * vectors * (tiling.slices > 1))
    wave = fills * math.ceil(share) * (373 + 28 * layer.taps) + steps * (315 + 0.67 * issue) + 511 * exchanges
    return 2.8 + math.hypot(busy, math.ceil(per_unit / resident) * wave) / 1750
