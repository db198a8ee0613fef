"""Kernels in which a thread slides a window itself: depthwise and direct convolution, and pooling.

A thread makes several neighbouring pixels of a row, so each input that it reads serves several taps. Where a pixel
is only a vector or two, it makes them of a column, so that neighbouring threads read neighbouring memory.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from anygpu.codegen.inline import guarded
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task, in_vectors, widened_weights
from anygpu.codegen.wgsl import LANES, Launch, Shader, Write, literal
from anygpu.codegen.wgsl.kernels.gemm import multiply_add
from anygpu.codegen.wgsl.kernels.products import load_weight, store_quad
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel, plain_cost
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import kind_of, lowest
from anygpu.graph.expr import Dim, Expr, ceil_div, clamp_index, const, product, typical, unravel

_Item = TypeVar("_Item")

_THREADS = 128
# A filter row up to this wide is unrolled; a wider one is walked in pieces.
_WIDEST = 11
# Threads that it takes to keep a large GPU busy.
_ENOUGH_THREADS = 65536


@dataclass(frozen=True, eq=False)
class _Slide:
    """The part that the three kernels share. A thread makes `pixels` by `quads` vectors of one `group`.

    Those pixels follow each other along the last spatial axis, or if `downward` along the one before. A `line` is a
    place on all other axes, and a `tap_row` a place in the filter on those.
    """

    node: Node
    taps: Sequence[int]
    pixels: int
    quads: int = 1
    groups: int = 1
    downward: bool = False

    def along(self, spatial: Sequence[_Item]) -> _Item:
        return spatial[-1 - self.downward]

    def across(self, spatial: Sequence[_Item]) -> list[_Item]:
        return [*spatial[:-2], spatial[-1]] if self.downward else list(spatial[:-1])

    def joined(self, across: Sequence[Dim], along: Dim) -> list[Dim]:
        return [*across[:-1], along, across[-1]] if self.downward else [*across, along]

    @property
    def length(self) -> Dim:
        return self.along(self.node.shape[:-1])

    @property
    def tap_rows(self) -> int:
        return math.prod(self.across(self.taps))

    @property
    def spacing(self) -> tuple[int, int]:
        """The stride and the dilation."""
        window = ir.Windowed.of(self.node)
        return self.along(window.strides), self.along(window.dilations)

    def filter_place(self, tap_row: Dim, tap: Dim) -> list[Dim]:
        return self.joined(unravel(tap_row, self.across(self.taps)), tap)

    @property
    def outputs(self) -> Dim:
        return self.node.shape[-1] // self.groups

    @property
    def piece(self) -> int:
        """The taps of a row that are unrolled together."""
        return max(width for width in range(1, _WIDEST + 1) if self.along(self.taps) % width == 0)

    @property
    def work(self) -> dict[str, Dim]:
        return {
            "outer" if self.downward else "line": product(self.node.shape[: -2 - self.downward]),
            "run": ceil_div(self.length, self.pixels),
            **({"beside": self.node.shape[-2]} if self.downward else {}),
            "cluster": self.groups,
            "block": ceil_div(self.outputs, 4 * self.quads),
        }

    def begin(self, task: Task, start: str, channel: Callable[..., Dim], chunks: Dim, fill: float = 0) -> Shader:
        """Define `load_x` and `store`. `channel(cluster, chunk, lane)` says which input channel a lane reads."""
        node, x, work = self.node, self.node.inputs[0], self.work
        count = product(work.values())
        shader = Shader(_THREADS, ceil_div(count, _THREADS))
        stride, dilation = self.spacing
        reach = (work["run"] * self.pixels - 1) * stride + (self.along(self.taps) - 1) * dilation + 1
        lines = self.across(node.shape[:-1])

        def load_x(line: Dim, tap_row: Dim, column: Dim, cluster: Dim, chunk: Dim) -> list[Expr]:
            image, *pixel = self.joined(unravel(line, lines), 0)
            start = ir.Windowed.of(node).position(pixel, self.filter_place(tap_row, 0))
            index = (image, *self.joined(self.across(start), self.along(start) + column))
            load = functools.partial(task.load, x)
            return [guarded(load, (*index, channel(cluster, chunk, lane)), x.shape, fill) for lane in range(4)]

        def store(line: Dim, pixel: Dim, cluster: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
            return store_quad(task, self.joined(unravel(line, lines), pixel), cluster, self.outputs, quad, lanes)

        limits = {"line": product(lines), "tap_row": self.tap_rows, "column": reach, "cluster": self.groups}
        shader.loader("load_x", {**limits, "chunk": chunks}, load_x)
        quads = work["block"] * self.quads
        limits = {"line": product(lines), "pixel": self.length, "cluster": self.groups, "quad": quads}
        shader.storer("store", limits, store, kind_of(node.dtype))
        if task.gathering:
            # All threads must reach the barriers at the end, so the spare ones repeat the last one's work.
            shader.line(f"let i = min(group * {_THREADS} + thread, {shader.text(count - 1)});")
        else:
            shader.line(f"let i = group * {_THREADS} + thread;", f"if (i >= {shader.text(count)}) {{ return; }}")
        shader.split("i", work)
        if self.downward:
            shader.line(f"let line = outer * {shader.text(work['beside'])} + beside;")
        shader.line(*(f"var sum{p}_{q} = {start};" for p in range(self.pixels) for q in range(self.quads)))
        return shader

    def rows(self, shader: Shader, unrolled: bool) -> Iterator[None]:
        """Runs the caller's loop body with `tap_row` and `tap` (the first of a piece) defined."""
        count, width = self.tap_rows, self.along(self.taps)
        for row in range(count if unrolled else 1):
            with contextlib.ExitStack() as scopes:
                scopes.enter_context(shader.block() if unrolled else shader.loop("tap_row", count))
                if unrolled:
                    shader.line(f"let tap_row = {row};")
                if self.piece == width:
                    shader.line("let tap = 0;")
                else:
                    scopes.enter_context(shader.loop("tap", width, step=self.piece))
                yield

    def read(self, shader: Shader, chunk: str) -> Callable[[int, int], str]:
        """Load the inputs of one piece, and return the name of the one for (pixel, tap)."""
        stride, dilation = self.spacing
        shader.line(f"let column = run * {self.pixels * stride} + tap * {dilation};")
        for offset in sorted({p * stride + t * dilation for p in range(self.pixels) for t in range(self.piece)}):
            shader.line(f"let x{offset} = load_x(line, tap_row, column + {offset}, cluster, {chunk});")
        return lambda pixel, tap: f"x{pixel * stride + tap * dilation}"

    def end(self, shader: Shader) -> list[Launch]:
        for p in range(self.pixels):
            pixel = f"run * {self.pixels} + {p}"
            with shader.when(f"{pixel} < {shader.text(self.length)}", needed=p > 0):
                for q in range(self.quads):
                    shader.line(f"store(line, {pixel}, cluster, block * {self.quads} + {q}, sum{p}_{q});")
        return [shader.finish()]


