"""Direct convolution from a patch of the picture that the workgroup loads once.

With few channels a thread's own loads are narrow and many, and each repeats the padding test and whatever is fused
into the input. Here those are paid once a pixel, and the filter slides over workgroup memory.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task, in_vectors, widened_weights
from anygpu.codegen.wgsl import LANES, Launch, Shader, Write
from anygpu.codegen.wgsl.kernels.gemm import multiply_add
from anygpu.codegen.wgsl.kernels.products import load_channel, load_weight, store_quad
from anygpu.codegen.wgsl.kernels.registry import Candidate, plain_cost
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import kind_of
from anygpu.graph.expr import Dim, Expr, ceil_div, product, typical

# A column of the filter is unrolled.
_TALLEST = 13
# So that no thread loops 65,535 times, where some versions of lavapipe stop.
_DEEPEST = 1 << 16
# Each few outputs load the patch again.
_MOST_OUTPUTS = 32


class _Tiling(NamedTuple):
    """As in `_Patch`. It is a default only where the output has `fewest` vectors, which then keep a GPU busy."""

    down: int
    across: int
    pixels: int
    quads: int = 1
    fewest: float = math.inf


_TILINGS = [
    _Tiling(down=4, across=32, pixels=2, quads=2, fewest=1 << 18),
    _Tiling(down=8, across=32, pixels=3, fewest=1 << 18),
    _Tiling(down=4, across=32, pixels=4, fewest=1 << 15),
    _Tiling(down=4, across=32, pixels=2, fewest=1 << 13),
    _Tiling(down=8, across=16, pixels=2, fewest=1 << 13),
    _Tiling(down=8, across=8, pixels=1, fewest=0),
    _Tiling(down=4, across=32, pixels=6),
    _Tiling(down=4, across=32, pixels=4, quads=2),
    _Tiling(down=8, across=16, pixels=1),
]


@dataclass(frozen=True, eq=False)
class _Patch:
    """A workgroup is `down` by `across` threads. Each makes a column of `pixels`, of `quads` vectors each."""

    node: Node
    down: int
    across: int
    pixels: int
    quads: int

    @property
    def name(self) -> str:
        return f"patch: {self.down * self.pixels}x{self.across}, {self.pixels}x{4 * self.quads} a thread"

    @property
    def filter(self) -> list[int]:
        """Its height, width, inputs and outputs."""
        return list(map(int, self.node.inputs[1].shape))

    @property
    def made(self) -> tuple[int, int]:
        return self.down * self.pixels, self.across

    @property
    def conv(self) -> ir.Conv:
        return ir.Conv.of(self.node)

    @property
    def loaded(self) -> list[int]:
        geometry = zip(self.made, self.filter, self.conv.strides, self.conv.dilations)
        return [(made - 1) * stride + (taps - 1) * dilation + 1 for made, taps, stride, dilation in geometry]

    @property
    def lanes(self) -> int:
        return min(self.filter[2], 4)

    @property
    def bytes(self) -> int:
        """Of workgroup memory, in which the planes may be padded to a whole vector."""
        return 4 * self.lanes * (math.prod(self.loaded) + 4 * self.quads * math.prod(self.filter[:2])) + 12

    @property
    def chunks(self) -> int:
        return math.ceil(self.filter[2] / 4)

    @property
    def work(self) -> dict[str, Dim]:
        images, height, width, outputs = self.node.shape
        return {
            "image": images,
            "band": ceil_div(height, self.made[0]),
            "strip": ceil_div(width, self.made[1]),
            "block": ceil_div(outputs, 4 * self.quads),
        }

    @property
    def pays(self) -> bool:
        """Whether most threads have work, and each pixel that is loaded is read several times."""
        sizes = list(map(typical, self.node.shape[1:3]))
        covered = math.prod(math.ceil(size / made) * made for size, made in zip(sizes, self.made))
        reads = math.prod(self.made) * math.prod(self.filter[:2])
        return 2 * math.prod(sizes) > covered and reads >= 3 * math.prod(self.loaded)


def patches(node: Node, target: Target) -> tuple[list[Candidate], list[Candidate]]:
    """Those that should beat a direct convolution without workgroup memory, and the rest."""
    if node.ndim != 4 or ir.Conv.of(node).groups != 1:
        return [], []
    height, width, inputs, outputs = map(int, node.inputs[1].shape)
    if not 1 < height <= _TALLEST or outputs > _MOST_OUTPUTS or not 0 < height * width * inputs <= _DEEPEST:
        return [], []
    vectors = typical(product(node.shape[:-1])) * math.ceil(outputs / 4)
    better: list[Candidate] = []
    worse: list[Candidate] = []
    for tiling in _TILINGS:
        patch = _Patch(node, tiling.down, tiling.across, tiling.pixels, tiling.quads)
        if 4 * (patch.quads - 1) < outputs and patch.bytes <= target.workgroup_bytes:
            suits = patch.pays and vectors >= tiling.fewest * target.width
            candidate = Candidate(patch.name, functools.partial(_build, patch), plain_cost(node, target, teraflops=20))
            (better if suits else worse).append(candidate)
    return better, worse


def beats_product(node: Node, target: Target) -> bool:
    """Where each input is read often beside the number of outputs, and the pixels alone can keep a GPU busy."""
    height, width, _, outputs = map(int, node.inputs[1].shape)
    pixels, reads = typical(product(node.shape[:-1])), height * width / math.prod(ir.Conv.of(node).strides)
    return outputs <= min(reads, 24) and pixels >= max(12_000, 300_000 / (height * width)) * target.width


def _build(patch: _Patch, task: Task) -> list[Launch]:
    node, pixels, quads, kind = patch.node, patch.pixels, patch.quads, kind_of(patch.node.dtype)
    height, width, _, _ = patch.filter
    shader = Shader(patch.down * patch.across, product(patch.work.values()))
    _define_hooks(shader, patch, task)
    shader.shared("planes", kind, patch.lanes, math.prod(patch.loaded))
    shader.shared("weights", f"vec4<{kind}>", height * patch.lanes * quads, width)
    shader.split("group", patch.work)
    shader.split("thread", {"down": patch.down, "across": patch.across})
    shader.line(*(f"var sum{p}_{q} = vec4<{kind}>();" for p in range(pixels) for q in range(quads)))
    with shader.loop("chunk", patch.chunks):
        _stage(shader, patch)
        shader.barrier()
        with shader.loop("tap", width):
            _accumulate(shader, patch)
        if patch.chunks > 1:
            shader.barrier()
    shader.line(f"let row = (band * {patch.down} + down) * {pixels};", f"let column = strip * {patch.across} + across;")
    for p in range(pixels):
        with shader.when(f"row + {p} < {shader.text(node.shape[1])} && column < {shader.text(node.shape[2])}"):
            shader.line(*(f"store(image, row + {p}, column, block * {quads} + {q}, sum{p}_{q});" for q in range(quads)))
    return [shader.finish()]


def _stage(shader: Shader, patch: _Patch) -> None:
    """Fill workgroup memory for one chunk of channels. All of a thread's pixels are asked for before any is used."""
    (height, width, _, _), (rows, columns), lanes, quads = patch.filter, patch.loaded, patch.lanes, patch.quads
    starts = range(0, rows * columns, shader.threads)
    for start in starts:
        shader.line(f"let at{start} = min(u32(thread) + {start}u, {rows * columns - 1}u);")
        place = f"i32(at{start} / {columns}u), i32(at{start} % {columns}u)"
        shader.line(f"let pixel{start} = load_x(image, band, strip, {place}, chunk);")
    with shader.shared_out("item", height * width * lanes * quads):
        shader.split("item", {"tap_row": height, "tap": width, "lane": lanes, "quad": quads})
        weight = f"load_w(tap_row, tap, 4 * chunk + lane, block * {quads} + quad)"
        shader.line(f"weights[(tap_row * {lanes} + lane) * {quads} + quad][tap] = {weight};")
    for start in starts:
        with shader.when(f"thread < {rows * columns - start}", needed=start + shader.threads > rows * columns):
            shader.line(*(f"planes[{lane}][at{start}] = pixel{start}.{LANES[lane]};" for lane in range(lanes)))


