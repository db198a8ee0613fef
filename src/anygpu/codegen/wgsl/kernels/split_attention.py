"""Attention for a few queries, as in a step of decoding, where the time goes into reading the keys and values.

A workgroup takes one head's queries and one split of its keys. Each key is read by a team of threads, eight features
each, and serves all the queries. Teams keep running maxima and sums of their own, which are merged at the end. The
number of workgroups does not depend on the number of keys, and those without any do nothing.

                     team 0             team 1
    thread      0    1    2    3    4    5    6    7
    features   0-7  8-15  ...      0-7  8-15  ...
    keys          0, 1, 2, 3          4, 5, 6, 7
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.codegen import halves
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task, power_of_two, stored_dtype
from anygpu.codegen.wgsl import LANES, Launch, Shader, Storage, Write, literal
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.codegen.wgsl.kernels.streaming import Streaming
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16, FLOAT32, FLOAT32_MAX, UINT32
from anygpu.graph.expr import Dim, Expr, Int, apply, as_expr, const, minimum, product, typical
from anygpu.plan import Feature

_MOST_ROWS, _MOST_FEATURES = 8, 256
# With fewer keys, most teams would be idle.
_FEWEST_KEYS = 64
# A cache of up to so many tiles is left to one workgroup, which is faster than a launch that joins several.
_TILES_ALONE = 4
_JOINING_THREADS = 256
_LOWEST = literal(-FLOAT32_MAX, "f32")
_OPERANDS = {"key": 1, "value": 2}

_UNPACK = """\
fn unpacked(words: vec2u) -> vec4f {
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}"""


@dataclass(frozen=True)
class _Tiles:
    """A workgroup takes `rows` queries. So many `neighbours` are sure to share a subgroup."""

    threads: int
    team: int
    neighbours: int
    rows: int
    splits: int

    @property
    def keys(self) -> int:
        return 4 * self.threads // self.team

    @property
    def run(self) -> int:
        """The threads whose results are merged without workgroup memory."""
        return max(self.team, self.neighbours)

    def shared(self) -> dict[str, tuple[int, ...]]:
        """Vectors of workgroup memory. A row of `sums` ends with its maximum and its total."""
        shapes = {
            "queries": (self.rows, 2 * self.team),
            "sums": (self.threads // self.run, self.rows, 2 * self.team + 1),
        }
        return shapes | ({"parts": (self.rows, self.threads // self.neighbours)} if self.neighbours < self.team else {})

    @property
    def name(self) -> str:
        return f"split attention: {self.rows}x{self.keys}" + f", {self.splits} splits" * (self.splits > 1)


class _Kernel(Streaming):
    def __init__(self, task: Task, tiles: _Tiles) -> None:
        super().__init__(task, tiles.splits)
        self.tiles, self.own = tiles, range(tiles.rows)
        self.blocks = int(self.rows) // tiles.rows
        self.vectors = {name: int(self.node.inputs[place].shape[-1]) // 8 for name, place in _OPERANDS.items()}
        self.appends, self.held = self.node.is_a(ir.CachedAttention), self.keys
        if self.appends:
            self.held = self.node.inputs[-1].shape[1]
            self.keys = self.held + 1
        self.alone = _TILES_ALONE * tiles.keys * self.appends
        # The loads that eight features take: one in float16, and else two.
        self.parts: dict[str, range] = {}
        features = [Feature.SUBGROUPS] * (tiles.neighbours > 1)
        self.shader = Shader(tiles.threads, self.batch * tiles.splits * self.blocks, *features)

    def launches(self) -> list[Launch]:
        shader, tiles = self.shader, self.tiles
        self._hooks()
        for name, shape in tiles.shared().items():
            shader.shared(name, "vec4f", *shape)
        shader.split("group", {"split": tiles.splits, "batch": self.batch, "block": self.blocks})
        place = "i32(subgroup * subgroup_size + subgroup_lane)" if tiles.neighbours > 1 else "thread"
        shader.line(f"let place = {place};", f"let row = block * {tiles.rows};")
        shader.split("place", {"team": tiles.threads // tiles.team, "member": tiles.team})
        self._define_span(shader)
        shader.line("let start = seen.x + split * span;", "let end = min(start + span, seen.y);")
        with shader.when("split == 0 || start < end"):
            self._fetch("start", "var ")
            self._stage()
            for r in self.own:
                shader.line(*(f"let q{r}_{h} = queries[{r}][2 * member + {h}];" for h in range(2)))
                shader.line(f"var peak{r} = {_LOWEST};", f"var total{r} = 0.0;")
                shader.line(*(f"var out{r}_{h} = vec4f();" for h in range(2)))
            with shader.loop("first", "end", "start", tiles.keys):
                self._step()
            self._finish()
        return [shader.finish(), *([self._joining()] if self.partial else [])]

    def _hooks(self) -> None:
        shader, rows = self.shader, {"batch": self.batch, "row": self.rows}

        def query(batch: Dim, row: Dim, quad: Dim) -> list[Expr]:
            return [self.operand(0, batch, row, 4 * quad + lane) for lane in range(4)]

        def adjusted(batch: Dim, row: Dim, key: Dim, scores: list[Expr]) -> list[Expr]:
            return [self.adjusted(batch, row, key + lane, score) for lane, score in enumerate(scores)]

        shader.declare(_UNPACK)
        shader.loader("load_query", rows | {"quad": 2 * self.tiles.team}, query)
        if self.adjusts_scores:
            shader.loader("adjusted", rows | {"key": self.keys + self.tiles.keys}, adjusted, "f32")
        for name, place in _OPERANDS.items():
            self._operand_hooks(name, place)
        if self.partial is not None:
            self.define_store(shader)
        if self.partial is None or self.alone:
            self.define_result(shader)

    def _operand_hooks(self, name: str, place: int) -> None:
        """They move 16 bytes at a time, as those are stored."""
        shader, task, sample = self.shader, self.task, self.operand(place, 0, 0, 0)
        cache = self.node.inputs[place - 3]
        if self.appends:
            is_half = stored_dtype(cache) == FLOAT16
        else:
            is_half = sample.op == "load" and sample.payload.stored == FLOAT16
        self.parts[name] = range(1 if is_half else 2)
        count, dtype = self.vectors[name] * len(self.parts[name]), UINT32 if is_half else FLOAT32

        def given(batch: Dim, key: Dim, part: Dim) -> list[Expr]:
            width = 8 if is_half else 4
            lanes = [self.operand(place, batch, key, width * part + lane) for lane in range(width)]
            check = functools.partial(task.check_operand, place - 3)
            return halves.words(lanes, check) if is_half else lanes

        limits = {"batch": self.batch, "key": self.held, "part": count}
        if not self.appends:
            shader.loader(f"load_{name}", limits, given)
            return
        words = Storage(cache, (self.keys, self.batch, count, 4), dtype, dtype)

        def held(batch: Dim, key: Dim, part: Dim) -> list[Expr]:
            return [words.load((key, batch, part, lane)) for lane in range(4)]

        def append(batch: Dim, part: Dim, lanes: list[Expr]) -> list[Write]:
            return [Write(words, (self.held, batch, part, k), value) for k, value in enumerate(lanes)]

        shader.loader(f"load_{name}", limits, held)
        shader.loader(f"load_new_{name}", limits | {"key": 1}, given)
        shader.storer(f"append_{name}", {"batch": self.batch, "part": count}, append, "u32" if is_half else "f32")
        shader.shared(f"new_{name}", "vec4u" if is_half else "vec4f", count)

    def _define_span(self, shader: Shader) -> None:
        """`seen` has the first key that the block's queries see, and the one after their last. A split takes `span`."""
        tiles = self.tiles

        def seen(batch: Dim, block: Dim) -> list[Expr]:
            firsts, ends = zip(*(self.visible(batch, block * tiles.rows + r) for r in self.own))
            first = functools.reduce(functools.partial(apply, "minimum"), dict.fromkeys(firsts))
            end = functools.reduce(functools.partial(apply, "maximum"), dict.fromkeys(ends))
            return [first, end, as_expr(self.keys), const(0, "i32")]

        shader.loader("load_seen", {"batch": self.batch, "block": self.blocks}, seen)
        shader.line("let seen = load_seen(batch, block);", f"let is_alone = seen.z <= {self.alone};")
        turns = f"(max(seen.y - seen.x, 1) + {tiles.keys * tiles.splits - 1}) / {tiles.keys * tiles.splits}"
        shader.line(f"let span = select({turns} * {tiles.keys}, seen.z, is_alone);")

    def _registers(self) -> list[tuple[str, str, int, str]]:
        """For each load of a tile: its variable, its operand, which of the team's keys it has, and which part."""
        return [
            (f"{name}{j}_{p}", name, j, f"min(member, {self.vectors[name] - 1}) * {len(parts)} + {p}")
            for name, parts in self.parts.items()
            for j in range(4)
            for p in parts
        ]

    def _fetch(self, first: str, declaration: str = "") -> None:
        for variable, name, j, part in self._registers():
            key = f"min({first} + 4 * team + {j}, {self.shader.text(self.held - 1)})"
            self.shader.line(f"{declaration}{variable} = load_{name}(batch, {key}, {part});")

    def _stage(self) -> None:
        """The queries, and the new key and value. Nothing reads those from the cache until the next step."""
        shader, tiles, quads = self.shader, self.tiles, 2 * self.tiles.team
        counts = {name: self.vectors[name] * len(parts) for name, parts in self.parts.items() if self.appends}
        for name, count in counts.items():
            shader.line(f"let fresh_{name} = load_new_{name}(batch, 0, min(thread, {count - 1}));")
        with shader.shared_out("item", tiles.rows * quads):
            query = f"load_query(batch, row + item / {quads}, item % {quads})"
            shader.line(f"queries[item / {quads}][item % {quads}] = {query} * {literal(self.attention.scale, 'f32')};")
        for name, count in counts.items():
            with shader.when(f"thread < {count}"):
                shader.line(f"new_{name}[thread] = fresh_{name};")
                shader.line(f"if (split == 0 && block == 0) {{ append_{name}(batch, thread, fresh_{name}); }}")
        shader.barrier()

    def _step(self) -> None:
        shader, tiles = self.shader, self.tiles
        shader.line("let key = first + 4 * team;")
        if self.appends:
            with shader.when(f"first + {tiles.keys} > {shader.text(self.held)}"):
                for variable, name, j, part in self._registers():
                    shader.line(f"if (key + {j} >= {shader.text(self.held)}) {{ {variable} = new_{name}[{part}]; }}")
        for name, parts in self.parts.items():
            for j in range(4):
                for h, words in enumerate(("xy", "zw")):
                    features = f"{name}{j}_{h}" if len(parts) == 2 else f"unpacked({name}{j}_0.{words})"
                    shader.line(f"let {name[0]}{j}_{h} = {features};")
        for r in self.own:
            dots = ", ".join(f"dot(q{r}_0, k{j}_0) + dot(q{r}_1, k{j}_1)" for j in range(4))
            shader.line(f"var score{r} = vec4f({dots});")
        with shader.when(f"first + {tiles.keys} < end"):
            self._fetch(f"first + {tiles.keys}")
        self._add_scores()
        shader.line("let exists = key + vec4i(0, 1, 2, 3) < vec4i(end);")
        for r in self.own:
            with shader.block():
                score = f"adjusted(batch, row + {r}, key, score{r})" if self.adjusts_scores else f"score{r}"
                shader.line(f"let s = select(vec4f({literal(-math.inf, 'f32')}), {score}, exists);")
                shader.line(f"let high = max(max(max(s.x, s.y), max(s.z, s.w)), peak{r});")
                shader.line(f"let fade = exp(peak{r} - high);", "let w = exp(s - high);", f"peak{r} = high;")
                shader.line(f"total{r} = total{r} * fade + (w.x + w.y + w.z + w.w);")
                for h in range(2):
                    terms = " + ".join(f"w.{lane} * v{j}_{h}" for j, lane in enumerate(LANES))
                    shader.line(f"out{r}_{h} = out{r}_{h} * fade + {terms};")

    def _swap(self, names: Sequence[str], join: str, first: int, last: int) -> None:
        """Join each variable with those of the threads that lie from `first` to under `last` places away."""
        for bit in range(first.bit_length() - 1, last.bit_length() - 1):
            self.shader.line(*(f"{x} = {join.format(x, f'subgroupShuffleXor({x}, {1 << bit}u)')};" for x in names))

    def _add_scores(self) -> None:
        shader, tiles, near = self.shader, self.tiles, self.tiles.neighbours
        self._swap([f"score{r}" for r in self.own], "{} + {}", 1, min(near, tiles.team))
        if near < tiles.team:
            with shader.when(f"place % {near} == 0", needed=near > 1):
                shader.line(*(f"parts[{r}][place / {near}] = score{r};" for r in self.own))
            shader.barrier()
            count = tiles.team // near
            for r in self.own:
                shader.line(f"score{r} = {' + '.join(f'parts[{r}][team * {count} + {i}]' for i in range(count))};")
            shader.barrier()

    def _finish(self) -> None:
        shader, tiles = self.shader, self.tiles
        for r in self.own if tiles.run > tiles.team else ():
            shader.line(f"var high{r} = peak{r};")
            self._swap([f"high{r}"], "max({}, {})", tiles.team, tiles.run)
            sums = [f"total{r}", f"out{r}_0", f"out{r}_1"]
            shader.line(f"let fade{r} = exp(peak{r} - high{r});", f"peak{r} = high{r};")
            shader.line(*(f"{name} *= fade{r};" for name in sums))
            self._swap(sums, "{} + {}", tiles.team, tiles.run)
        with shader.when(f"place % {tiles.run} < {tiles.team}", needed=tiles.run > tiles.team):
            for r in self.own:
                sums_of_row = f"sums[place / {tiles.run}][{r}]"
                shader.line(*(f"{sums_of_row}[2 * member + {h}] = out{r}_{h};" for h in range(2)))
                shader.line(f"if (member == 0) {{ {sums_of_row}[{2 * tiles.team}] = vec4f(peak{r}, total{r}, 0, 0); }}")
        shader.barrier()
        with shader.shared_out("item", tiles.rows * self.width):
            shader.split("item", {"r": tiles.rows, "quad": self.width})
            runs = range(tiles.threads // tiles.run)
            _merge(shader, [(f"sums[{i}][r][quad]", f"sums[{i}][r][{2 * tiles.team}]") for i in runs])
            result = f"store_result(batch, row + r, quad, {self.normalised('merged', 'sum.y')});"
            if self.partial is None:
                shader.line(result)
                return
            if self.alone:
                shader.line(f"if (is_alone) {{ {result} }}")
            with shader.when("!is_alone"):
                shader.line("store(split, batch, row + r, quad, merged);")
                shader.line(f"if (quad == 0) {{ store(split, batch, row + r, {self.width}, sum); }}")

    def _joining(self) -> Launch:
        """A workgroup for each query. Its threads share out the splits, so that all loads are in flight at once."""
        partial, splits = self.partial, self.tiles.splits
        assert partial is not None
        slices = min(_JOINING_THREADS // self.width, math.ceil(splits / 2), 8)
        is_needed = minimum((self.keys - 1) // self.alone, 1) if self.alone else 1
        shader = Shader(slices * self.width, self.batch * self.rows * is_needed)

        def load(split: Dim, batch: Dim, row: Dim, quad: Dim) -> list[Expr]:
            return [partial.load((split, batch, row, 4 * quad + lane)) for lane in range(4)]

        shader.loader("load", {"split": splits, "batch": self.batch, "row": self.rows, "quad": self.width + 1}, load)
        self.define_result(shader)
        shader.shared("sums", "vec4f", slices, self.width + 1)
        shader.split("group", {"batch": self.batch, "row": self.rows})
        shader.split("thread", {"slice": slices, "quad": self.width})
        shader.line(f"let block = row / {self.tiles.rows};")
        self._define_span(shader)
        shader.line("let last = (max(seen.y - seen.x, 1) - 1) / span;")

        def own(split: str, quad: str, otherwise: str) -> str:
            return f"select({otherwise}, load(min({split}, last), batch, row, {quad}), {split} <= last)"

        with shader.block():
            turns, nothing = [f"slice + {first}" for first in range(0, splits, slices)], f"vec4f({_LOWEST}, 0, 0, 0)"
            _merge(shader, [(own(x, "quad", "vec4f()"), own(x, str(self.width), nothing)) for x in turns])
            shader.line("sums[slice][quad] = merged;", f"if (quad == 0) {{ sums[slice][{self.width}] = sum; }}")
        shader.barrier()
        with shader.when("slice == 0"):
            _merge(shader, [(f"sums[{i}][quad]", f"sums[{i}][{self.width}]") for i in range(slices)])
            shader.line(f"store_result(batch, row, quad, {self.normalised('merged', 'sum.y')});")
        return shader.finish()


def _merge(shader: Shader, parts: Sequence[tuple[str, str]]) -> None:
    """From pairs of weighted values and of a maximum with a total, define one such pair: `merged` and `sum`."""
    shader.line(f"var sum = vec4f({_LOWEST}, 0, 0, 0);", "var merged = vec4f();")
    for i, (values, statistics) in enumerate(parts):
        shader.line(f"let part{i} = {values};", f"let sum{i} = {statistics};", f"sum.x = max(sum.x, sum{i}.x);")
    for i in range(len(parts)):
        shader.line(f"let share{i} = exp(sum{i}.x - sum.x);")
        shader.line(f"merged += share{i} * part{i};", f"sum.y += share{i} * sum{i}.y;")


def _estimate(tiles: _Tiles, blocks: int, keys: int, moved: int, target: Target) -> float:
    """Microseconds on a large GPU, roughly. `moved` is the bytes of one block's keys and values."""
    turns = math.ceil(keys / (tiles.keys * tiles.splits))
    per_unit = math.ceil(blocks * math.ceil(keys / (tiles.keys * turns)) / target.units)
    exchange = 8 * math.log2(tiles.team) + 6 * (tiles.team // tiles.neighbours)
    issue = tiles.threads / 128 * (120 + tiles.rows * (110 + exchange)) / 1700
    resident = max(1, 65536 // (tiles.threads * (80 + 20 * tiles.rows)))
    waiting = math.ceil(per_unit / resident) * (0.8 + 0.45 * turns)
    working = math.hypot(per_unit * (turns + 1) * issue, blocks * moved / (2.5e6 * target.bandwidth))
    return 2.6 + waiting + working + (3.4 + 0.01 * tiles.splits) * (tiles.splits > 1)


@kernel(ir.CachedAttention, may_decline=True)
def split_attention(node: Node, target: Target) -> list[Candidate]:
    appends, rows, features = node.is_a(ir.CachedAttention), node.shape[-2], [x.shape[-1] for x in node.inputs[1:3]]
    keys = typical(node.inputs[-1].shape[1] if appends else node.inputs[1].shape[-2])
    if any(isinstance(size, Int) for size in (rows, *features)) or node.dtype not in (FLOAT16, FLOAT32):
        return []
    if any(size % 8 or size > _MOST_FEATURES for size in features):
        return []
    if not appends and (rows > _MOST_ROWS or keys < _FEWEST_KEYS):
        return []
    team, (least, greatest) = power_of_two(int(max(features)) // 8), target.subgroup_sizes
    has_subgroups = Feature.SUBGROUPS in target.features
    options = [
        _Tiles(threads, team, least if has_subgroups and threads >= greatest else 1, own, splits)
        for threads in (64, 128, 256)
        for own in range(1, _MOST_ROWS + 1)
        for splits in (1, 4, 8, 16, 32, 64)
        if rows % own == 0 and threads <= min(target.workgroup_threads, 32 * max(team, least * has_subgroups, 2))
    ]
    # The new key and value take some workgroup memory too.
    room = target.workgroup_bytes // 16 - 4 * team
    options = (
        [
            tiles
            for tiles in options
            if sum(map(math.prod, tiles.shared().values())) <= room
            and (tiles.splits == 1 or keys >= tiles.splits * tiles.keys // 2)
            # A cache may grow far beyond its typical length, and then needs the splits.
            and (tiles.splits > 1 or not appends or typical(node.shape[0]) >= target.units)
        ]
        or [tiles for tiles in options[:1] if appends]
    )
    batch, moved = typical(product(node.shape[:-2])), 2 * keys * int(sum(features))
    costs = {x: _estimate(x, batch * int(rows) // x.rows, keys, moved, target) for x in options}
    if target.is_software:
        # It pays for each thread and each load.
        options.sort(key=lambda tiles: (-tiles.rows, tiles.threads, tiles.splits))
    else:
        options.sort(key=costs.__getitem__)
    return [Candidate(tiles.name, functools.partial(_build, tiles), costs[tiles]) for tiles in options]


def _build(tiles: _Tiles, task: Task) -> list[Launch]:
    return _Kernel(task, tiles).launches()