def _by_occupancy(slides: list[_Slide], target: Target, wanted: int = _ENOUGH_THREADS) -> list[_Slide]:
    """Given from the most work a thread to the least: first the one with the most that still fills the GPU."""
    enough = [slide for slide in slides if typical(product(slide.work.values())) >= wanted * target.width]
    return enough + [slide for slide in reversed(slides) if slide not in enough]


@kernel(ir.Pool, may_decline=True)
def pool(node: Node, target: Target) -> list[Candidate]:
    kind, channels = kind_of(node.dtype), node.shape[-1]
    if kind == "bool":
        return []
    is_max = ir.Pool.of(node).kind == "max"
    fill = lowest(node.dtype) if is_max else 0
    join = ("maximum4({}, {})" if kind == "f32" else "max({}, {})") if is_max else "{} + {}"

    def build(slide: _Slide, task: Task) -> list[Launch]:
        start = f"vec4<{kind}>({literal(const(fill, kind).payload, kind)})"
        shader = slide.begin(
            task, start, lambda _, c, lane: clamp_index(4 * c + lane, channels), slide.work["block"], fill
        )
        for _ in slide.rows(shader, math.prod(slide.taps) <= 9):
            x = slide.read(shader, "block")
            for t in range(slide.piece):
                shader.line(*(f"sum{p}_0 = {join.format(f'sum{p}_0', x(p, t))};" for p in range(slide.pixels)))
        return slide.end(shader)

    slides = _by_occupancy([_Slide(node, ir.Pool.of(node).taps, pixels) for pixels in (2, 1)], target)
    return [Candidate(f"pool: {slide.pixels} a thread", functools.partial(build, slide)) for slide in slides]


