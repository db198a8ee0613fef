"""Streaming attention on matrix units.

A subgroup keeps its queries and its outputs as matrices. Scores go through workgroup memory, where threads turn them
into float16 weights in place. A matrix cannot be scaled row by row, so the running maximum may lag behind the scores,
and the outputs make the trip through memory only in the rare step where it has to catch up.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from anygpu.codegen import halves
from anygpu.codegen.target import MatrixShape, Target
from anygpu.codegen.task import Group, Task
from anygpu.codegen.wgsl import Launch, Shader, literal
from anygpu.codegen.wgsl.kernels.matrix_tiles import Matrices
from anygpu.codegen.wgsl.kernels.registry import Candidate
from anygpu.codegen.wgsl.kernels.streaming import Sizes, Streaming, room_for
from anygpu.graph.dtypes import FLOAT32_MAX
from anygpu.graph.expr import Dim, Expr, ceil_div, divisible, variable
from anygpu.plan import Feature

# How far the maximum may lag. Weights then stay under e^5.5, about 245.
_LAG = 5.5


@dataclass(frozen=True, kw_only=True)
class _Tiles:
    """Each of a workgroup's `subgroups` takes `rows` matrices of queries, and each thread `share` scores of one query.

    a query's line of `scores`:  | thread 0: share floats | thread 1: share floats |
    and then, as weights:        | halves |               | halves |               |
    """

    shape: MatrixShape
    subgroups: int
    rows: int
    share: int
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.subgroups * self.shape.threads

    @property
    def tile_rows(self) -> int:
        return self.subgroups * self.rows * self.shape.rows

    @property
    def team(self) -> int:
        """The threads that share a query."""
        return self.threads // self.tile_rows

    @property
    def tile_keys(self) -> int:
        return self.team * self.share

    @property
    def pitch(self) -> int:
        return self.tile_keys // 4 | 1

    def shared(self, depth: int, width: int) -> dict[str, int]:
        """Vectors of workgroup memory."""
        keys, values = (self.tile_keys * (size // 8 | 1) for size in self.padded(depth, width))
        return {"keys": keys, "values": values, "scores": self.tile_rows * self.pitch}

    def padded(self, depth: int, width: int) -> tuple[int, int]:
        return depth + -depth % self.shape.depth, width + -width % self.shape.columns

    @property
    def name(self) -> str:
        name = f"matrix units {self.tile_rows}x{self.tile_keys}, {self.subgroups} subgroups"
        return name + f", {self.splits} splits" * (self.splits > 1)


class _Kernel(Streaming):
    def __init__(self, task: Task, tiles: _Tiles) -> None:
        super().__init__(task, tiles.splits)
        self.tiles, self.shape = tiles, tiles.shape
        self.depth, self.columns = tiles.padded(int(self.query.shape[-1]), int(self.node.shape[-1]))
        self.blocks = ceil_div(self.rows, tiles.tile_rows)
        self.span = ceil_div(self.keys, tiles.tile_keys * tiles.splits) * tiles.tile_keys
        self.shader = Shader(tiles.threads, self.batch * tiles.splits * self.blocks, Feature.MATRICES)
        self.matrices = Matrices(tiles.shape, self.shader)
        thread = variable("thread", tiles.threads)
        self.line, self.member = thread // tiles.team, thread % tiles.team
        # Without masks, the scale can also change the base of the exponentials to 2, which the hardware has.
        self.unit, self.exp = (1.0, "exp") if self.adjusts_scores else (math.log(2), "exp2")
        self._hooks()
        self.loads_ahead = self.adjusts_scores and self.shader.load_ahead("adjusted", "quad")

    def launch(self) -> Launch:
        shader, tiles = self.shader, self.tiles
        for name, count in tiles.shared(self.depth, self.columns).items():
            shader.shared(name, "vec4u", count)
        shader.declare("var<workgroup> caught_up: i32;")
        shader.split("group", {"batch": self.batch, "split": tiles.splits, "block": self.blocks})
        shader.line(f"let own = i32(subgroup % {tiles.subgroups}u);", f"let row = block * {tiles.tile_rows};")
        self.define_keys(shader, tiles.tile_rows, tiles.tile_keys)
        shader.line("if (thread == 0) { caught_up = -1; }")
        self._fetch("key", self.depth, "start")
        self._stage_queries()
        shader.line(*(f"var out{i}_{c} = {self.matrices.result}();" for i, c in self._outputs()))
        shader.line(f"var peak = {literal(-FLOAT32_MAX, 'f32')};", "var total = vec4f();")
        with shader.loop("first", "end", "start", tiles.tile_keys):
            self._fetch("key", self.depth, f"first + {tiles.tile_keys}")
            self._fetch("value", self.columns, "first")
            self._fetch_masks()
            self._score()
            shader.barrier()
            self._weigh()
            self._put("key", self.depth)
            self._put("value", self.columns)
            self._accumulate()
        self._finish()
        return shader.finish()

    def _hooks(self) -> None:
        shader, tiles = self.shader, self.tiles
        rows, keys = self.blocks * tiles.tile_rows, self.span * tiles.splits + tiles.tile_keys

        def load(place: int, batch: Dim, row: Dim, vector: Dim) -> list[Expr]:
            lanes = [self.operand(place, batch, row, 8 * vector + lane) for lane in range(8)]
            return halves.words(lanes, functools.partial(self.task.check_operand, place))

        def adjusted(batch: Dim, row: Dim, quad: Dim, scores: list[Expr]) -> list[Expr]:
            return [self.adjusted(batch, row, 4 * quad + lane, score) for lane, score in enumerate(scores)]

        limits = {"batch": self.batch, "row": keys, "vector": self.depth // 8}
        shader.loader("load_query", limits | {"row": rows}, functools.partial(load, 0))
        shader.prefetcher("key", limits, functools.partial(load, 1))
        shader.prefetcher("value", limits | {"vector": self.columns // 8}, functools.partial(load, 2))
        if self.adjusts_scores:
            shader.loader("adjusted", {"batch": self.batch, "row": rows, "quad": keys // 4}, adjusted, "f32")
        self.define_store(shader)

    def _outputs(self) -> list[tuple[int, int]]:
        return [(i, c) for i in range(self.tiles.rows) for c in range(self.columns // self.shape.columns)]

    def _start_of(self, i: int) -> Dim:
        """Where the lines of this subgroup's ith matrix of queries begin in `scores`."""
        tiles = self.tiles
        return (variable("own", tiles.subgroups) * tiles.rows + i) * self.shape.rows * tiles.pitch

    def _copies(self, lines: int, vectors: int) -> Iterator[tuple[int, str, Dim, Dim]]:
        """For each vector of a tile that this thread copies: its number, an `if` for whether it exists, and where."""
        threads = self.tiles.threads
        for number, first in enumerate(range(0, lines * vectors, threads)):
            left = lines * vectors - first
            item = variable("thread", min(left, threads)) + first
            yield number, f"if (thread < {left}) " * (left < threads), item // vectors, item % vectors

    def _fetch(self, name: str, size: int, first: str) -> None:
        text = self.shader.text
        for n, test, key, vector in self._copies(self.tiles.tile_keys, size // 8):
            load = f"fetch_{name}(batch, {first} + {text(key)}, {text(vector)})"
            self.shader.line(f"var {name}{n}: Fetched_{name};", f"{test}{{ {name}{n} = {load}; }}")

    def _fetch_masks(self) -> None:
        shader, quads = self.shader, self.tiles.share // 4
        shader.line(f"let quad = (first >> 2u) + {shader.text(self.member * quads)};")
        for j in range(quads if self.loads_ahead else 0):
            shader.line(f"let masks{j} = fetch_adjusted(batch, row + {shader.text(self.line)}, quad + {j});")

    def _put(self, name: str, size: int) -> None:
        for n, test, key, vector in self._copies(self.tiles.tile_keys, size // 8):
            place = self.shader.text(key * (size // 8 | 1) + vector)
            self.shader.line(f"{test}{{ {name}s[{place}] = finish_{name}({name}{n}); }}")

    def _stage_queries(self) -> None:
        """They pass through `scores`, in as many rounds as it takes."""
        shader, tiles, text = self.shader, self.tiles, self.shader.text
        for first in range(0, self.depth, 2 * tiles.tile_keys):
            size = min(2 * tiles.tile_keys, self.depth - first)
            for _, test, line, vector in self._copies(tiles.tile_rows, size // 8):
                load = f"load_query(batch, row + {text(line)}, {text(vector + first // 8)})"
                shader.line(f"{test}{{ scores[{text(line * tiles.pitch + vector)}] = {load}; }}")
            if not first:
                self._put("key", self.depth)
            shader.barrier()
            for i in range(tiles.rows):
                for k in range(0, size, self.shape.depth):
                    matrix = self.matrices.left("scores", self._start_of(i) + k // 8, tiles.pitch)
                    shader.line(f"let query{i}_{first + k} = {matrix};")
            shader.barrier()

    def _score(self) -> None:
        shader, tiles, matrices, pitch = self.shader, self.tiles, self.matrices, self.depth // 8 | 1
        for key in range(0, tiles.tile_keys, self.shape.columns):
            with shader.block():
                shader.line(*(f"var score{i} = {matrices.result}();" for i in range(tiles.rows)))
                for k in range(0, self.depth, self.shape.depth):
                    shader.line(f"let k{k} = {matrices.right('keys', key * pitch + k // 8, pitch, True)};")
                    for i in range(tiles.rows):
                        matrices.add_product(f"score{i}", f"query{i}_{k}", f"k{k}")
                for i in range(tiles.rows):
                    matrices.store("scores", self._start_of(i) + key // 4, tiles.pitch, f"score{i}")

    def _across_team(self, name: str, join: str) -> None:
        for bit in range(self.tiles.team.bit_length() - 1):
            self.shader.line(f"{name} = {join.format(name, f'subgroupShuffleXor({name}, {1 << bit}u)')};")

    def _weigh(self) -> None:
        shader, tiles, text, quads = self.shader, self.tiles, self.shader.text, range(self.tiles.share // 4)
        own = self.line * tiles.pitch + self.member * len(quads)
        for j in quads:
            score = f"bitcast<vec4f>(scores[{text(own + j)}]) * {literal(self.attention.scale / self.unit, 'f32')}"
            if self.adjusts_scores:
                score += f", masks{j}" * self.loads_ahead
                score = f"adjusted(batch, row + {text(self.line)}, quad + {j}, {score})"
            shader.line(f"var s{j} = {score};")
        if not divisible(self.keys, tiles.tile_keys):
            with shader.when(f"first + {tiles.tile_keys} > end"):
                for j in quads:
                    exists = f"4 * quad + vec4i({', '.join(str(4 * j + lane) for lane in range(4))}) < vec4i(end)"
                    shader.line(f"s{j} = select(vec4f({literal(-math.inf, 'f32')}), s{j}, {exists});")
        highs = functools.reduce("max({}, {})".format, (f"s{j}" for j in quads))
        shader.line(f"let highs = {highs};", "var high = max(max(highs.x, highs.y), max(highs.z, highs.w));")
        self._across_team("high", "max({}, {})")
        shader.line("var fade = 1.0;")
        with shader.when(f"high > peak + {literal(_LAG / self.unit, 'f32')}"):
            shader.line(f"fade = {self.exp}(peak - high);", "peak = high;", "total *= fade;", "caught_up = first;")
        for j in quads[::2]:
            shader.line(*(f"let w{k} = {self.exp}(s{k} - peak);" for k in (j, j + 1)), f"total += w{j} + w{j + 1};")
            words = ", ".join(f"pack2x16float(w{k}.{pair})" for k in (j, j + 1) for pair in ("xy", "zw"))
            shader.line(f"scores[{text(own + j // 2)}] = vec4u({words});")

    def _accumulate(self) -> None:
        shader, tiles, matrices, pitch = self.shader, self.tiles, self.matrices, self.columns // 8 | 1
        keys = range(0, tiles.tile_keys, self.shape.depth)
        shader.line("let has_caught_up = workgroupUniformLoad(&caught_up) == first;")
        for i in range(tiles.rows):
            for key in keys:
                start = self._start_of(i) + key // tiles.share * (tiles.share // 4) + key % tiles.share // 8
                shader.line(f"let weights{i}_{key} = {matrices.left('scores', start, tiles.pitch)};")
        with shader.when("has_caught_up && first > start"):
            self._through_memory(lambda entry, quad: f"{entry} = bitcast<vec4u>(bitcast<vec4f>({entry}) * fade);", True)
            shader.barrier()
        for key in keys:
            for c in range(self.columns // self.shape.columns):
                start = key * pitch + c * self.shape.columns // 8
                shader.line(f"let v{key}_{c} = {matrices.right('values', start, pitch)};")
                for i in range(tiles.rows):
                    matrices.add_product(f"out{i}_{c}", f"weights{i}_{key}", f"v{key}_{c}")

    def _through_memory(self, visit: Callable[[str, str], str], comes_back: bool) -> None:
        """Shows a query's team each quad of its outputs, in as many rounds as it takes."""
        shader, tiles, size = self.shader, self.tiles, self.shape.columns
        for first in range(0, self.columns, tiles.tile_keys):
            last = min(first + tiles.tile_keys, self.columns)
            places = {
                f"out{i}_{c}": self._start_of(i) + (c * size - first) // 4
                for i, c in self._outputs()
                if first <= c * size < last
            }
            shader.barrier()
            for name, start in places.items():
                self.matrices.store("scores", start, tiles.pitch, name)
            shader.barrier()
            with shader.loop("at", (last - first) // 4, shader.text(self.member), tiles.team):
                shader.line(visit(f"scores[{shader.text(self.line * tiles.pitch)} + at]", f"at + {first // 4}"))
            if comes_back:
                shader.barrier()
                for name, start in places.items():
                    shader.line(f"{name} = {self.matrices.load('scores', start, tiles.pitch, self.matrices.result)};")

    def _finish(self) -> None:
        shader = self.shader
        shader.line("var sum = total.x + total.y + total.z + total.w;", f"let m = row + {shader.text(self.line)};")
        self._across_team("sum", "{} + {}")
        exists = f"m < {shader.text(self.rows)}"

        def store(entry: str, quad: str) -> str:
            result = self.result(f"bitcast<vec4f>({entry})", "sum")
            return f"if ({exists} && {quad} < {self.width}) {{ store(split, batch, m, {quad}, {result}); }}"

        self._through_memory(store, False)
        if self.partial is not None:
            with shader.when(f"{exists} && {shader.text(self.member)} == 0"):
                statistics = f"vec4f(peak * {literal(self.unit, 'f32')}, sum, 0.0, 0.0)"
                shader.line(f"store(split, batch, m, {self.width}, {statistics});")


def _tilings(shape: MatrixShape, is_software: bool) -> list[_Tiles]:
    tiles, least = functools.partial(_Tiles, shape=shape), math.lcm(shape.depth, shape.columns, 8)
    options = [tiles(subgroups=2, rows=1, share=least), tiles(subgroups=4, rows=1, share=least)]
    if not is_software:
        options += [tiles(subgroups=4, rows=1, share=2 * least), tiles(subgroups=8, rows=1, share=least)]
        options += [tiles(subgroups=8, rows=2, share=2 * least)]
    # A team must lie within the smallest subgroup that there can be.
    return [x for x in options if 1 <= x.team <= 4 and x.team * x.tile_rows == x.threads]


def _estimate(tiles: _Tiles, sizes: Sizes, target: Target) -> float:
    """Microseconds on a large GPU, roughly."""
    per_unit = math.ceil(sizes.batch * math.ceil(sizes.rows / tiles.tile_rows) * tiles.splits / target.units)
    steps, size = math.ceil(sizes.keys / (tiles.tile_keys * tiles.splits)), (sizes.depth + sizes.width) / 128
    registers = tiles.threads * (64 + 64 * tiles.rows)
    resident = max(1, min(65536 // registers, 6144 // sum(tiles.shared(sizes.depth, sizes.width).values())))
    work = tiles.tile_keys * (tiles.tile_rows * (1.5e-4 + 1e-4 * size) + size * (1e-4 * tiles.subgroups + 1.5e-3))
    # Staging the queries and storing the outputs take about as long as four steps.
    busy, waiting = (steps + 4) * per_unit * work, (steps + 4) * math.ceil(per_unit / resident) * (0.5 + 0.5 * size)
    joining = 1.2 + sizes.batch * sizes.rows * sizes.width * tiles.splits * 5e-7 / target.bandwidth
    return 2.6 + math.cbrt(busy**3 + waiting**3) + joining * (tiles.splits > 1)


def half_attention(group: Group, target: Target) -> list[Candidate]:
    def build(tiles: _Tiles, task: Task) -> list[Launch]:
        return (kernel := _Kernel(task, tiles)).joined(kernel.launch())

    sizes, shape = Sizes.of(group.root), target.matrix_shape()
    options = [
        replace(tiles, splits=splits)
        for tiles in (_tilings(shape, target.is_software) if shape else ())
        if 16 * sum(tiles.shared(sizes.depth, sizes.width).values()) + 16 <= room_for(group.root, target)
        and tiles.threads <= target.workgroup_threads
        # A thread's share of the outputs stays in registers.
        and sizes.width <= 128 * tiles.team
        for splits in sizes.splits(tiles.tile_keys)
    ]
    costs = {tiles: _estimate(tiles, sizes, target) for tiles in options}
    if target.is_software and min(sizes[1:]) >= 16:
        # As for products.
        costs = {tiles: tiles.splits * 1e-3 for tiles in options}
    return [
        Candidate(f"streaming attention: {tiles.name}", functools.partial(build, tiles), costs[tiles])
        for tiles in sorted(options, key=costs.__getitem__)
    ]
