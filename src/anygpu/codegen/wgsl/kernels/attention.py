"""Streaming attention. Keys and values pass by in tiles, under a running maximum and sum, so no scores are stored.

A vector holds the scores of four queries for one key. Where there are too few queries to fill the GPU, the keys
are split among workgroups, and a second launch joins their results.
"""

import functools
import heapq
import math
import operator
from dataclasses import dataclass, replace

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import LANES, Launch, Shader, literal
from anygpu.codegen.wgsl.kernels.matrix_attention import half_attention
from anygpu.codegen.wgsl.kernels.registry import Candidate, half_kernel, kernel
from anygpu.codegen.wgsl.kernels.split_attention import split_attention
from anygpu.codegen.wgsl.kernels.streaming import Sizes, Streaming, room_for
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32_MAX
from anygpu.graph.expr import (
    Dim,
    Expr,
    ceil_div,
    divisible,
    unravel,
    variable,
)


@dataclass(frozen=True)
class _Tiles:
    """A thread scores 4 * `quads` queries against `keys` keys; a workgroup has `down` by `across` threads.

                     tile_keys                 width
    tile_quads   [ scores, by (y, x) ]  ->  [ outputs, by (y, x) ]
    of queries           |                          ^
                         +--- `weights`, by key ----+
    """

    quads: int
    keys: int
    down: int
    across: int
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def tile_quads(self) -> int:
        return self.quads * self.down

    @property
    def tile_keys(self) -> int:
        return self.keys * self.across

    def shared(self, depth: int, width: int) -> dict[str, tuple[int, ...]]:
        """Vectors of workgroup memory, for `depth` and `width` in quads. Keys and values take turns in `tile`."""
        pair = _pair(depth)
        lines = max(depth * self.keys, self.tile_keys * math.ceil(width / self.across))
        return {
            "queries": (depth // pair, 4 * pair, self.quads, self.down),
            "tile": (lines // pair, pair, self.across + 1),
            "weights": (self.tile_keys // _KEYS_A_TURN, _KEYS_A_TURN, self.quads, self.down + 1),
            "peaks": (self.across, self.quads, self.down),
        }

    def shared_quads(self, depth: int, width: int) -> int:
        return sum(map(math.prod, self.shared(depth, width).values()))


_TILES = [
    _Tiles(quads=2, keys=4, down=8, across=8),
    _Tiles(quads=1, keys=4, down=16, across=8),
    _Tiles(quads=1, keys=8, down=8, across=8),
    _Tiles(quads=2, keys=4, down=4, across=16),
    _Tiles(quads=2, keys=2, down=8, across=16),
    _Tiles(quads=1, keys=4, down=8, across=16),
    _Tiles(quads=1, keys=4, down=8, across=8),
    _Tiles(quads=1, keys=2, down=8, across=16),
    _Tiles(quads=1, keys=4, down=4, across=8),
    _Tiles(quads=1, keys=4, down=4, across=16),
    _Tiles(quads=1, keys=2, down=4, across=16),
    _Tiles(quads=1, keys=2, down=2, across=32),
    _Tiles(quads=1, keys=1, down=2, across=32),
    _Tiles(quads=1, keys=1, down=2, across=16),
]
_KEYS_A_TURN = 4


def _pair(depth: int) -> int:
    """How many quads of depth a turn of the scoring loop takes."""
    return 2 if depth % 2 == 0 else 1


class _Kernel(Streaming):
    def __init__(self, task: Task, tiles: _Tiles) -> None:
        super().__init__(task, tiles.splits)
        self.tiles, self.depth = tiles, math.ceil(int(self.query.shape[-1]) / 4)
        self.columns, self.pair = math.ceil(self.width / tiles.across), _pair(self.depth)
        self.x = variable("x", tiles.across)
        self.blocks = ceil_div(self.rows, 4 * tiles.tile_quads)
        self.steps = ceil_div(self.keys, tiles.tile_keys * tiles.splits)
        self.shader = Shader(tiles.threads, self.batch * tiles.splits * self.blocks)

    def launches(self) -> list[Launch]:
        shader, tiles = self.shader, self.tiles
        self._hooks()
        for name, shape in tiles.shared(self.depth, self.width).items():
            shader.shared(name, "vec4f", *shape)
        shader.split("group", {"batch": self.batch, "split": tiles.splits, "block": self.blocks})
        # In Z order, as in the matrix product.
        shader.split("thread", {"y_high": tiles.down // 2, "x_high": tiles.across // 2, "y_low": 2, "x_low": 2})
        shader.line("let y = 2 * y_high + y_low;", "let x = 2 * x_high + x_low;")
        shader.line(f"let row = block * {4 * tiles.tile_quads};")
        self._stage_queries()
        for g in range(tiles.quads):
            shader.line(f"var peak{g} = vec4f({literal(-FLOAT32_MAX, 'f32')});", f"var total{g} = vec4f();")
            shader.line(*(f"var out{g}{lane}_{c} = vec4f();" for lane in LANES for c in range(self.columns)))
        self.define_keys(shader, 4 * tiles.tile_quads, tiles.tile_keys)
        with shader.loop("first", "end", "start", tiles.tile_keys):
            self._step()
        self._finish()
        return self.joined(shader.finish())

    def _hooks(self) -> None:
        shader, tiles = self.shader, self.tiles
        row_limit, key_limit = self.blocks * 4 * tiles.tile_quads, self.steps * tiles.tile_keys * tiles.splits

        def operand(place: int, batch: Dim, row: Dim, quad: Dim) -> list[Expr]:
            return [self.operand(place, batch, row, 4 * quad + lane) for lane in range(4)]

        def masked(batch: Dim, quad: Dim, key: Dim, scores: list[Expr]) -> list[Expr]:
            return [self.adjusted(batch, 4 * quad + lane, key, score) for lane, score in enumerate(scores)]

        sizes = (row_limit, self.depth), (key_limit, self.depth), (key_limit, self.columns * tiles.across)
        for place, (name, (rows, quads)) in enumerate(zip(("load_query", "load_key", "load_value"), sizes)):
            shader.loader(name, {"batch": self.batch, "row": rows, "quad": quads}, functools.partial(operand, place))
        if self.adjusts_scores:
            shader.loader("masked", {"batch": self.batch, "quad": row_limit // 4, "key": key_limit}, masked, "f32")
        self.define_store(shader)

    def _stage_queries(self) -> None:
        shader, tiles = self.shader, self.tiles
        with shader.shared_out("item", tiles.tile_quads * self.depth):
            shader.split(
                "item", {"pair": self.depth // self.pair, "turn": self.pair, "g": tiles.quads, "m": tiles.down}
            )
            shader.line(f"let d = {self.pair} * pair + turn;", f"let quad = g * {tiles.down} + m;")
            rows = ", ".join(f"load_query(batch, row + 4 * quad + {lane}, d)" for lane in range(4))
            shader.line(f"let turned = transpose(mat4x4f({rows})) * {literal(self.attention.scale, 'f32')};")
            shader.line(*(f"queries[pair][4 * turn + {k}][g][m] = turned[{k}];" for k in range(4)))

    def _copies(self, quads: int) -> list[tuple[str, Dim, Dim]]:
        """For each vector of a tile that this thread copies: an `if` for whether it exists, its key and its quad."""
        count, threads = self.tiles.tile_keys * quads, self.tiles.threads
        return [
            (
                f"if (thread < {count - first}) " if count - first < threads else "",
                (item := variable("thread", min(count - first, threads)) + first) // quads,
                item % quads,
            )
            for first in range(0, count, threads)
        ]

    def _key(self, key: Dim, quad: Dim) -> str:
        return self._entry(key // self.tiles.across * self.depth + quad, key % self.tiles.across)

    def _value(self, key: Dim, quad: Dim) -> str:
        return self._entry(quad // self.tiles.across * self.tiles.tile_keys + key, quad % self.tiles.across)

    def _entry(self, line: Dim, x: Dim) -> str:
        return "tile" + "".join(f"[{self.shader.text(index)}]" for index in (line // self.pair, line % self.pair, x))

    def _step(self) -> None:
        shader, tiles, text = self.shader, self.tiles, self.shader.text
        for test, key, quad in self._copies(self.depth):
            shader.line(f"{test}{{ {self._key(key, quad)} = load_key(batch, first + {text(key)}, {text(quad)}); }}")
        shader.barrier()
        # The values are fetched now, and arrive while the scores are computed.
        values = self._copies(self.columns * tiles.across)
        for i, (test, key, quad) in enumerate(values):
            load = f"load_value(batch, first + {text(key)}, {text(quad)})"
            shader.line(f"var value{i} = vec4f();", f"{test}{{ value{i} = {load}; }}")
        self._score()
        shader.barrier()
        for i, (test, key, quad) in enumerate(values):
            shader.line(f"{test}{{ {self._value(key, quad)} = value{i}; }}")
        self._weigh()
        shader.barrier()
        with shader.loop("keys", turns := tiles.tile_keys // _KEYS_A_TURN):
            for turn in range(_KEYS_A_TURN):
                with shader.block():
                    key = variable("keys", turns) * _KEYS_A_TURN + turn
                    for c in range(self.columns):
                        shader.line(f"let v{c} = {self._value(key, self.x + c * tiles.across)};")
                    for g in range(tiles.quads):
                        shader.line(f"let w{g} = weights[keys][{turn}][{g}][y];")
                        for name, lane, c in self._outputs(g):
                            shader.line(f"{name} = fma(vec4f(w{g}.{lane}), v{c}, {name});")
        shader.barrier()

    def _outputs(self, g: int) -> list[tuple[str, str, int]]:
        return [(f"out{g}{lane}_{c}", lane, c) for lane in LANES for c in range(self.columns)]

    def _key_exists(self, j: int) -> str | None:
        whole = divisible(self.keys, self.tiles.tile_keys)
        return None if whole else f"first + x + {j * self.tiles.across} < end"

    def _score(self) -> None:
        """Define the scores, and publish this thread's largest for each query."""
        shader, tiles = self.shader, self.tiles
        quads, keys = range(tiles.quads), range(tiles.keys)
        shader.line(*(f"var score{g}_{j} = vec4f();" for g in quads for j in keys))
        with shader.loop("pair", pairs := self.depth // self.pair):
            for turn in range(self.pair):
                with shader.block():
                    d = variable("pair", pairs) * self.pair + turn
                    shader.line(*(f"let k{j} = {self._key(self.x + j * tiles.across, d)};" for j in keys))
                    for k, lane in enumerate(LANES):
                        for g in quads:
                            shader.line(f"let q{g}{lane} = queries[pair][{4 * turn + k}][{g}][y];")
                            for j in keys:
                                shader.line(f"score{g}_{j} = fma(q{g}{lane}, vec4f(k{j}.{lane}), score{g}_{j});")
        for g in quads:
            shader.line(f"var high{g} = peak{g};")
            for j in keys:
                score = f"score{g}_{j}"
                if self.adjusts_scores:
                    quad = f"block * {tiles.tile_quads} + y + {g * tiles.down}"
                    shader.line(f"{score} = masked(batch, {quad}, first + x + {j * tiles.across}, {score});")
                exists = self._key_exists(j)
                shader.line(f"high{g} = max(high{g}, {f'select(high{g}, {score}, {exists})' if exists else score});")
            shader.line(f"peaks[x][{g}][y] = high{g};")

    def _weigh(self) -> None:
        """Move to the new maximum, and publish the weights of this thread's keys."""
        shader, tiles = self.shader, self.tiles
        for g in range(tiles.quads):
            for other in range(tiles.across):
                shader.line(f"high{g} = max(high{g}, peaks[{other}][{g}][y]);")
            shader.line(f"let fade{g} = exp(peak{g} - high{g});", f"peak{g} = high{g};", f"total{g} *= fade{g};")
            shader.line(*(f"{name} *= fade{g}.{lane};" for name, lane, _ in self._outputs(g)))
            for j in range(tiles.keys):
                weight, exists = f"exp(score{g}_{j} - high{g})", self._key_exists(j)
                shader.line(f"let weight{g}_{j} = {f'select(vec4f(), {weight}, {exists})' if exists else weight};")
                turns, turn = map(shader.text, unravel(self.x + j * tiles.across, (tiles.tile_keys, _KEYS_A_TURN)))
                shader.line(f"total{g} += weight{g}_{j};", f"weights[{turns}][{turn}][{g}][y] = weight{g}_{j};")

    def _finish(self) -> None:
        shader, tiles = self.shader, self.tiles
        shader.line(*(f"peaks[x][{g}][y] = total{g};" for g in range(tiles.quads)))
        shader.barrier()
        for g in range(tiles.quads):
            parts = (f"peaks[{other}][{g}][y]" for other in range(tiles.across))
            shader.line(f"total{g} = {' + '.join(parts)};")
            for k, lane in enumerate(LANES):
                row = f"row + 4 * y + {4 * g * tiles.down + k}"
                with shader.when(f"{row} < {shader.text(self.rows)}"):
                    total = f"total{g}.{lane}"
                    if self.partial is not None:
                        statistics = f"vec4f(peak{g}.{lane}, {total}, 0.0, 0.0)"
                        shader.line(f"if (x == 0) {{ store(split, batch, {row}, {self.width}, {statistics}); }}")
                    for c in range(self.columns):
                        result, quad = self.result(f"out{g}{lane}_{c}", total), f"x + {c * tiles.across}"
                        shader.line(f"if ({quad} < {self.width}) {{ store(split, batch, {row}, {quad}, {result}); }}")


def _estimate(tiles: _Tiles, sizes: Sizes, target: Target) -> float:
    """Microseconds on a large GPU, roughly."""
    (batch, rows, keys, *_), depth, width = sizes, math.ceil(sizes.depth / 4), math.ceil(sizes.width / 4)
    workgroups = batch * math.ceil(rows / (4 * tiles.tile_quads)) * tiles.splits
    steps, columns = math.ceil(keys / (tiles.tile_keys * tiles.splits)), math.ceil(width / tiles.across)
    products = 16 * tiles.quads * (tiles.keys * depth + columns * tiles.tile_keys)
    reads = depth * (tiles.keys + 4 * tiles.quads) + tiles.tile_keys * (columns + tiles.quads)
    issue = products + 6 * reads + tiles.quads * (8 * tiles.across + 30 * tiles.keys)
    issue += 20 * tiles.tile_keys * (depth + width) // tiles.threads
    per_unit = math.ceil(workgroups / target.units)
    resident = min(per_unit, max(1, 6000 // tiles.shared_quads(depth, width)))
    cycles = math.hypot(per_unit * tiles.threads / 128 * issue, math.ceil(per_unit / resident) * (issue + 1000))
    return steps * cycles / 1700 + sizes.joining(tiles.splits, target)


@kernel(ir.Attention, may_decline=True)
def attention(node: Node, target: Target) -> list[Candidate]:
    sizes = Sizes.of(node)
    depth, width = math.ceil(sizes.depth / 4), math.ceil(sizes.width / 4)
    options = [
        replace(tiles, splits=splits)
        for tiles in _TILES
        if 16 * tiles.shared_quads(depth, width) <= room_for(node, target)
        and tiles.quads * math.ceil(width / tiles.across) <= 4
        for splits in sizes.splits(tiles.tile_keys)
    ]
    options.sort(key=lambda tiles: _estimate(tiles, sizes, target))
    if target.is_software and sizes.batch * sizes.rows * sizes.keys > 1 << 20:
        options.sort(key=lambda tiles: (-tiles.quads * tiles.keys, -tiles.quads, tiles.across, tiles.splits))
    tilings = [
        Candidate(
            f"streaming attention: {4 * tiles.tile_quads}x{tiles.tile_keys}, {4 * tiles.quads}x{tiles.keys} a thread"
            + f", {tiles.splits} splits" * (tiles.splits > 1),
            functools.partial(_build, tiles),
            2.6 + _estimate(tiles, sizes, target),
        )
        for tiles in options
    ]
    return list(heapq.merge(tilings, split_attention(node, target), key=operator.attrgetter("cost")))


def _build(tiles: _Tiles, task: Task) -> list[Launch]:
    return _Kernel(task, tiles).launches()


half_kernel(ir.Attention)(half_attention)
