"""What the kernels of streaming attention share: operands, masks, and joining the splits of the keys."""

import functools
import math
from typing import NamedTuple

from anygpu.codegen.inline import broadcast_index, guarded
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader, Storage, Write
from anygpu.codegen.wgsl.kernels.pointwise import each_element
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    added,
    apply,
    as_expr,
    ceil_div,
    clamp_index,
    const,
    less,
    minimum,
    product,
    typical,
    unravel,
)


def room_for(node: Node, target: Target) -> int:
    """The bytes of workgroup memory that are left for tiles, beside what finding the visible keys takes."""
    return target.workgroup_bytes - 32 * ir.Attention.of(node).has_ranges


class Sizes(NamedTuple):
    """Typical sizes. `depth` is that of a key, and `width` that of a value."""

    batch: int
    rows: int
    keys: int
    depth: int
    width: int

    @classmethod
    def of(cls, node: Node) -> "Sizes":
        query, key, value = node.inputs[:3]
        batch, rows, keys = map(typical, (product(node.shape[:-2]), node.shape[-2], key.shape[-2]))
        return cls(batch, rows, keys, int(query.shape[-1]), int(value.shape[-1]))

    def splits(self, tile_keys: int) -> list[int]:
        """Splitting is for filling the GPU, and for keeping loops short of some software drivers' limit."""
        batch, rows, keys, *_ = self
        return [
            splits
            for splits in (1, 2, 3, 4, 8, 16, 64)
            if (splits == 1 or (keys >= splits * tile_keys and (batch * rows * splits <= 40_000 or keys > 32768)))
            and (keys <= 32768 * splits or splits == 64)
        ]

    def joining(self, splits: int, target: Target) -> float:
        """The microseconds of the second launch."""
        return (3.5 + self.batch * self.rows * math.ceil(self.width / 4) * splits / (5e4 * target.bandwidth)) * (
            splits > 1
        )