def _accumulate(shader: Shader, patch: _Patch) -> None:
    """Add one column of the filter. Each input that is read serves several of its taps."""
    strides, dilations, columns = patch.conv.strides, patch.conv.dilations, patch.loaded[1]
    kind, taps = kind_of(patch.node.dtype), range(patch.filter[0])
    rows = [[p * strides[0] + t * dilations[0] for p in range(patch.pixels)] for t in taps]
    left = f"across * {strides[1]} + tap * {dilations[1]}"
    shader.line(f"let top = down * {patch.pixels * strides[0] * columns} + {left};")
    for row, lane in itertools.product(sorted(set(itertools.chain(*rows))), range(patch.lanes)):
        shader.line(f"let x{row}_{lane} = planes[{lane}][top + {row * columns}];")
    for number, (t, lane, q) in enumerate(itertools.product(taps, range(patch.lanes), range(patch.quads))):
        shader.line(f"let w{number} = weights[{number}][tap];")
        for p, row in enumerate(rows[t]):
            shader.line(multiply_add(f"sum{p}_{q}", f"x{row}_{lane}", f"w{number}", kind))


def _define_hooks(shader: Shader, patch: _Patch, task: Task) -> None:
    node, work, weights = patch.node, patch.work, in_vectors(widened_weights(patch.node.inputs[1]))
    height, width, inputs, outputs = patch.filter
    chunks, quads = patch.chunks, work["block"] * patch.quads

    def load_x(image: Dim, band: Dim, strip: Dim, row: Dim, column: Dim, chunk: Dim) -> list[Expr]:
        top, left = patch.conv.position((band * patch.made[0], strip * patch.made[1]), (0, 0))
        return [load_channel(task, node, (image, top + row, left + column), 0, 4 * chunk + lane) for lane in range(4)]

    def load_w(tap_row: Dim, tap: Dim, source: Dim, quad: Dim) -> list[Expr]:
        return [load_weight(task, weights, (tap_row, tap, source), 0, 4 * quad + lane) for lane in range(4)]

    def store(image: Dim, row: Dim, column: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
        return store_quad(task, (image, row, column), 0, outputs, quad, lanes)

    place = {name: work[name] for name in ("image", "band", "strip")}
    shader.loader("load_x", {**place, "row": patch.loaded[0], "column": patch.loaded[1], "chunk": chunks}, load_x)
    sources = inputs if chunks == 1 else 4 * chunks
    shader.loader("load_w", {"tap_row": height, "tap": width, "source": sources, "quad": quads}, load_w)
    limits = dict(zip(("image", "row", "column"), node.shape))
    shader.storer("store", {**limits, "quad": quads}, store, kind_of(node.dtype))