def depthwise(node: Node, target: Target) -> list[Candidate]:
    w = node.inputs[1]
    if w.shape[-2] != 1 or ir.Conv.of(node).groups == 1:
        return []
    kind, channels = kind_of(node.dtype), w.shape[-1]
    multiplier = channels // ir.Conv.of(node).groups
    taps = [int(size) for size in w.shape[:-2]]

    def build(slide: _Slide, task: Task) -> list[Launch]:
        weights, blocks = in_vectors(widened_weights(w)), slide.work["block"]

        def load_w(tap_row: Dim, tap: Dim, block: Dim) -> list[Expr]:
            place = (*unravel(tap_row, taps[:-1]), tap, 0)
            return [task.load(weights, (*place, clamp_index(4 * block + k, weights.shape[-1]))) for k in range(4)]

        def channel(cluster: Dim, chunk: Dim, lane: int) -> Dim:
            return clamp_index(4 * chunk + lane, channels) // multiplier

        shader = slide.begin(task, f"vec4<{kind}>()", channel, blocks)
        shader.loader("load_w", {"tap_row": math.prod(taps[:-1]), "tap": taps[-1], "block": blocks}, load_w)
        for _ in slide.rows(shader, math.prod(taps) <= 25):
            read = slide.read(shader, "block")
            for t in range(slide.piece):
                shader.line(f"let w{t} = load_w(tap_row, tap + {t}, block);")
                shader.line(*(multiply_add(f"sum{p}_0", read(p, t), f"w{t}", kind) for p in range(slide.pixels)))
        return slide.end(shader)

    slides = _by_occupancy([_Slide(node, taps, pixels) for pixels in (4, 2, 1)], target)
    cost = plain_cost(node, target, teraflops=8)
    return [Candidate(f"depthwise: {x.pixels} a thread", functools.partial(build, x), cost) for x in slides]


def direct(node: Node, target: Target) -> list[Candidate]:
    """For few channels, where a matrix tile would be mostly padding. A pixel is one or a few vectors."""
    x, w = node.inputs
    kind, groups = kind_of(node.dtype), ir.Conv.of(node).groups
    *taps, inputs, channels = map(int, w.shape)
    outputs, chunks = channels // groups, math.ceil(inputs / 4)
    if inputs > 32 or math.prod(taps) * chunks > 16384:
        return []

    def build(slide: _Slide, task: Task) -> list[Launch]:
        weights = in_vectors(widened_weights(w)) if groups == 1 else widened_weights(w)

        def load_w(tap_row: Dim, tap: Dim, source: Dim, cluster: Dim, quad: Dim) -> list[Expr]:
            row = (*slide.filter_place(tap_row, tap), source)
            return [load_weight(task, weights, row, cluster, 4 * quad + lane) for lane in range(4)]

        def channel(cluster: Dim, chunk: Dim, lane: int) -> Dim:
            # A lane past the group's channels must read zero, which an index past the whole tensor does.
            past = (4 * chunk + lane) // inputs if inputs % 4 else 0
            return cluster * inputs + 4 * chunk + lane + past * x.shape[-1] * (groups > 1)

        shader = slide.begin(task, f"vec4<{kind}>()", channel, chunks)
        limits = {"tap_row": slide.tap_rows, "tap": slide.along(taps), "source": inputs if chunks == 1 else 4 * chunks}
        shader.loader("load_w", {**limits, "cluster": groups, "quad": slide.work["block"] * slide.quads}, load_w)
        for _ in slide.rows(shader, math.prod(taps) * chunks * slide.quads * slide.pixels <= 36 and chunks == 1):
            with shader.loop("chunk", chunks):
                read = slide.read(shader, "chunk")
                for t in range(slide.piece):
                    for lane, name in enumerate(LANES[:inputs]):
                        for q in range(slide.quads):
                            weight, quad = f"w{t}_{lane}_{q}", f"block * {slide.quads} + {q}"
                            shader.line(
                                f"let {weight} = load_w(tap_row, tap + {t}, 4 * chunk + {lane}, cluster, {quad});"
                            )
                            for p in range(slide.pixels):
                                shader.line(multiply_add(f"sum{p}_{q}", f"{read(p, t)}.{name}", weight, kind))
        return slide.end(shader)

    shapes = [(4, 2), (6, 1), (4, 1), (2, 2), (2, 1), (1, 1)]
    shapes = [(pixels, quads) for pixels, quads in shapes if 4 * (quads - 1) < outputs]
    slides = _by_occupancy([_Slide(node, taps, *shape, groups) for shape in shapes], target, _ENOUGH_THREADS // 2)
    if len(taps) > 1 and taps[-2] > 1:
        columns = [_Slide(node, taps, *shape, groups, True) for shape in shapes[:-1]]
        columns = [*_by_occupancy(columns, target, _ENOUGH_THREADS // 2), _Slide(node, taps, 8, 1, groups, True)]
        narrow = groups * max(inputs, outputs) <= 16 and taps[-2] >= taps[-1] and slides[0].pixels > 1
        slides = columns + slides if narrow and typical(node.shape[-2]) >= 32 else slides + columns
    return [
        Candidate(
            f"direct: {slide.pixels}x{4 * slide.quads} a thread{', downward' * slide.downward}",
            functools.partial(build, slide),
            plain_cost(node, target, teraflops=15),
        )
        for slide in slides
    ]