class Streaming:
    """`width` counts the quads of an output's row."""

    def __init__(self, task: Task, splits: int) -> None:
        self.task, self.node, self.splits = task, task.node, splits
        self.attention = ir.Attention.of(task.node)
        self.query, self.key, self.value, *rest = task.node.inputs
        count = len(self.attention.fills)
        self.masks, self.ranges = rest[:count], rest[count : count + 2 * self.attention.has_ranges]
        self.batch, self.rows, self.keys = product(self.node.shape[:-2]), self.node.shape[-2], self.key.shape[-2]
        self.width = math.ceil(int(self.node.shape[-1]) / 4)
        self.adjusts_scores = bool(self.masks or self.ranges or self.attention.cap)
        # A split's row holds its weighted values, then a vector with its maximum and its sum.
        shape = (splits, self.batch, self.rows, 4 * self.width + 4)
        self.partial: Storage | None = task.scratch(shape) if splits > 1 else None

    def operand(self, place: int, batch: Dim, row: Dim, column: Dim) -> Expr:
        """An element of the queries, the keys or the values, or zero past their ends."""
        node = self.node.inputs[place]
        return guarded(lambda at: self._load(node, batch, *at), (row, column), node.shape[-2:])

    def adjusted(self, batch: Dim, row: Dim, key: Dim, score: Expr) -> Expr:
        """A scaled score, capped and masked."""
        if self.attention.cap:
            cap = const(self.attention.cap, "f32")
            score = apply("multiply", cap, apply("tanh", apply("divide", score, cap)))
        for mask, fill in zip(self.masks, self.attention.fills):
            entry = self._load(mask, batch, minimum(row, self.rows - 1), clamp_index(key, self.keys))
            keeps = mask.dtype == BOOL
            score = apply("where", entry, score, const(fill, "f32")) if keeps else apply("add", score, entry)
        if self.ranges:
            first, end = (self._load(x, batch, minimum(row, self.rows - 1), 0) for x in self.ranges)
            is_seen = apply("and", apply("less_equal", first, as_expr(key)), apply("less", as_expr(key), end))
            score = apply("where", is_seen, score, const(-math.inf, "f32"))
        return score

    def visible(self, batch: Dim, row: Dim) -> list[Expr]:
        """The first key that a query may see, and the one after its last."""
        ends = [const(0, "i32"), as_expr(self.keys)]
        loaded = [self._load(x, batch, minimum(row, self.rows - 1), 0) for x in self.ranges]
        return [apply("minimum", apply("maximum", x, ends[0]), ends[1]) for x in loaded] or ends

    def define_keys(self, shader: Shader, tile_rows: int, tile_keys: int) -> None:
        """Define the `start` and the `end` of this split's keys. Tiles that none of its queries sees are left out."""
        keys = shader.text(self.keys)
        if not self.ranges:
            span = shader.text(ceil_div(self.keys, tile_keys * self.splits) * tile_keys)
            shader.line(f"let start = split * {span};", f"let end = min(start + {span}, {keys});")
            return
        limits = {"batch": self.batch, "row": self.rows + tile_rows}
        shader.loader("load_visible", limits, lambda batch, row: 2 * self.visible(batch, row))
        shader.shared("ends", "atomic<i32>", 2)
        shader.declare("var<workgroup> visible: vec2i;")
        shader.line(f"if (thread == 0) {{ atomicStore(&ends[0], {keys}); atomicStore(&ends[1], 0); }}")
        shader.barrier()
        with shader.shared_out("line", tile_rows):
            shader.line("let range = load_visible(batch, row + line);")
            shader.line("atomicMin(&ends[0], range.x);", "atomicMax(&ends[1], range.y);")
        shader.barrier()
        first = f"atomicLoad(&ends[0]) / {tile_keys} * {tile_keys}"
        shader.line(f"if (thread == 0) {{ visible = vec2i({first}, atomicLoad(&ends[1])); }}")
        shader.line("let seen = workgroupUniformLoad(&visible);")
        turn = tile_keys * self.splits
        shader.line(f"let span = (max(seen.y - seen.x, 0) + {turn - 1}) / {turn} * {tile_keys};")
        shader.line("let start = min(seen.x + split * span, seen.y);", "let end = min(start + span, seen.y);")

    def define_store(self, shader: Shader) -> None:
        def store(split: Dim, batch: Dim, row: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
            if self.partial is None:
                return [self._write(batch, row, 4 * quad + lane, value) for lane, value in enumerate(lanes)]
            return [Write(self.partial, (split, batch, row, 4 * quad + k), value) for k, value in enumerate(lanes)]

        quads = self.width + (self.partial is not None)
        limits = {"split": self.splits, "batch": self.batch, "row": self.rows, "quad": quads}
        shader.storer("store", limits, store, "f32")

    def define_result(self, shader: Shader) -> None:
        """For a kernel that stores results even though it has splits."""

        def store(batch: Dim, row: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
            return [self._write(batch, row, 4 * quad + lane, value) for lane, value in enumerate(lanes)]

        shader.storer("store_result", {"batch": self.batch, "row": self.rows, "quad": self.width}, store, "f32")

    def result(self, weighted: str, total: str) -> str:
        """What to store for a quad of weighted values."""
        return self.normalised(weighted, total) if self.partial is None else weighted

    def normalised(self, weighted: str, total: str) -> str:
        if not self.attention.zero_empty:
            return f"{weighted} / {total}"
        empty = f"{total} == 0.0" + f" || is_nan({total})" * self.attention.zero_nan
        return f"select({weighted} / {total}, vec4f(), {empty})"

    def joined(self, launch: Launch) -> list[Launch]:
        if self.partial is None:
            return [launch]
        return [launch, each_element((self.batch, self.rows, 4 * self.width), self._joined)]

    def _load(self, operand: Node, batch: Dim, row: Dim, column: Dim) -> Expr:
        index = (*unravel(batch, self.node.shape[:-2]), row, column)
        return self.task.load(operand, broadcast_index(index, operand))

    def _write(self, batch: Dim, row: Dim, column: Dim, value: Expr) -> Write:
        width = self.node.shape[-1]
        index = (*unravel(batch, self.node.shape[:-2]), row, clamp_index(column, width))
        return self.task.store(index, value, less(column, width))

    def _joined(self, index: Shape) -> Write:
        assert self.partial is not None
        batch, row, column = index
        values, peaks, totals = (
            [self.partial.load((split, batch, row, place)) for split in range(self.splits)]
            for place in (column, 4 * self.width, 4 * self.width + 1)
        )
        peak = functools.reduce(functools.partial(apply, "maximum"), peaks)
        fades = [apply("exp", apply("subtract", own, peak)) for own in peaks]
        value, total = (added(map(functools.partial(apply, "multiply"), parts, fades)) for parts in (values, totals))
        result, zero = apply("divide", value, total), const(0, "f32")
        if self.attention.zero_empty:
            empty = apply("equal", total, zero)
            empty = apply("or", empty, apply("isnan", total)) if self.attention.zero_nan else empty
            result = apply("where", empty, zero, result)
        return self._write(batch, row, column, result)
